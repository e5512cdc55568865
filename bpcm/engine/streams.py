"""Keeps the engine's streams while they are in use, and afterwards only what must be remembered."""

import threading
import weakref
from collections import deque
from enum import Enum

from bpcm.engine.layout import NONE, Engine, Signature, Stream
from bpcm_transport.native.structs import Array

RECENT_STREAMS = 1024


class Retention(Enum):
    """What becomes of a stream's count of operations once nobody holds the stream."""

    #: It can be made again, and must then go on counting where its other ranks do.
    FOREVER = "forever"
    #: It cannot be made again, but a rank that is behind may ask how far this one got.
    RECENT = "recent"
    NOT = "not"


class Streams:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: The program holds a stream by a handle. Its state stays until its count has been read.
        self._streams: dict[int, tuple[weakref.ref[Stream], Stream, Retention]] = {}
        #: The garbage collector may run while the lock is held, so it only adds to this.
        self._dropped: deque[int] = deque()
        self._counts: dict[int, int] = {}
        self._recent_counts: dict[int, int] = {}
        #: Some count is no longer known, so an unknown stream may have been in use.
        self.has_forgotten = False
        self._lock = threading.Lock()

    def open(self, identity: int, history: int, retention: Retention, **fields: object) -> Stream:
        with self._lock:
            self._sweep()
            if stream := self.get(identity):
                return stream
            called = self._count(identity)
            state = Stream.new(
                engine=self._engine.address,
                id=identity,
                submitted=called,
                accepted=called,
                oldest=called,
                history=Array.new(Signature, history),
                history_length=history,
                waiting_for=NONE,
                **{"context": identity} | fields,
            )
            stream, dropped = Stream(state.address, state), self._dropped
            handle = weakref.ref(stream, lambda _: dropped.append(identity))
            self._streams[identity] = handle, state, retention
            return stream

    def get(self, identity: int) -> Stream | None:
        known = self._streams.get(identity)
        return known[0]() if known else None

    def retention(self, stream: Stream) -> Retention:
        return self._streams[stream.id][2]

    def live(self) -> dict[int, Stream]:
        with self._lock:
            self._sweep()
            return {key: stream for key in self._streams if (stream := self.get(key))}

    def count(self, identity: int) -> int:
        """How many operations have been called on it; 0 if it is not known."""
        with self._lock:
            return self._count(identity)

    def counts(self) -> dict[int, int]:
        with self._lock:
            known = (*self._counts, *self._recent_counts, *self._streams)
            return {identity: self._count(identity) for identity in known}

    def _count(self, identity: int) -> int:
        if known := self._streams.get(identity):
            return known[1].submitted
        return self._counts.get(identity) or self._recent_counts.get(identity, 0)

    def _sweep(self) -> None:
        while self._dropped:
            identity = self._dropped.popleft()
            if identity not in self._streams or self.get(identity):  # it has been made again
                continue
            _, state, retention = self._streams.pop(identity)
            if state.submitted and retention is Retention.FOREVER:
                self._counts[identity] = state.submitted
            elif state.submitted and retention is Retention.RECENT:
                self._recent_counts[identity] = state.submitted
            if len(self._recent_counts) > RECENT_STREAMS:
                del self._recent_counts[next(iter(self._recent_counts))]
                self.has_forgotten = True
