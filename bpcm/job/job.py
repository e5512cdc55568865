"""Puts a rank's parts together, and takes them apart again."""

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

from bpcm.addresses import local_address_towards
from bpcm.config import Config
from bpcm.control.channel import Channel, this_machine
from bpcm.control.protocol import Card, Verdict, pack, unpack
from bpcm.control.rendezvous import Rendezvous
from bpcm.daemon import protocol
from bpcm.daemon.client import DaemonClient
from bpcm.engine.runner import Runner
from bpcm.errors import BpcmError, ConfigError, NetworkError, StartupError, name_ranks
from bpcm.job.health import Health
from bpcm.job.network import Network
from bpcm.job.watch import Watch
from bpcm.plan.program import Layout
from bpcm_transport.lane import Transport, TransportError
from bpcm_transport.shm.transport import SharedMemory

if TYPE_CHECKING:
    from bpcm.job.group import Group
    from bpcm.job.tuner import Tuner

#: Once rank 0 has left, a peer whose every connection has been broken this long has left too.
HANG_UP_SECONDS = 2.0
#: How long the last acknowledgements are sent again, if they are not confirmed.
LINGER_SECONDS = 0.5

_open_jobs: list["Job"] = []


class Job:
    def __init__(self, rendezvous: Rendezvous, config: Config, settings: dict[str, str]) -> None:
        """`settings` are those that all ranks must share."""
        self.rank, self.config = rendezvous.rank, config
        self.network: Network | None = None
        self.daemon = DaemonClient(config)
        #: Why it can no longer be used.
        self.ended: str | None = None
        self.groups: WeakSet[Group] = WeakSet()
        #: By communicator. One that is made again must go on where it was.
        self.tuners: dict[int, Tuner] = {}
        #: Threads that run operations of their own, which closing must wait for.
        self.errands: list[threading.Thread] = []
        self._connecting, self._first_to_close = threading.Lock(), threading.Lock()
        with ExitStack() as parts:
            self.health = health = Health(self.rank)
            self.runner = health.runner = Runner(config.spin, health.error, health.interrupted)
            parts.callback(self.runner.close)
            self._channel = health.channel = Channel()
            parts.callback(self._leave)
            self.invitation = health.invitation = self._channel.meet(
                rendezvous, config, settings, health
            )
            self.layout = Layout(tuple(self.invitation.node_of))
            try:
                self._open_lanes(parts)
            except (TransportError, ConfigError, OSError) as error:
                kind = ConfigError if isinstance(error, ConfigError) else StartupError
                problem = kind(f"{self.invitation.describe(self.rank)} cannot start: {error}")
                health.report(Verdict.of(problem))
                raise problem from error
            self._parts = parts.pop_all()
        _open_jobs.append(self)
        # Processes forked by `multiprocessing` skip atexit.
        self._exit_hook = multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    def _open_lanes(self, parts: ExitStack) -> None:
        job, local_ranks = self.invitation, self.layout.nodes[self.layout.node_of[self.rank]]
        spans_nodes = len(self.layout.nodes) > 1
        name = self.config.job_name or os.environ.get("SLURM_JOB_NAME") or Path(sys.argv[0]).name
        request = protocol.Register(
            job.job,
            name.encode(errors="replace").decode()[:256],
            self.rank,
            self.layout.size,
            self.config.rails,
            local_address_towards(job.coordinator_host) if spans_nodes else None,
            self.config.link_rails,
        )
        given = self.daemon.ask(request, protocol.Registered)
        #: Closed after the engine has stopped and the rails have let go of their memory.
        self.resources = parts.enter_context(ExitStack())
        transports: list[Transport] = []
        if spans_nodes:
            if given.on_management and not self.config.management_fallback:
                raise ConfigError("there is no spare interface, and management_fallback is off")
            self.network = Network(
                self.rank, job, self.config, given, self.daemon, self.runner.wake
            )
            parts.callback(self.network.close)
            transports.append(self.network.striping.state)
        card = self.network.card if self.network else Card(this_machine(), [])
        ready = self._channel.run(self._channel.member.join(card, pack(given.tuned)))
        self.topology, self.has_near_rails = given.topology, ready.has_near_rails
        self.has_one_rail = ready.most_rails == 1
        self.tuned: dict[str, protocol.Tuning] = (
            unpack(ready.tuned, dict[str, protocol.Tuning]) or {}
        )

        doorbell, timeout = self.runner.state.doorbell, self.config.startup_timeout
        self.shm = SharedMemory(job.job, job.secret, self.rank, local_ranks, doorbell, timeout)
        parts.callback(self.shm.close)
        self.health.on_halted = self.shm.withdraw
        for lane in self.shm.lanes.values():
            self.runner.add_peer(lane)
        transports += [self.shm.state] if self.shm.lanes else []
        self.runner.begin(transports, len(local_ranks))
        parts.callback(self.runner.end)
        watch = Watch(self.health, self.network, self.daemon, self.config, request)
        self._channel.run(watch.start())
        parts.callback(lambda: self._channel.run(watch.stop()))

    def connect(self, ranks: Iterable[int]) -> None:
        """Make sure that there is a lane to each."""
        with self._connecting:
            new = [rank for rank in ranks if rank not in self.runner.peers]
            if not new:
                return
            assert self.network
            for rank, card in self._channel.run(self._channel.member.look_up(new)).items():
                try:
                    lane = self.network.make_lane(rank, card)
                except NetworkError as error:
                    self.health.report(Verdict.of(error))
                    raise
                self.runner.add_peer(lane)
                self.network.striping.start(lane)

    def require_open(self) -> None:
        if self.ended:
            raise BpcmError(self.ended)

    def close(self, finish_work: bool = True) -> None:
        if self.ended or not self._first_to_close.acquire(blocking=False):
            return
        while finish_work and self.errands:
            self.errands.pop().join()
        self._end("the communicator is closed")
        self.health.leaving = True
        _open_jobs.remove(self)
        self._exit_hook.cancel()
        with self._parts:
            try:
                if finish_work:
                    self._finish_work()
            finally:
                if self.health.pending():
                    self.health.interrupted()
                closed = Verdict.of(BpcmError("the communicator is closed"))
                self.health.verdict = self.health.verdict or closed

    def _finish_work(self) -> None:
        """See what was started through, even if its handle was dropped."""
        with suppress(BpcmError):  # each handle raises it for itself
            for work in self.runner.unfinished():
                work.wait()
        started = time.monotonic()
        while self.network and not self.health.verdict:
            waited, peers = time.monotonic() - started, self.network.striping.undelivered()
            if peers and waited > 0.05:
                peers = self._channel.run(self._channel.member.still_here(peers))
            if waited > HANG_UP_SECONDS and self._channel.member.is_alone:
                peers = [peer for peer in peers if not self.network.striping.has_hung_up(peer)]
            if not peers and (self.network.striping.is_settled() or waited > LINGER_SECONDS):
                return
            if peers and waited > self.config.timeout:
                raise NetworkError(
                    f"{name_ranks(peers, self.invitation.describe)} did not take the last data of "
                    f"rank {self.rank} within {self.config.timeout:g} s"
                )
            time.sleep(min(0.001 + waited / 4, 0.2))

    def _leave(self) -> None:
        self._channel.close(self.health.called())

    def _end(self, reason: str) -> None:
        self.ended = reason
        self.tuners.clear()
        for group in list(self.groups):
            group.forget_calls()  # so that every call comes by `require_open`


def _close_all() -> None:
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for job in _open_jobs[::-1]:
        job.close(finish_work=not crashed)


def _disown_all() -> None:
    for job in _open_jobs:
        job._end(
            f"this communicator belongs to process {os.getppid()}; a forked child cannot use it"
        )
        job._channel.disown()
        # Never free it, not even at exit: UCX would shut down what the parent is using.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(job))
    _open_jobs.clear()


os.register_at_fork(after_in_child=_disown_all)
