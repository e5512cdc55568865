"""Finds a way over the management network when all paths to a peer have failed.

The engine handles a failed path by itself. It cannot tell dead rails from a stopped peer when all
are silent, so then the peer is asked over the control channel.
"""

import logging
import time
from collections.abc import Callable

from bpcm.addresses import local_address_towards
from bpcm.control.protocol import Fallback, RailEndpoint
from bpcm.daemon.rails import management_rail
from bpcm.errors import BpcmError
from bpcm.job.network import Network
from bpcm_transport.lane import TransportError
from bpcm_transport.native.system import MILLISECOND
from bpcm_transport.network.transport import Route

SILENCE = 500 * MILLISECOND
#: A peer that is running has this long to answer on a rail too; longer while they are connecting.
GRACE, FIRST_GRACE = 300 * MILLISECOND, 5000 * MILLISECOND
log = logging.getLogger("bpcm")


class Detours:
    def __init__(
        self, network: Network, send: Callable[[Fallback], None], connect: Callable[[int], None]
    ) -> None:
        self._connect = connect
        self._network, self._striping, self._send = network, network.striping, send
        self._me = network.job.describe(network.rank)
        #: For each peer that has been asked: when, and when it answered.
        self._asked: dict[int, tuple[int, int]] = {}
        self._offered: set[int] = set()

    def tick(self) -> None:
        now = time.monotonic_ns()
        for peer in self._striping.troubled() | set(self._asked):
            lane = self._striping.lanes[peer]
            asked_at, answered_at = self._asked.get(peer, (0, 0))
            silent_since, grace = lane.unanswered_since, GRACE if lane.heard_at else FIRST_GRACE
            if not silent_since or now - silent_since < SILENCE:
                self._asked.pop(peer, None)
            elif answered_at > silent_since and now - answered_at > grace:
                self._give_up_rails(peer)
                del self._asked[peer]
            elif answered_at < silent_since and now - asked_at > SILENCE:
                self._asked[peer] = now, 0
                self._send(Fallback(self._network.rank, peer, "ask"))

    def on_detour(self, message: Fallback) -> None:
        peer = message.source
        if peer not in self._striping.lanes:
            self._connect(peer)  # it asks again if that does not help
            return
        if message.step == "ask":
            self._send(Fallback(self._network.rank, peer, "here"))
        elif message.step == "here" and peer in self._asked:
            self._asked[peer] = self._asked[peer][0], time.monotonic_ns()
        elif (
            message.rail
            and not self._striping.routes[peer][-1].standby
            and (ours := self._offer(peer))
        ):
            self._network.reaper.peer_workers.update(message.rail.listeners)
            self._striping.add_path(peer, Route(ours.name, message.rail.remote, standby=True))
            self._striping.start(self._striping.lanes[peer])
            self._network.wake()

    def _give_up_rails(self, peer: int) -> None:
        self._striping.lanes[peer].vouched_at = time.monotonic_ns()
        self._network.wake()
        self._offer(peer)

    def _offer(self, peer: int) -> RailEndpoint | None:
        """The management network is listened on only from the moment that it is needed."""
        network = self._network
        if not network.config.management_fallback:
            return None
        try:
            [rail, *_] = management_rail(local_address_towards(network.job.coordinator_host))
            info = network.open_rail(rail)
        except (BpcmError, TransportError, ValueError) as error:
            log.warning("%s cannot fall back on the management network: %s", self._me, error)
            return None
        if peer not in self._offered:
            self._offered.add(peer)
            self._send(Fallback(network.rank, peer, "offer", info))
        return info
