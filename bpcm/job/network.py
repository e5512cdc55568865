"""A rank's rails, and its lanes to other nodes. A lane is made when a plan first needs it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from bpcm.config import Config
from bpcm.control.channel import this_machine
from bpcm.control.protocol import EndpointInfo, JobInfo, RailEndpoint
from bpcm.daemon import protocol
from bpcm.daemon.broker_client import open_port
from bpcm.daemon.client import DaemonClient
from bpcm.daemon.routes import pair_by_name
from bpcm.errors import ConfigError, NetworkError
from bpcm_transport.ethernet.rail import EthernetRailDriver
from bpcm_transport.network.layout import StripedLane
from bpcm_transport.network.transport import Route, Striping
from bpcm_transport.ucx import library, verbs
from bpcm_transport.ucx.rail import RailSpec, UcxRailDriver
from bpcm_transport.ucx.sockets import Reaper

log = logging.getLogger("bpcm")


class Network:
    def __init__(
        self,
        rank: int,
        job: JobInfo,
        config: Config,
        given: protocol.Registered,
        daemon: DaemonClient,
        wake: Callable[[], None],
    ) -> None:
        self.rank, self.job, self.config, self.wake = rank, job, config, wake
        self._daemon, self._health = daemon, given.health
        #: One rank speaks for its node.
        self._is_spokesman = job.node_of.index(job.node_of[rank]) == rank
        self._ports, self.reaper = given.ports, Reaper()
        for note in given.notes:
            self._warn(note)
        if given.on_management:
            names = ", ".join(rail.name for rail in given.rails)
            self._warn(
                f"has no spare network interface, so its data takes the management network, {names}"
            )
        for name, health in given.health.items():
            if not health.up:
                self._warn(f"has a rail that the last job found dead: {name}")
        self._link_rails = given.link_rails
        self._verbs_devices = self._find_verbs_devices(
            [r for r in given.rails if r.name not in given.link_rails]
        )
        addressed = {rail.name for rail in given.rails}
        rails = given.rails + [
            protocol.RailInfo(n, "") for n in given.link_rails if n not in addressed
        ]
        self.striping = Striping(
            int.from_bytes(job.secret[:8], signed=True), rank, len(job.node_of), config.skip_zeros
        )
        try:
            self.info = EndpointInfo(this_machine(), [self.open_rail(rail) for rail in rails])
        except BaseException:
            self.striping.close()
            raise

    def open_rail(self, rail: protocol.RailInfo) -> RailEndpoint:
        if rail.name in self._link_rails and rail.name not in self.striping.rails:
            link, port = open_port(rail.name, self.config.socket)
            self.striping.add_rail(rail.name, EthernetRailDriver(link, port, self.job.secret))
        elif rail.name not in self.striping.rails:
            devices, named_node = self._verbs_devices, self.config.node is not None
            spec = RailSpec(
                rail.name, self._ports, devices.get(rail.name), bool(devices), named_node
            )
            self.striping.add_rail(rail.name, UcxRailDriver(spec))
        driver = self.striping.rails[rail.name]
        return RailEndpoint(
            rail.name, rail.address, driver.transport, driver.address, driver.listeners
        )

    def make_lane(self, peer: int, info: EndpointInfo) -> StripedLane:
        ours_first = self.rank < peer
        sides = (self.info, info) if ours_first else (info, self.info)
        first, second = ([rail for rail in side.rails if rail.address] for side in sides)
        infos = ([protocol.RailInfo(r.name, r.address) for r in side] for side in (first, second))
        question = protocol.FindRoutes(next(infos), next(infos), info.machine == self.info.machine)
        pairs = [
            (first[i], second[j]) for i, j in self._daemon.ask(question, protocol.Routes).pairs
        ]
        first, second = ([rail for rail in side.rails if not rail.address] for side in sides)
        by_name = pair_by_name([rail.name for rail in first], [rail.name for rail in second])
        pairs += [(first[i], second[j]) for i, j in by_name]
        ends = pairs if ours_first else [(ours, theirs) for theirs, ours in pairs]
        us = f"{self.job.describe(self.rank)} ({_listed(self.info)})"
        them = f"{self.job.describe(peer)} ({_listed(info)})"
        if not ends:
            raise NetworkError(f"no rail of {us} can reach {them}")
        if any(ours.transport != theirs.transport for ours, theirs in ends):
            raise NetworkError(
                f"{us} and {them} differ in transport; give both the same link_rails, or set "
                "rdma = false to use TCP on both"
            )
        self.reaper.peer_workers.update(
            address for _, theirs in ends for address in theirs.listeners
        )
        unknown = protocol.RailHealth(True)
        routes = [
            Route(ours.name, theirs.remote, self._health.get(ours.name, unknown).bytes_per_second)
            for ours, theirs in ends
        ]
        return self.striping.make_lane(peer, routes)

    def rails_other_than(self, names: Sequence[str]) -> int:
        return sum(
            rail.state.bit for name, rail in self.striping.rails.items() if name not in names
        )

    def slowest_rail(self) -> tuple[str | None, float]:
        """Of those that work; and its part of their summed rate."""
        rates: dict[str, float] = {}
        for path in self.striping.report():
            if path.up and path.bytes_per_second:
                rates[path.rail] = max(rates.get(path.rail, 0), path.bytes_per_second)
        if len(rates) < 2:
            return None, 1
        return min(rates, key=rates.__getitem__), min(rates.values()) / sum(rates.values())

    def tell_daemon(self) -> None:
        paths = self.striping.report()
        health = {}
        for rail in self.info.rails:
            if own := [path for path in paths if path.rail == rail.name]:
                rate = max(min(path.bytes_per_second or 0, 1e12) for path in own)
                dead = all(path.dead for path in own)  # or the fault may be at the other end
                health[rail.name] = protocol.RailHealth(not dead, rate if rate >= 1e3 else None)
        with suppress(ConfigError):  # an interface may have been removed
            self._daemon.ask(protocol.ReportRails(health), protocol.Done)

    def close(self) -> None:
        self.tell_daemon()
        self.striping.close()

    def _find_verbs_devices(self, rails: Sequence[protocol.RailInfo]) -> dict[str, str]:
        found = {
            rail.name: device
            for rail in rails
            if self.config.rdma and (device := verbs.verbs_device(rail.name))
        }
        if not found:
            return {}
        if folder := verbs.rdma_ucx(self.config.ucx):
            library.prefer(folder)
        lack = "no UCX 1.21 or later with RDMA modules"
        if self.config.ucx and not folder:
            raise ConfigError(f"ucx = {self.config.ucx!r}: there is {lack} under it")
        if not library.has_rdma():
            self._warn(
                f"uses TCP on {', '.join(found)}, which can do RDMA, because {lack} was found "
                "(PyPI's has none). Install one, such as conda-forge's, and set BPCM_UCX to its "
                "prefix; or set rdma = false."
            )
            return {}
        if problem := verbs.memlock_problem():
            raise ConfigError(problem)
        return found

    def _warn(self, text: str) -> None:
        if self._is_spokesman:
            log.warning("%s %s", self.job.describe(self.rank), text)


def _listed(info: EndpointInfo) -> str:
    return ", ".join(f"{r.name} {r.address} by {r.transport}" for r in info.rails) or "it has none"
