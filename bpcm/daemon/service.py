"""What the daemon does with each request. Where no daemon runs, a rank does it itself."""

from typing import NamedTuple

import psutil

from bpcm.config import Config
from bpcm.daemon import protocol, rails
from bpcm.daemon.routes import pair_rails
from bpcm.daemon.steering import steer
from bpcm.errors import ConfigError


class Caller(NamedTuple):
    uid: int
    pid: int


class NodeService:
    def __init__(self, config: Config) -> None:
        self._config = config
        #: By owner too, so that nobody can touch another user's job.
        self._jobs: dict[tuple[int, str], protocol.JobInfo] = {}
        self._health: dict[str, protocol.RailHealth] = {}

    def handle(self, request: protocol.Request, caller: Caller) -> protocol.Reply:
        self._forget_ended()
        try:
            match request:
                case protocol.Register():
                    return self._register(request, caller)
                case protocol.Deregister(job, rank):
                    if info := self._jobs.get((caller.uid, job)):
                        info.pids.pop(rank, None)
                    return protocol.Done()
                case protocol.ReportRails(health):
                    self._note_health(health)
                    return protocol.Done()
                case protocol.FindRoutes(first, second, same_machine):
                    return protocol.Routes(pair_rails(first, second, same_machine))
                case protocol.GetJobs():
                    return protocol.Jobs(list(self._jobs.values()))
        except (ConfigError, ValueError) as error:
            return protocol.Refused(str(error))

    def _register(self, request: protocol.Register, caller: Caller) -> protocol.Registered:
        reply = self._rails_for(request)
        new = protocol.JobInfo(request.job, request.name, request.size, {})
        self._jobs.setdefault((caller.uid, request.job), new).pids[request.rank] = caller.pid
        return reply

    def _rails_for(self, request: protocol.Register) -> protocol.Registered:
        ports = self._config.ports
        if request.control_address is None:
            return protocol.Registered([], ports)
        names = self._config.rails if request.rails is None else request.rails
        found = rails.named_rails(names) if names else rails.spare_rails(request.control_address)
        if names and not found:
            raise ConfigError(f"none of the rails {', '.join(names)} is up with an address")
        down = sorted(set(names or ()) - {rail.name for rail in found})
        found, notes = steer(found, ports)
        notes += [f"does not use {name}, which is down or has no address" for name in down]
        if found:
            known = {r.name: self._health[r.name] for r in found if r.name in self._health}
            return protocol.Registered(found, ports, notes, health=known)
        if not self._config.management_fallback:
            raise ConfigError("there is no spare interface, and management_fallback is off")
        return protocol.Registered(
            rails.management_rail(request.control_address), ports, notes, True
        )

    def _note_health(self, health: dict[str, protocol.RailHealth]) -> None:
        # A rail loses its routes when it is set down.
        steer(
            rails.named_rails([name for name in health if not health[name].up]), self._config.ports
        )
        rails.require_interfaces(list(health))  # which also bounds the table
        for name, new in health.items():
            old = self._health.get(name, new)
            rate = new.bytes_per_second or old.bytes_per_second
            self._health[name] = protocol.RailHealth(new.up, rate)

    def _forget_ended(self) -> None:
        running = set(psutil.pids())
        for key, info in list(self._jobs.items()):
            info.pids = {rank: pid for rank, pid in info.pids.items() if pid in running}
            if not info.pids:
                del self._jobs[key]
