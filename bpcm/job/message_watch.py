"""Picks the sends and receives that the watchdog looks at, and says where each stands.

One operation of each stream is watched. That is the oldest one that the program is waiting for,
which can time out. If there is none, it is the oldest of all, to learn whether its peer has gone.
"""

from collections import defaultdict
from collections.abc import Callable

from bpcm.control.member import Pending
from bpcm.control.protocol import Awaiting, MessageStall, Traffic
from bpcm.engine.layout import Manner, Role, Stream
from bpcm.engine.runner import Runner
from bpcm.engine.work import WAITS, EngineWork
from bpcm.job.fingerprint import describe
from bpcm.job.ids import stream_id, tag_of
from bpcm.job.scope import Purpose, Scope


class MessageWatch:
    def __init__(self, rank: int, runner: Runner, scope: Callable[[Stream], Scope]) -> None:
        self._rank, self._runner, self._scope = rank, runner, scope
        #: What `pending` last gave, by the same ids.
        self.watched: dict[int, EngineWork] = {}
        #: The progress with each one's peers, as of its last report.
        self._moves: dict[int, int] = {}
        #: Streams whose peers have left, and have nothing more on its way.
        self._hopeless: set[int] = set()

    def pending(self, closing: bool) -> dict[int, Pending]:
        running, waited_for = self._running(), self._waited_for()
        found, watched = {}, {}
        for stream in running.keys() | waited_for.keys():
            scope, work = self._scope(stream), waited_for.get(stream) or running[stream][0]
            if scope.purpose is Purpose.COLLECTIVES:
                continue
            # Closing does not wait for another thread's blocking receive, so neither can that fail.
            is_unwaited = stream not in waited_for or (closing and is_listening(work))
            is_optional = is_unwaited and scope.purpose is Purpose.MESSAGES
            older = [other for other in running.get(stream, ()) if other.serial < work.serial]
            # Later messages must not hide that this one is never matched, but older ones count.
            is_moving = not all(map(_is_unmatched, (work, *older)))
            moves = hash((work.serial, len(older), is_moving and self._moves_with(scope)))
            watched[identity := stream_id(self._rank, stream.id)] = work
            found[identity] = Pending(
                0, moves, scope.members, scope.timeout, is_optional, is_optional and not closing
            )
        self.watched = watched
        self._moves = {key: moves for key, moves in self._moves.items() if key in watched}
        return found

    def describe(self, work: EngineWork) -> str:
        tag = tag_of(work.operation.key, work.stream.context)
        return describe(work.call.signature) + self._scope(work.stream).label_with(tag)

    def stall(self, identity: int) -> MessageStall | None:
        if not (work := self.watched.get(identity)):
            return None
        scope, op = self._scope(work.stream), work.operation
        # The counts are read first: if the match comes just now, they are then too low to blame.
        traffic = {r: self.traffic(r) for r in scope.members or () if r in self._runner.peers}
        awaiting: Awaiting = "data"
        if _is_posted(work):
            awaiting = "send"
        elif work.call.role == Role.SEND and not op.matched:
            awaiting = "room" if work.call.eager else "receive"
        moves = self._moves_with(scope)
        is_moving, self._moves[identity] = moves != self._moves.get(identity, moves), moves
        return MessageStall(awaiting, op.number, traffic, is_moving)

    def traffic(self, rank: int) -> Traffic:
        has_wildcards, peer = self._runner.state.wildcards > 0, self._runner.peers.get(rank)
        if not peer:
            return Traffic(is_receiving=has_wildcards)
        is_receiving = has_wildcards or peer.posted > 0
        return Traffic(peer.sent, peer.arrived, peer.matched, peer.granted, is_receiving)

    def give_up(self, identity: int) -> None:
        if work := self.watched.get(identity):
            self._hopeless.add(work.stream.id)

    def has_given_up(self, work: EngineWork) -> bool:
        """A receive that the engine has yet to post may still find a message that has come."""
        is_stuck = _is_posted(work) or (work.call.role == Role.SEND and not work.operation.matched)
        return is_stuck and work.stream.id in self._hopeless

    def _waited_for(self) -> dict[Stream, EngineWork]:
        blockers = (waited.blocker() for waited in WAITS.copy().values())
        ours = (work for work in blockers if work and work.runner is self._runner)
        return {work.stream: work for work in sorted(ours, key=lambda work: -work.serial)}

    def _running(self) -> dict[Stream, list[EngineWork]]:
        """Oldest first."""
        found = defaultdict(list)
        for work in self._runner.in_flight.copy().values():
            if work.is_running() and not (self._hopeless and self.has_given_up(work)):
                found[work.stream].append(work)
        return dict(found)

    def _moves_with(self, scope: Scope) -> int:
        peers = self._runner.peers
        return sum(peers[rank].moves for rank in scope.members or () if rank in peers)


def is_listening(work: EngineWork) -> bool:
    """Whether it is a blocking receive that has no message yet."""
    return _is_posted(work) and work.operation.manners == Manner.BLOCKING


def _is_posted(work: EngineWork) -> bool:
    return work.operation.posted_as != 0 and not work.operation.matched


def _is_unmatched(work: EngineWork) -> bool:
    """A small send needs no match to move."""
    return not work.operation.matched and (work.call.role != Role.SEND or not work.call.eager)
