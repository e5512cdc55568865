"""Works out from the ranks' positions who is holding an operation up."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from bpcm import errors
from bpcm.control.protocol import (
    UNKNOWN_COUNT,
    ErrorReport,
    GiveUp,
    Goodbye,
    JobInfo,
    MessageStall,
    Position,
    Stalled,
    Traffic,
)

_MOST_NAMED = 8


def diagnose(
    stall: Stalled,
    positions: Mapping[int, Position],
    dead: Collection[int],
    silent: Collection[int],
    job: JobInfo,
) -> ErrorReport | GiveUp | None:
    """None: it is too early to say that anything is wrong."""
    if dead:
        text = f"{_name(dead, job)} died without closing its communicator, so {subject(stall)}"
        return ErrorReport.of(errors.RankDiedError(f"{text}, cannot finish"))
    return _diagnose_living(stall, positions, silent, job)


def subject(stall: Stalled) -> str:
    operation = stall.position.operation
    return f"a {operation}" if stall.message else f"operation {stall.number}, {operation}"


def absentees(stall: Stalled, positions: Mapping[int, Position]) -> dict[int, Position]:
    """The ranks that have not called their part of the operation."""
    if not (message := stall.message):
        return {rank: at for rank, at in positions.items() if at.called <= stall.number}
    return {
        rank: at
        for rank in stall.members or ()
        if (at := positions.get(rank)) and at.traffic
        if _is_absent(message, message.traffic.get(rank, Traffic()), at.traffic)
    }


def _is_absent(message: MessageStall, ours: Traffic, theirs: Traffic) -> bool:
    """Counts stand in for tags: if all that the peer has done is known here, none of it fits."""
    is_on_its_way = theirs.arrived <= message.number
    match message.awaiting:
        case "send":
            return theirs.sent <= ours.arrived
        case "room":
            return is_on_its_way and not theirs.is_receiving
        case "receive":
            return theirs.matched <= ours.granted and not (is_on_its_way and theirs.is_receiving)
    return False


def _diagnose_living(
    stall: Stalled, positions: Mapping[int, Position], silent: Collection[int], job: JobInfo
) -> ErrorReport | GiveUp | None:
    what, absent = subject(stall), absentees(stall, positions)
    calls = [(rank, at.operation) for rank, at in positions.items() if at.operation]
    if not stall.message and len({operation for _, operation in calls}) > 1:
        return mismatch(f"operation {stall.number}", calls, job)
    left = [rank for rank, at in absent.items() if at.has_left]
    if stall.message and stall.message.awaiting != "send":
        left = [rank for rank in left if not getattr(absent[rank].traffic, "will_receive", False)]
    # A wildcard receive needs only one of its senders.
    if left and not (stall.message and len(left) < len(stall.members or ())):
        if stall.is_optional:
            text = f"{job.describe(stall.rank)} has started {what}, which cannot finish"
            return GiveUp(stall.stream, f"{text}: {_name(left, job)} has left the job")
        text = f"{_name(left, job)} left the job without calling {what}"
        return ErrorReport.of(
            errors.RankAbsentError(f"{text}; {job.describe(stall.rank)} is in it")
        )
    if stall.message and stall.message.is_moving and not (absent or silent):
        return None  # it is in a queue behind other messages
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
    elif stall.message:
        peers = _name(stall.members or (), job)
        error = errors.NetworkError(f"{waited}, and no data moves: it waits for {peers}")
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
        return ErrorReport(None, str(error))
    return ErrorReport(type(error).__name__, f"{error} (the timeout is {stall.timeout:g} s)")


def positions_of_leavers(left: Mapping[int, Goodbye], stall: Stalled) -> dict[int, Position]:
    members = left.keys() if stall.members is None else left.keys() & stall.members
    return {
        rank: Position(
            goodbye.called.get(stall.stream, UNKNOWN_COUNT * goodbye.has_forgotten),
            has_left=True,
            traffic=goodbye.traffic.get(stall.rank, Traffic()),
        )
        for rank in members
        for goodbye in [left[rank]]
    }


def mismatch(what: str, calls: Iterable[tuple[int, str]], job: JobInfo) -> ErrorReport:
    callers = defaultdict(list)
    for rank, operation in sorted(calls):
        callers[operation].append(rank)
    fewest_first = sorted(callers.items(), key=lambda item: len(item[1]))[:_MOST_NAMED]
    sides = "; ".join(
        f"{_name(ranks, job)} called {operation}" for operation, ranks in fewest_first
    )
    return ErrorReport.of(errors.MismatchError(f"ranks disagree on {what}: {sides}"))


def _name(ranks: Iterable[int], job: JobInfo) -> str:
    return errors.name_ranks(ranks, job.describe)
