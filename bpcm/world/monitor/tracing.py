"""Has the engine record its operations for as long as someone keeps reading them."""

import time

from bpcm.daemon.reports import MOST_SPANS, Timeline
from bpcm.engine.handle import WorldHandle
from bpcm.engine.state import SPANS
from bpcm.world.fingerprint import describe

FORGET_SECONDS = 10
#: The spans and their names must fit one message to the daemon.
MOST_NAME_BYTES = 16 * 1024


class Tracer:
    def __init__(self, handle: WorldHandle) -> None:
        self._handle, self._read_at = handle, 0.0

    def tick(self) -> None:
        if self._read_at and time.monotonic() > self._read_at + FORGET_SECONDS:
            self._read_at = 0
            self._handle.set_tracing(False)

    def read(self, cursor: int | None) -> Timeline:
        """Returns the spans from `cursor` on. With None, tracing starts now."""
        world, self._read_at = self._handle.state, time.monotonic()
        self._handle.set_tracing(True)
        end, since_1970 = world.span_count, time.time_ns() - time.monotonic_ns()
        cursor = end if cursor is None else min(cursor, end)
        first = max(cursor, end - SPANS // 2)  # the engine goes on writing meanwhile
        names: dict[tuple[int, int, int], int] = {}
        timeline, name_bytes = Timeline(first, first - cursor, [], []), 0
        while timeline.cursor < min(end, first + MOST_SPANS) and name_bytes < MOST_NAME_BYTES:
            span = world.spans[timeline.cursor % SPANS]
            kind = span.sequence, span.signature.fingerprint, span.signature.nbytes
            if kind not in names:
                label = self._handle.sequences.scope(span.sequence).label
                names[kind] = len(names)
                timeline.names.append(describe(span.signature) + label)
                name_bytes += len(timeline.names[-1])
            start, length = span.called_at + since_1970, span.finished_at - span.called_at
            timeline.spans.append((names[kind], span.number, start, length))
            timeline.cursor += 1
        return timeline
