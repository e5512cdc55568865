"""Joins the engine to the control channel: what is pending, and why the job has failed."""

from collections.abc import Callable

from bpcm import errors
from bpcm.control import diagnosis
from bpcm.control.channel import Channel
from bpcm.control.member import Pending
from bpcm.control.protocol import Invitation, Position, Verdict
from bpcm.engine.layout import HISTORY, NONE, Cause
from bpcm.engine.runner import Runner
from bpcm.job.fingerprint import describe

#: How long to wait for the cause of a peer's failure.
VERDICT_SECONDS = 2.0


class Health:
    runner: Runner
    channel: Channel
    invitation: Invitation

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.verdict: Verdict | None = None
        #: Of each stream that is not the whole job's.
        self.members: dict[int, list[int]] = {}
        #: Called before the program is told of a failure.
        self.on_failure: list[Callable[[], None]] = []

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
        text = f"{self.invitation.describe(self._rank)} was interrupted"
        text += f" in {pending[0]}" if pending else ""
        self.report(Verdict.of(errors.AbortedError(text)))

    def report(self, verdict: Verdict) -> None:
        if not self.verdict:
            self.channel.run(self.channel.member.report(verdict))

    def fail(self, verdict: Verdict) -> None:
        for action in self.on_failure:
            action()
        self.verdict = self.verdict or verdict
        self.runner.halt()

    def own_verdict(self) -> Verdict | None:
        failure = self.runner.state.failure
        if failure.cause != Cause.MISMATCH:
            return None
        number, theirs = failure.theirs.number, describe(failure.theirs.signature)
        ours = self.position(failure.theirs.stream, number).operation or "something else"
        if ours == theirs:
            theirs += ", but their plans do not fit together"
        calls = {self._rank: ours, failure.peer: theirs}
        return diagnosis.mismatch(number, calls, self.invitation)

    def pending(self) -> dict[int, Pending]:
        return {
            identity: Pending(stream.oldest, stream.moves, self.members.get(identity))
            for identity, stream in list(self.runner.streams.items())
            if stream.oldest < stream.submitted
        }

    def position(self, stream: int, number: int) -> Position:
        if not (state := self.runner.streams.get(stream)):
            return Position(0)
        position = Position(state.submitted)
        if 0 < position.called - number <= HISTORY:
            position.operation = describe(state.history[number % HISTORY])
        if state.oldest == number < position.called and state.waiting_for != NONE:
            position.waiting_for = state.waiting_for
        return position
