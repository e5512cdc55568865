"""Joins the engine to the control channel: what is pending, and why the job has failed."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from bpcm import errors
from bpcm.control import diagnosis
from bpcm.control.channel import Channel
from bpcm.control.member import Pending
from bpcm.control.protocol import Detour, Invitation, Position, Verdict
from bpcm.engine.layout import NONE, Cause, Stream
from bpcm.engine.runner import Runner
from bpcm.job.fingerprint import describe

#: How long to wait for the cause of a peer's failure.
VERDICT_SECONDS = 2.0


class Scope(NamedTuple):
    """Of a stream."""

    #: None: the whole job.
    members: list[int] | None = None
    #: What to add to the names of its operations.
    label: str = ""
    timeout: float | None = None


class Health:
    runner: Runner
    channel: Channel
    invitation: Invitation

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.verdict: Verdict | None = None
        self.scopes: WeakKeyDictionary[Stream, Scope] = WeakKeyDictionary()
        #: It will call no more operations.
        self.leaving = False
        self.on_halted: Callable[[], None] = lambda: None
        self.describe_device_error: Callable[[], str] = str
        #: What the control thread does on each tick, and with what other ranks relay.
        self.on_tick: list[Callable[[], None]] = []
        self.on_detour: Callable[[Detour], None] = lambda _: None

    def error(self) -> errors.BpcmError:
        """Why the engine has failed."""
        if not self.verdict and self.runner.state.failure.cause == Cause.PEER_FAILED:
            self.channel.run(self.channel.member.await_verdict(VERDICT_SECONDS))
        if not self.verdict:
            peer = self.invitation.describe(self.runner.state.failure.peer)
            self.report(self.own_verdict() or Verdict.of(errors.AbortedError(f"{peer} has failed")))
        assert self.verdict
        return self.verdict.exception()

    def interrupted(self) -> None:
        pending = [
            self.position(stream, p.number).operation for stream, p in self.pending().items()
        ]
        text = f"{self.invitation.describe(self.rank)} was interrupted"
        text += f" in {pending[0]}" if pending else ""
        self.report(Verdict.of(errors.AbortedError(text)))

    def report(self, verdict: Verdict) -> None:
        if not self.verdict:
            self.channel.run(self.channel.member.report(verdict))

    def fail(self, verdict: Verdict) -> None:
        self.runner.halt()
        self.on_halted()
        self.verdict = self.verdict or verdict  # from here on the program may be told

    def own_verdict(self) -> Verdict | None:
        failure = self.runner.state.failure
        if failure.cause == Cause.DEVICE:
            text = f"the GPU of {self.invitation.describe(self.rank)} failed"
            return Verdict.of(errors.DeviceError(f"{text}: {self.describe_device_error()}"))
        if failure.cause != Cause.MISMATCH:
            return None
        number, stream = failure.theirs.number, self.runner.streams.get(failure.theirs.stream)
        theirs = describe(failure.theirs.signature) + self.scope(stream).label
        ours = self.position(failure.theirs.stream, number).operation or "something else"
        if ours == theirs:
            theirs += ", but their plans do not fit together"
        calls = {self.rank: ours, failure.peer: theirs}
        return diagnosis.mismatch(number, calls, self.invitation)

    def pending(self) -> dict[int, Pending]:
        return {
            identity: Pending(stream.oldest, stream.moves, scope.members, scope.timeout)
            for identity, stream in self.runner.live_streams().items()
            if stream.oldest < stream.submitted
            for scope in [self.scope(stream)]
        }

    def called(self) -> dict[int, int]:
        live = self.runner.live_streams()
        return self.runner.called | {identity: live[identity].submitted for identity in live}

    def position(self, stream: int, number: int) -> Position:
        if not (state := self.runner.streams.get(stream)):
            return Position(self.runner.called.get(stream, 0), has_left=self.leaving)
        position = Position(state.submitted, has_left=self.leaving)
        signature = state.history[number % state.history_length]
        # A stream that was dropped and made anew remembers nothing of before.
        if 0 < position.called - number <= state.history_length and signature.fingerprint:
            position.operation = describe(signature) + self.scope(state).label
        if state.oldest == number < position.called and state.waiting_for != NONE:
            position.waiting_for = state.waiting_for
        return position

    def scope(self, stream: Stream | None) -> Scope:
        return self.scopes.get(stream, Scope()) if stream else Scope()
