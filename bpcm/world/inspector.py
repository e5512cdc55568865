"""Reads the engine's state for the watchdog: what is pending, and what has gone wrong."""

from collections.abc import Callable, Hashable

from bpcm import errors
from bpcm.control import diagnosis
from bpcm.control.protocol import UNKNOWN_COUNT, ErrorReport, Goodbye, JobInfo, Position
from bpcm.engine.handle import WorldHandle
from bpcm.engine.ids import tag_of
from bpcm.engine.schedule import NONE, Role
from bpcm.engine.sequences import Purpose
from bpcm.engine.state import Cause
from bpcm.world.fingerprint import describe
from bpcm.world.message_watch import MessageWatch, Pending, is_listening


class Inspector:
    def __init__(self, rank: int, job: JobInfo, handle: WorldHandle) -> None:
        self._rank, self._job, self._handle, self._sequences = rank, job, handle, handle.sequences
        self.messages = MessageWatch(rank, handle)
        self._deferred_labels: Callable[[], set[Hashable]] | None = None

    def begin_closing(self, deferred_labels: Callable[[], set[Hashable]]) -> None:
        """The program will call nothing more, but its deferred operations have yet to start."""
        self._deferred_labels = deferred_labels

    def pending(self) -> dict[int, Pending]:
        return self.messages.pending(closing=bool(self._deferred_labels)) | {
            key: Pending(each.oldest, each.progress, each.scope.members, each.scope.timeout)
            for key, each in self._sequences.live().items()
            if each.scope.purpose is Purpose.COLLECTIVES and each.oldest < each.submitted
        }

    def is_busy(self) -> bool:
        """Whether closing now would cut off more than other threads' unmatched receives."""
        pending, watched = self.pending(), self.messages.watched
        return any(key not in watched or not is_listening(watched[key]) for key in pending)

    def position(self, key: int, number: int, asker: int | None = None) -> Position:
        """Where this rank stands in one operation, and in its messages with the rank `asker`."""
        # Read this before the counts. An operation is counted before it ceases to be deferred, so
        # one that starts just now is seen in at least one of the two.
        deferred = self._deferred_labels() if self._deferred_labels else {None}
        has_left, traffic = deferred <= {Role.RECEIVE}, None
        if asker is not None:
            traffic = self.messages.traffic(asker, will_receive=Role.RECEIVE in deferred)
        if work := self.messages.watched.get(key):
            return Position(1, self.messages.describe(work), None, has_left, traffic)
        if not (sequence := self._sequences.get(key)):
            called = self._sequences.count(key) or UNKNOWN_COUNT * self._sequences.has_forgotten
            return Position(called, None, None, has_left, traffic)
        called, signature = sequence.submitted, sequence.history[number % sequence.history_length]
        # A sequence that was dropped and opened again has an empty history.
        is_remembered = 0 < called - number <= sequence.history_length and signature.fingerprint
        operation = describe(signature) + sequence.scope.label if is_remembered else None
        is_waiting = sequence.oldest == number < called and sequence.waiting_for != NONE
        waiting_for = sequence.waiting_for if is_waiting else None
        return Position(called, operation, waiting_for, has_left, traffic)

    def engine_error(self) -> ErrorReport | None:
        """The engine's fault in words, if this rank alone can explain it."""
        fault, me = self._handle.state.fault, self._job.describe(self._rank)
        if fault.cause == Cause.DEVICE:
            text = f"the GPU of {me} failed: {self._handle.device_error()}"
            return ErrorReport.of(errors.DeviceError(text))
        if fault.cause == Cause.MEMORY:
            return ErrorReport.of(errors.BpcmError(f"{me} has run out of memory"))
        if fault.cause != Cause.MISMATCH:
            return None
        header, key = fault.theirs, fault.sequence or fault.theirs.key
        sequence, scope = self._sequences.get(key), self._sequences.scope(key)
        if sequence and scope.purpose is not Purpose.COLLECTIVES:
            label = scope.label_with(tag_of(header.key, sequence.context))
            ours, theirs = describe(fault.ours) + label, describe(header.signature) + label
            what = "a message"
        else:
            ours = self.position(header.key, header.number).operation or "something else"
            theirs, what = describe(header.signature) + scope.label, f"operation {header.number}"
        if ours == theirs:
            theirs += ", but their plans do not fit together"
        return diagnosis.mismatch(what, [(self._rank, ours), (fault.peer, theirs)], self._job)

    def goodbye(self) -> Goodbye:
        traffic = {rank: self.messages.final_traffic(rank) for rank in list(self._handle.peers)}
        used = {rank: each for rank, each in traffic.items() if each.sent or each.arrived}
        return Goodbye(self._sequences.counts(), self._sequences.has_forgotten, used)
