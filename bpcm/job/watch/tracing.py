"""Has the engine record its operations for as long as someone keeps reading them."""

import time

from bpcm.daemon.reports import MOST_SPANS, Timeline
from bpcm.engine.layout import SPANS, Span
from bpcm.job.fingerprint import describe
from bpcm.job.health import Health
from bpcm_transport.native.structs import Array

FORGET_SECONDS = 10
#: With the spans, their names must fit one message.
MOST_NAME_BYTES = 16 * 1024


class Tracer:
    def __init__(self, health: Health) -> None:
        self._health, self._engine = health, health.runner.state
        self._read_at = 0.0

    def tick(self) -> None:
        if self._read_at and time.monotonic() > self._read_at + FORGET_SECONDS:
            self._read_at = self._engine.tracing_since = 0

    def read(self, cursor: int | None) -> Timeline:
        """With no cursor, from now on."""
        engine, self._read_at = self._engine, time.monotonic()
        if not engine.spans:
            engine.spans = Array.new(Span, SPANS)
        engine.tracing_since = engine.tracing_since or time.monotonic_ns()
        end, since_1970 = engine.span_count, time.time_ns() - time.monotonic_ns()
        cursor = end if cursor is None else min(cursor, end)
        first = max(cursor, end - SPANS // 2)  # the engine goes on writing meanwhile
        names: dict[tuple[int, int, int], int] = {}
        timeline, name_bytes = Timeline(first, first - cursor, [], []), 0
        while timeline.cursor < min(end, first + MOST_SPANS) and name_bytes < MOST_NAME_BYTES:
            span = engine.spans[timeline.cursor % SPANS]
            kind = span.stream, span.signature.fingerprint, span.signature.nbytes
            if kind not in names:
                label = self._health.scope(self._health.runner.streams.get(span.stream)).label
                names[kind] = len(names)
                timeline.names.append(describe(span.signature) + label)
                name_bytes += len(timeline.names[-1])
            start, length = span.called_at + since_1970, span.finished_at - span.called_at
            timeline.spans.append((names[kind], span.number, start, length))
            timeline.cursor += 1
        return timeline
