"""Opens a world's rails on this rank, and pairs them with a peer's to make a lane."""

import functools
import logging
from collections.abc import Sequence
from contextlib import suppress

from bpcm.addresses import local_address_towards
from bpcm.config import Config
from bpcm.control.channel import Channel, this_machine
from bpcm.control.protocol import EndpointInfo, RailEndpoint
from bpcm.daemon import protocol
from bpcm.daemon.broker_client import open_port
from bpcm.daemon.client import DaemonClient
from bpcm.daemon.rails import management_rail
from bpcm.daemon.routes import pair_by_name
from bpcm.engine.handle import WorldHandle
from bpcm.errors import ConfigError, NetworkError
from bpcm_transport.ethernet.rail import EthernetRailDriver
from bpcm_transport.network.layout import StripedLane
from bpcm_transport.network.transport import NetworkTransport, Route
from bpcm_transport.ucx import library, verbs
from bpcm_transport.ucx.rail import RailSpec, UcxContexts, UcxRailDriver
from bpcm_transport.ucx.sockets import Reaper


class Network:
    def __init__(
        self,
        channel: Channel,
        config: Config,
        given: protocol.Registered,
        daemon: DaemonClient,
        contexts: UcxContexts,
        handle: WorldHandle,
    ) -> None:
        """`given` is the daemon's choice of rails for this job."""
        self._rank, self._job, self._config = channel.rank, channel.job, config
        self._given, self._daemon, self._contexts = given, daemon, contexts
        self.reaper = Reaper()
        if given.on_management and not config.management_fallback:
            raise ConfigError("there is no spare interface, and management_fallback is off")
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
        with_ip = [rail for rail in given.rails if rail.name not in given.link_rails]
        self._verbs_devices = self._find_verbs_devices(with_ip)
        addressed = {rail.name for rail in given.rails}
        bare = [protocol.RailInfo(name, "") for name in given.link_rails if name not in addressed]
        job_word, size = int.from_bytes(self._job.secret[:8], signed=True), len(self._job.node_of)
        self.transport = NetworkTransport(
            job_word, self._rank, size, config.skip_zeros, handle.state
        )
        self.rails = self.transport.rails
        try:
            self.info = EndpointInfo(this_machine(), [*map(self._open_rail, given.rails + bare)])
        except BaseException:
            self.transport.close()
            raise

    def make_lane(self, peer: int, info: EndpointInfo) -> StripedLane:
        # Both ranks put the lower one's rails first, so that they list the paths in one order.
        ours_first = self._rank < peer
        sides = (self.info, info) if ours_first else (info, self.info)
        first, second = ([rail for rail in side.rails if rail.address] for side in sides)
        infos = ([protocol.RailInfo(r.name, r.address) for r in side] for side in (first, second))
        question = protocol.FindRoutes(next(infos), next(infos), info.machine == self.info.machine)
        by_address = self._daemon.ask(question, protocol.Routes).pairs
        pairs = [(first[i], second[j]) for i, j in by_address]
        first, second = ([rail for rail in side.rails if not rail.address] for side in sides)
        by_name = pair_by_name([rail.name for rail in first], [rail.name for rail in second])
        pairs += [(first[i], second[j]) for i, j in by_name]
        ends = pairs if ours_first else [(ours, theirs) for theirs, ours in pairs]
        us = f"{self._job.describe(self._rank)} ({_listed(self.info)})"
        them = f"{self._job.describe(peer)} ({_listed(info)})"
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
        rates = {name: health.bytes_per_second for name, health in self._given.health.items()}
        routes = [Route(ours.name, theirs.remote, rates.get(ours.name)) for ours, theirs in ends]
        return self.transport.make_lane(peer, routes)

    def open_management_rail(self) -> RailEndpoint | None:
        """The management network is listened on only from the moment that a fallback needs it."""
        if not self._config.management_fallback:
            return None
        [rail, *_] = management_rail(local_address_towards(self._job.coordinator_host))
        return self._open_rail(rail)

    def add_fallback(self, peer: int, ours: RailEndpoint, theirs: RailEndpoint) -> None:
        self.reaper.peer_workers.update(theirs.listeners)
        self.transport.add_path(peer, Route(ours.name, theirs.remote, standby=True))
        self.transport.start(self.transport.lanes[peer])

    def has_fallback(self, peer: int) -> bool:
        return self.transport.routes[peer][-1].standby

    def uses_only_rdma(self, peer: int) -> bool:
        routes = (route for route in self.transport.routes[peer] if not route.standby)
        return all(self.rails[route.rail].transport == "rdma" for route in routes)

    def rails_other_than(self, names: Sequence[str]) -> int:
        return sum(rail.state.bit for name, rail in self.rails.items() if name not in names)

    def slowest_rail(self) -> tuple[int, float]:
        """The bit of the slowest working rail, and its share of their summed bandwidth."""
        rates: dict[str, float] = {}
        for path in self.transport.report():
            if path.up and path.bytes_per_second:
                rates[path.rail] = max(rates.get(path.rail, 0), path.bytes_per_second)
        if len(rates) < 2:
            return 0, 1
        slowest = min(rates, key=rates.__getitem__)
        return self.rails[slowest].state.bit, rates[slowest] / sum(rates.values())

    def tell_daemon(self) -> None:
        paths = self.transport.report()
        health = {}
        for rail in self.info.rails:
            if own := [path for path in paths if path.rail == rail.name]:
                rate = max(min(path.bytes_per_second or 0, 1e12) for path in own)
                dead = all(path.dead for path in own)  # otherwise the fault may be a peer's
                health[rail.name] = protocol.RailHealth(not dead, rate if rate >= 1e3 else None)
        with suppress(ConfigError):  # an interface may have been removed
            self._daemon.ask(protocol.ReportRails(health), protocol.Done)

    def close(self) -> None:
        self.tell_daemon()
        self.transport.close()

    def _open_rail(self, rail: protocol.RailInfo) -> RailEndpoint:
        name, devices = rail.name, self._verbs_devices
        if name in self._given.link_rails and name not in self.rails:
            raw = *open_port(name, self._config.socket), self._job.secret
            self.transport.add_rail(name, functools.partial(EthernetRailDriver, *raw))
        elif name not in self.rails:
            may_share_machine = self._config.node is not None
            ports = self._given.ports
            spec = RailSpec(name, ports, devices.get(name), bool(devices), may_share_machine)
            self.transport.add_rail(name, functools.partial(UcxRailDriver, spec, self._contexts))
        driver = self.rails[name]
        return RailEndpoint(name, rail.address, driver.transport, driver.address, driver.listeners)

    def _find_verbs_devices(self, rails: Sequence[protocol.RailInfo]) -> dict[str, str]:
        found = {
            rail.name: device
            for rail in rails
            if self._config.rdma and (device := verbs.verbs_device(rail.name))
        }
        if not found:
            return {}
        if folder := verbs.rdma_ucx(self._config.ucx):
            library.prefer(folder)
        lack = "no UCX 1.21 or later with RDMA modules"
        if self._config.ucx and not folder:
            raise ConfigError(f"ucx = {self._config.ucx!r}: there is {lack} under it")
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
        """Only the first rank of a node warns, as all of them would say the same."""
        if self._job.node_of.index(self._job.node_of[self._rank]) == self._rank:
            logging.getLogger("bpcm").warning("%s %s", self._job.describe(self._rank), text)


def _listed(info: EndpointInfo) -> str:
    return ", ".join(f"{r.name} {r.address} by {r.transport}" for r in info.rails) or "it has none"
