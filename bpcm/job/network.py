"""A rank's rails, and its lanes to other nodes. A lane is made when a plan first needs it."""

import logging
from contextlib import ExitStack

from bpcm.control.channel import this_machine
from bpcm.control.protocol import Card, Invitation, RailCard
from bpcm.daemon import protocol
from bpcm.daemon.client import DaemonClient
from bpcm.errors import NetworkError
from bpcm_transport.network.layout import StripedLane
from bpcm_transport.network.transport import Route, Striping
from bpcm_transport.ucx.rail import UcxRailDriver


class Network:
    def __init__(
        self, rank: int, job: Invitation, given: protocol.Registered, daemon: DaemonClient
    ) -> None:
        self._rank, self._job, self._daemon = rank, job, daemon
        if given.on_management and job.node_of.index(job.node_of[rank]) == rank:
            logging.getLogger("bpcm").warning(
                "%s has no spare network interface, so its data takes the management network, %s",
                job.describe(rank),
                ", ".join(rail.name for rail in given.rails),
            )
        with ExitStack() as on_failure:
            drivers = {}
            for rail in given.rails:
                drivers[rail.name] = UcxRailDriver(rail.name)
                on_failure.callback(drivers[rail.name].close)
            key = int.from_bytes(job.secret[:8], signed=True)
            self.striping = Striping(key, rank, len(job.node_of), drivers)
            on_failure.pop_all()
        rails = [
            RailCard(rail.name, rail.address, drivers[rail.name].address) for rail in given.rails
        ]
        self.card = Card(this_machine(), rails)

    def make_lane(self, peer: int, card: Card) -> StripedLane:
        ours_first = self._rank < peer
        sides = (self.card, card) if ours_first else (card, self.card)
        first, second = ([protocol.RailInfo(r.name, r.address) for r in s.rails] for s in sides)
        question = protocol.FindRoutes(first, second, card.machine == self.card.machine)
        pairs = self._daemon.ask(question, protocol.Routes).pairs
        if not pairs:
            raise NetworkError(
                f"no rail of {self._job.describe(self._rank)} ({_listed(self.card)}) can reach "
                f"{self._job.describe(peer)} ({_listed(card)})"
            )
        routes = [
            Route(self.card.rails[ours].name, card.rails[theirs].remote)
            for ours, theirs in (pair if ours_first else pair[::-1] for pair in pairs)
        ]
        return self.striping.make_lane(peer, routes)


def _listed(card: Card) -> str:
    return ", ".join(f"{rail.name} {rail.address}" for rail in card.rails) or "it has none"
