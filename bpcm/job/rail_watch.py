"""Says when paths fail and return, and finds a way over the management network when all have.

The engine handles a failed path by itself. It cannot tell dead rails from a stopped peer when all
are silent, so then the peer is asked over the control channel.
"""

import logging
import threading
import time
from collections.abc import Callable

from bpcm.control.protocol import Detour, RailCard
from bpcm.control.rendezvous import local_address_towards
from bpcm.daemon.rails import management_rail
from bpcm.errors import BpcmError
from bpcm.job.network import Network
from bpcm_transport.lane import TransportError
from bpcm_transport.native.system import MILLISECOND
from bpcm_transport.network.transport import Route

SILENCE = 500 * MILLISECOND
#: A peer that is running has this long to answer on a rail too; longer while they are connecting.
GRACE, FIRST_GRACE = 300 * MILLISECOND, 5000 * MILLISECOND
#: The daemon may have to restore a dead rail's routes, so it is told again this often.
REMINDER = 2000 * MILLISECOND
#: For this long after a failure, sockets that UCX has left open are looked for.
REAPING = 10_000 * MILLISECOND
log = logging.getLogger("bpcm")


class RailWatch:
    def __init__(self, network: Network, send: Callable[[Detour], None]) -> None:
        self._network, self._striping, self._send = network, network.striping, send
        self._me = network.job.describe(network.rank)
        #: For each peer that has been asked: when, and when it answered.
        self._asked: dict[int, tuple[int, int]] = {}
        self._offered: set[int] = set()
        self._reported: set[tuple[int, int]] = set()
        self._failures: dict[tuple[int, int], int] = {}
        self._detoured: set[int] = set()
        self._told_at = self._reaped_at = self._down_at = 0

    def tick(self) -> None:
        now, before = time.monotonic_ns(), set(self._reported)
        for peer in (
            self._striping.troubled() | {peer for peer, _ in self._reported} | self._detoured
        ):
            self._report_paths(peer)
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
                self._send(Detour(self._network.rank, peer, "ask"))
        if self._down_at + REAPING > now > self._reaped_at + REAPING / 10:
            self._reaped_at = now
            self._network.reaper.reap()
        if self._reported != before or (self._reported and now - self._told_at > REMINDER):
            self._told_at = now
            # A frozen daemon must not hold up the control thread.
            threading.Thread(
                target=self._network.tell_daemon, name="bpcm-report", daemon=True
            ).start()

    def on_detour(self, message: Detour) -> None:
        peer = message.source
        if peer not in self._striping.lanes:
            return  # its rails are silent because we have not needed it yet
        if message.step == "ask":
            self._send(Detour(self._network.rank, peer, "here"))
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

    def _offer(self, peer: int) -> RailCard | None:
        """The management network is listened on only from the moment that it is needed."""
        network = self._network
        if not network.config.management_fallback:
            return None
        try:
            [rail, *_] = management_rail(local_address_towards(network.job.coordinator_host))
            card = network.open_rail(rail)
        except (BpcmError, TransportError, ValueError) as error:
            log.warning("%s cannot fall back on the management network: %s", self._me, error)
            return None
        if peer not in self._offered:
            self._offered.add(peer)
            self._send(Detour(network.rank, peer, "offer", card))
        return card

    def _report_paths(self, peer: int) -> None:
        way = f"from {self._me} to {self._network.job.describe(peer)}"
        rails_work = self._striping.lanes[peer].paths_up
        if rails_work:
            self._detoured.discard(peer)
        for index, path in enumerate(self._striping.report([peer])):
            key = peer, index
            if path.failures and (not path.up or self._failures.get(key) != path.failures):
                self._down_at, self._failures[key] = time.monotonic_ns(), path.failures
            if self._striping.routes[peer][index].standby:
                if path.up and not rails_work and peer not in self._detoured:
                    self._detoured.add(peer)
                    detour = f"carrying on over the management network, {path.rail}"
                    log.warning("every rail %s is dead; %s", way, detour)
            elif path.dead and key not in self._reported:
                self._reported.add(key)
                log.warning("%s %s is dead", path.rail, way)
            elif path.up and key in self._reported:
                self._reported.remove(key)
                log.warning("%s %s works again", path.rail, way)
