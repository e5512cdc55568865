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
from bpcm.daemon.selection import select_rails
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
        reply = select_rails(self.config, request)
        if not reply.on_management:
            used = {*(rail.name for rail in reply.rails), *reply.link_rails}
            reply.health = {name: self._health[name] for name in used & self._health.keys()}
        reply.topology = _digest_of_rails(reply)
        if self._keeps_history and request.rank == 0:
            reply.tuned = self._history.read(uid, reply.topology)
        return reply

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


def _digest_of_rails(given: protocol.Registered) -> str:
    """The tuning history is stored under it, so it must stay the same from release to release."""
    infos = [*given.rails, *(protocol.RailInfo(name, "") for name in given.link_rails)]
    links = psutil.net_if_stats() if infos else {}
    shape = [(rail, links[rail.name].mtu, links[rail.name].speed) for rail in infos]
    return hashlib.sha256(msgspec.json.encode(shape)).hexdigest()[:16]
