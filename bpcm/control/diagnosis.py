"""Works out from the ranks' positions who is holding an operation up."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from bpcm import errors
from bpcm.control.protocol import Goodbye, Invitation, Position, Stalled, Verdict

_MOST_NAMED = 8


def diagnose(
    stall: Stalled,
    positions: Mapping[int, Position],
    dead: Collection[int],
    silent: Collection[int],
    job: Invitation,
) -> Verdict | None:
    """None: it is too early to say that anything is wrong."""
    what = f"operation {stall.number}, {stall.position.operation}"
    if dead:
        text = f"{_name(dead, job)} died without closing its communicator, so {what}, cannot finish"
        return Verdict.of(errors.RankDiedError(text))
    calls = {rank: at.operation for rank, at in positions.items() if at.operation}
    if len(set(calls.values())) > 1:
        return mismatch(stall.number, calls, job)
    absent = {rank: at for rank, at in positions.items() if at.called <= stall.number}
    if left := [rank for rank, at in absent.items() if at.has_left]:
        text = f"{_name(left, job)} left the job without calling {what}"
        return Verdict.of(errors.RankAbsentError(f"{text}; {job.describe(stall.rank)} is in it"))
    if stall.seconds < min(stall.warning_after, stall.timeout):
        return None

    waited = f"{job.describe(stall.rank)} has waited {stall.seconds:.0f} s in {what}"
    error: errors.BpcmError
    if silent:
        error = errors.RankFrozenError(
            f"{_name(silent, job)} does not answer: it is frozen or cut off; {waited}"
        )
    elif absent:
        error = errors.RankAbsentError(f"{waited}, which {_name(absent, job)} has not called")
    else:
        waits = [
            f"rank {rank} waits for {job.describe(at.waiting_for)}"
            for rank, at in sorted(positions.items())
            if at.waiting_for is not None
        ]
        error = errors.NetworkError(
            f"{waited}, and no data moves: {'; '.join(waits[:_MOST_NAMED])}"
        )
    if stall.seconds < stall.timeout:
        return Verdict(None, str(error))
    return Verdict(type(error).__name__, f"{error} (the timeout is {stall.timeout:g} s)")


def positions_of_leavers(left: Mapping[int, Goodbye], stall: Stalled) -> dict[int, Position]:
    members = left.keys() if stall.members is None else left.keys() & stall.members
    return {r: Position(left[r].called.get(stall.stream, 0), has_left=True) for r in members}


def mismatch(number: int, calls: Mapping[int, str], job: Invitation) -> Verdict:
    callers = defaultdict(list)
    for rank, operation in sorted(calls.items()):
        callers[operation].append(rank)
    fewest_first = sorted(callers.items(), key=lambda item: len(item[1]))[:_MOST_NAMED]
    sides = "; ".join(
        f"{_name(ranks, job)} called {operation}" for operation, ranks in fewest_first
    )
    return Verdict.of(errors.MismatchError(f"ranks disagree on operation {number}: {sides}"))


def _name(ranks: Iterable[int], job: Invitation) -> str:
    return errors.name_ranks(ranks, job.describe)
