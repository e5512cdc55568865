"""What a job needs to know of its node. Where no daemon runs, a rank finds it out itself."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
import psutil

from bpcm.config import Config
from bpcm.daemon import protocol, rails
from bpcm.daemon.history import History, default_path
from bpcm.daemon.reports import RailStatus
from bpcm.daemon.routes import pair_rails
from bpcm.daemon.steering import steer
from bpcm.errors import ConfigError


class NodeService:
    def __init__(self, config: Config, keeps_history: bool = False) -> None:
        self.config, self._keeps_history = config, keeps_history
        self._health: dict[str, protocol.RailHealth] = {}

    def handle(self, request: protocol.ForService, uid: int = 0) -> protocol.Reply:
        try:
            match request:
                case protocol.Register():
                    return self._register(request, uid)
                case protocol.KeepTuning(topology, operation, found):
                    if self._keeps_history:
                        self._history.keep(uid, topology, operation, found)
                    return protocol.Done()
                case protocol.ReportRails(health):
                    self._note_health(health)
                    return protocol.Done()
                case protocol.FindRoutes(first, second, same_machine):
                    return protocol.Routes(pair_rails(first, second, same_machine))
        except (ConfigError, ValueError) as error:
            return protocol.Refused(str(error))

    def rail_status(self, in_use: Iterable[str] = ()) -> list[RailStatus]:
        """Of the node's rails, and of any others that jobs have chosen."""
        ours = self.config.rails or [rail.name for rail in rails.spare_rails("")]
        usable, links = rails.usable_interfaces(), psutil.net_if_stats()
        names = sorted({*ours, *self.config.link_rails, *self._health, *in_use} & links.keys())
        usable |= {name: [""] for name in rails.link_rails(names, ())}
        return [
            RailStatus(
                name,
                usable.get(name, [None])[0],
                links[name].mtu,
                health.up if health else None,
                health.bytes_per_second if health else None,
            )
            for name in names
            for health in [self._health.get(name)]
        ]

    @property
    def _history(self) -> History:
        return History(Path(self.config.history or default_path()))

    def _register(self, request: protocol.Register, uid: int) -> protocol.Registered:
        reply, links = (
            self._rails_for(request),
            psutil.net_if_stats() if request.control_address else {},
        )
        shape = [(rail, links[rail.name].mtu, links[rail.name].speed) for rail in reply.rails]
        shape += [
            (protocol.RailInfo(n, ""), links[n].mtu, links[n].speed) for n in reply.link_rails
        ]
        reply.topology = hashlib.sha256(msgspec.json.encode(shape)).hexdigest()[:16]
        if self._keeps_history and request.rank == 0:
            reply.tuned = self._history.read(uid, reply.topology)
        return reply

    def _rails_for(self, request: protocol.Register) -> protocol.Registered:
        ports = self.config.ports
        if request.control_address is None:
            return protocol.Registered([], ports)
        names = self.config.rails if request.rails is None else request.rails
        found = rails.named_rails(names) if names else rails.spare_rails(request.control_address)
        # The daemon's choice of the link layer does not add to a job's own choice of rails.
        ours = [n for n in self.config.link_rails if request.rails is None or n in request.rails]
        raw = rails.link_rails(names or (), [*ours, *request.link_rails])
        if names and not (found or raw):
            raise ConfigError(f"none of the rails {', '.join(names)} is up with an address")
        down = sorted(
            {*(names or ()), *ours, *request.link_rails} - {*(r.name for r in found), *raw}
        )
        found, notes = steer([rail for rail in found if rail.name not in raw], ports)
        found += rails.named_rails(raw)
        notes += [f"does not use {name}, which is down or has no address" for name in down]
        if found or raw:
            used = {*(rail.name for rail in found), *raw}
            known = {name: self._health[name] for name in used & self._health.keys()}
            return protocol.Registered(found, ports, notes, health=known, link_rails=raw)
        if not self.config.management_fallback:
            raise ConfigError("there is no spare interface, and management_fallback is off")
        return protocol.Registered(
            rails.management_rail(request.control_address), ports, notes, True
        )

    def _note_health(self, health: dict[str, protocol.RailHealth]) -> None:
        # A rail loses its routes when it is set down.
        steer(
            rails.named_rails([name for name in health if not health[name].up]), self.config.ports
        )
        rails.require_interfaces(list(health))  # which also bounds the table
        for name, new in health.items():
            old = self._health.get(name, new)
            rate = new.bytes_per_second or old.bytes_per_second
            self._health[name] = protocol.RailHealth(new.up, rate)
