"""Joins the engine to the control channel: what is pending, and why the job has failed."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakKeyDictionary

from bpcm import errors
from bpcm.control import diagnosis
from bpcm.control.channel import Channel
from bpcm.control.member import Pending
from bpcm.control.protocol import (
    UNKNOWN_COUNT,
    ErrorReport,
    Fallback,
    Goodbye,
    JobInfo,
    MessageStall,
    Position,
)
from bpcm.engine.layout import NONE, Cause, Role, Stream
from bpcm.engine.runner import Runner
from bpcm.engine.work import JobFailed
from bpcm.job.fingerprint import describe
from bpcm.job.ids import tag_of
from bpcm.job.message_watch import MessageWatch, is_listening
from bpcm.job.ordering import Ordering
from bpcm.job.scope import Purpose, Scope

T = TypeVar("T")

#: How long to wait for the cause of a peer's fault.
VERDICT_SECONDS = 2.0
log = logging.getLogger("bpcm")


class Health:
    channel: Channel
    info: JobInfo

    def __init__(self, rank: int, spin: float) -> None:
        self.rank = rank
        self.runner = Runner(spin, self.error, self.interrupted, self.spawn)
        self.ordering = Ordering(self.runner, self.supervised)
        self.messages = MessageWatch(rank, self.runner, self.scope)
        self.failure: ErrorReport | None = None
        #: The program has been given the fault.
        self.was_raised = False
        #: Threads that work for BPCM itself, which closing must wait for.
        self.errands: list[threading.Thread] = []
        self.scopes: WeakKeyDictionary[Stream, Scope] = WeakKeyDictionary()
        #: It will call no more operations.
        self.leaving = False
        self.on_halted: Callable[[], None] = lambda: None
        self.describe_device_error: Callable[[], str] = str
        #: What the control thread does on each tick, and with what other ranks relay.
        self.on_tick: list[Callable[[], None]] = []
        self.on_detour: Callable[[Fallback], None] = lambda _: None

    def error(self, is_raised: bool) -> errors.BpcmError:
        """Why the engine has failed."""
        if not self.failure and self.runner.state.failure.cause == Cause.PEER_FAILED:
            self.channel.run(self.channel.member.await_error(VERDICT_SECONDS))
        if not self.failure:
            peer = self.info.describe(self.runner.state.failure.peer)
            self.report(
                self.own_error() or ErrorReport.of(errors.AbortedError(f"{peer} has failed"))
            )
        assert self.failure
        self.was_raised |= is_raised and threading.current_thread() not in self.errands
        return self.failure.exception()

    def interrupted(self) -> None:
        pending = [
            self.position(stream, p.number).operation for stream, p in self.pending().items()
        ]
        text = f"{self.info.describe(self.rank)} was interrupted"
        text += f" in {pending[0]}" if pending else ""
        self.was_raised = True  # the program has caused it
        self.report(ErrorReport.of(errors.AbortedError(text)))

    def crashed(self, where: str, error: BaseException) -> None:
        """BPCM's own code has raised, where the program cannot see it. That fails the job."""
        if not self.failure:
            log.error("%s raised", where, exc_info=error)
            text = f"{self.info.describe(self.rank)} failed in {where}: {error!r}"
            self.report(ErrorReport.of(errors.BpcmError(text)))

    def supervised(self, step: Callable[[], T]) -> T:
        """Run a later step of an asynchronous operation, which other ranks may be waiting for."""
        try:
            if not self.runner.state.failure.cause:
                return step()
        except Exception as error:
            self.crashed("an asynchronous operation", error)
        except BaseException:
            self.interrupted()
            raise
        raise JobFailed(self.error)

    def spawn(self, name: str, body: Callable[[], object]) -> threading.Thread:
        """Start a thread that fails the job if it raises."""

        def run() -> None:
            try:
                body()
            except BaseException as error:
                if not self.runner.state.failure.cause:  # or it was raised by that failure
                    self.crashed(f"the thread bpcm-{name}", error)

        thread = threading.Thread(target=run, name=f"bpcm-{name}", daemon=True)
        thread.start()
        return thread

    def report(self, failure: ErrorReport) -> None:
        if not self.failure:
            self.channel.call(lambda: self.channel.member.report(failure))

    def fail(self, failure: ErrorReport) -> None:
        self.runner.halt()
        with suppress(Exception):  # the verdict must not be lost
            self.on_halted()
        self.failure = self.failure or failure  # from here on the program may be told

    def own_error(self) -> ErrorReport | None:
        fault, me = self.runner.state.failure, self.info.describe(self.rank)
        if fault.cause == Cause.DEVICE:
            text = f"the GPU of {me} failed: {self.describe_device_error()}"
            return ErrorReport.of(errors.DeviceError(text))
        if fault.cause == Cause.MEMORY:
            return ErrorReport.of(errors.BpcmError(f"{me} has run out of memory"))
        if fault.cause != Cause.MISMATCH:
            return None
        header, streams = fault.theirs, self.runner.streams
        stream = streams.get(fault.stream or header.stream)
        scope = self.scope(stream)
        if stream and scope.purpose is not Purpose.COLLECTIVES:
            label = scope.label_with(tag_of(header.stream, stream.context))
            ours, theirs = describe(fault.ours) + label, describe(header.signature) + label
            what = "a message"
        else:
            ours = self.position(header.stream, header.number).operation or "something else"
            theirs, what = describe(header.signature) + scope.label, f"operation {header.number}"
        if ours == theirs:
            theirs += ", but their plans do not fit together"
        return diagnosis.mismatch(what, [(self.rank, ours), (fault.peer, theirs)], self.info)

    def pending(self) -> dict[int, Pending]:
        return self.messages.pending(self.leaving) | {
            identity: Pending(stream.oldest, stream.moves, scope.members, scope.timeout)
            for identity, stream in self.runner.streams.live().items()
            if stream.oldest < stream.submitted
            for scope in [self.scope(stream)]
            if scope.purpose is Purpose.COLLECTIVES
        }

    def is_busy(self) -> bool:
        """Whether closing now would cut off more than other threads' unmatched receives."""
        pending, watched = self.pending(), self.messages.watched
        return any(key not in watched or not is_listening(watched[key]) for key in pending)

    def goodbye(self) -> Goodbye:
        traffic = {rank: self.messages.traffic(rank) for rank in list(self.runner.peers)}
        for each in traffic.values():
            each.is_receiving = False
        used = {rank: each for rank, each in traffic.items() if each.sent or each.arrived}
        return Goodbye(self.runner.streams.counts(), self.runner.streams.has_forgotten, used)

    def position(self, stream: int, number: int, asker: int | None = None) -> Position:
        """With an `asker`, also how this rank's messages with that one stand."""
        # These are read first, as a deferred operation is counted before it ceases to be deferred.
        deferred = self.ordering.deferred_labels() if self.leaving else {None}
        position = Position(0, has_left=deferred <= {Role.RECEIVE})
        if asker is not None:
            position.traffic = self.messages.traffic(asker)
            position.traffic.will_receive = Role.RECEIVE in deferred
        if work := self.messages.watched.get(stream):
            position.called, position.operation = 1, self.messages.describe(work)
            return position
        streams = self.runner.streams
        if not (state := streams.get(stream)):
            position.called = streams.count(stream) or UNKNOWN_COUNT * streams.has_forgotten
            return position
        position.called, signature = state.submitted, state.history[number % state.history_length]
        # A stream that was dropped and made anew remembers nothing of before.
        if 0 < position.called - number <= state.history_length and signature.fingerprint:
            position.operation = describe(signature) + self.scope(state).label
        if state.oldest == number < position.called and state.waiting_for != NONE:
            position.waiting_for = state.waiting_for
        return position

    def message_stall(self, stream: int) -> MessageStall | None:
        return self.messages.stall(stream)

    def give_up(self, stream: int) -> None:
        self.messages.give_up(stream)

    def scope(self, stream: Stream | None) -> Scope:
        return self.scopes.get(stream, Scope()) if stream else Scope()
