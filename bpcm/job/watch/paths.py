"""Says when paths fail and return, to the log and the daemon, and clears up after them."""

import logging
import time

from bpcm.background import in_background
from bpcm.job.network import Network
from bpcm_transport.native.system import SECOND

#: The daemon may have to restore a dead rail's routes, so it is told again this often.
REMINDER = 2 * SECOND
#: For this long after a failure, sockets that UCX has left open are looked for.
REAPING = 10 * SECOND
log = logging.getLogger("bpcm")


class PathWatch:
    def __init__(self, network: Network) -> None:
        self._network, self._striping = network, network.striping
        self._reported: set[tuple[int, int]] = set()
        self._failures: dict[tuple[int, int], int] = {}
        self._detoured: set[int] = set()
        self._told_at = self._reaped_at = self._down_at = 0

    def tick(self) -> None:
        now, before = time.monotonic_ns(), set(self._reported)
        for peer in self._striping.troubled() | {peer for peer, _ in before} | self._detoured:
            self._report_paths(peer)
        if self._down_at + REAPING > now > self._reaped_at + REAPING / 10:
            self._reaped_at = now
            self._network.reaper.reap()
        if self._reported != before or (self._reported and now - self._told_at > REMINDER):
            self._told_at = now
            # A frozen daemon must not hold up the control thread.
            in_background("report", self._network.tell_daemon)

    def _report_paths(self, peer: int) -> None:
        job = self._network.job
        way = f"from {job.describe(self._network.rank)} to {job.describe(peer)}"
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
