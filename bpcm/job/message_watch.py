"""Picks the sends and receives that the watchdog looks at, and says where each stands.

Each one that the program is waiting for is watched, and can time out. Of the rest, one for each
stream is watched, only to find out whether its peer has died or left.
"""

import itertools
from collections.abc import Callable, Iterator

from bpcm.control.member import Pending
from bpcm.control.protocol import Awaiting, MessageStall, Traffic
from bpcm.engine.layout import Role, Stream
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
        #: Streams whose unmatched operations are known to stay so.
        self._hopeless: set[int] = set()

    def pending(self, closing: bool) -> dict[int, Pending]:
        found, watched = {}, {}
        for serial, work in itertools.chain(self._waited_for(), self._one_of_each_stream()):
            scope, op = self._scope(work.stream), work.operation
            identity = stream_id(self._rank, work.stream.id, serial)
            is_optional = serial is None and scope.purpose is Purpose.MESSAGES
            # Other messages must not hide that this one is never matched.
            is_unmatched = not op.matched and (work.call.role != Role.SEND or not work.call.eager)
            moves = -op.address if is_unmatched else self._moves_with(scope)
            is_idle = is_optional and not closing
            watched[identity] = work
            found[identity] = Pending(0, moves, scope.members, scope.timeout, is_optional, is_idle)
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
        if not op.matched and work.call.role != Role.SEND:
            awaiting = "send"
        elif not op.matched:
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
        return work.stream.id in self._hopeless and not work.operation.matched

    def _waited_for(self) -> Iterator[tuple[int | None, EngineWork]]:
        for serial, waited in WAITS.copy().items():
            work = waited.blocker()
            if work and work.runner is self._runner and work.call.role != Role.COLLECTIVE:
                yield serial, work

    def _one_of_each_stream(self) -> Iterator[tuple[int | None, EngineWork]]:
        seen = set()
        for work in self._runner.in_flight.copy().values():
            if work.stream in seen or work.operation.state:
                continue
            if not (self._hopeless and self.has_given_up(work)):
                seen.add(work.stream)
                if work.call.role != Role.COLLECTIVE:
                    yield None, work

    def _moves_with(self, scope: Scope) -> int:
        peers = self._runner.peers
        return sum(peers[rank].moves for rank in scope.members or () if rank in peers)
