"""Tells the log and the daemon when a path fails or returns, and closes the sockets it left."""

import logging
import time

from bpcm.background import in_background
from bpcm.control.channel import Channel
from bpcm.world.network import Network
from bpcm_transport.native.system import SECOND

#: The daemon may have to restore a dead rail's routes, so it is told again this often.
REMINDER = 2 * SECOND
#: For this long after a failure, sockets that UCX has left open are looked for.
REAPING = 10 * SECOND
log = logging.getLogger("bpcm")


class PathWatch:
    def __init__(self, channel: Channel, network: Network) -> None:
        self._channel, self._network, self._transport = channel, network, network.transport
        self._reported: set[tuple[int, int]] = set()
        self._failures: dict[tuple[int, int], int] = {}
        self._on_fallback: set[int] = set()
        self._told_at = self._reaped_at = self._down_at = 0

    def tick(self) -> None:
        now, before = time.monotonic_ns(), set(self._reported)
        for peer in self._transport.troubled() | {peer for peer, _ in before} | self._on_fallback:
            self._report_paths(peer)
        if self._down_at + REAPING > now > self._reaped_at + REAPING / 10:
            self._reaped_at = now
            self._network.reaper.reap()
        if self._reported != before or (self._reported and now - self._told_at > REMINDER):
            self._told_at = now
            # A frozen daemon must not hold up the control thread.
            in_background("report", self._network.tell_daemon)

    def _report_paths(self, peer: int) -> None:
        job = self._channel.job
        ends = f"from {job.describe(self._channel.rank)} to {job.describe(peer)}"
        rails_work = self._transport.has_working_rail(peer)
        if rails_work:
            self._on_fallback.discard(peer)
        for index, path in enumerate(self._transport.report([peer])):
            key = peer, index
            if path.failures and (not path.up or self._failures.get(key) != path.failures):
                self._down_at, self._failures[key] = time.monotonic_ns(), path.failures
            if self._transport.routes[peer][index].standby:
                if path.up and not rails_work and peer not in self._on_fallback:
                    self._on_fallback.add(peer)
                    remedy = f"carrying on over the management network, {path.rail}"
                    log.warning("every rail %s is dead; %s", ends, remedy)
            elif path.dead and key not in self._reported:
                self._reported.add(key)
                log.warning("%s %s is dead", path.rail, ends)
            elif path.up and key in self._reported:
                self._reported.remove(key)
                log.warning("%s %s works again", path.rail, ends)
