"""Puts a rank's parts together, and takes them apart again."""

import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

from bpcm.addresses import local_address_towards
from bpcm.config import Config
from bpcm.control.channel import Channel, this_machine
from bpcm.control.protocol import EndpointInfo, ErrorReport, pack, unpack
from bpcm.control.rendezvous import Rendezvous
from bpcm.daemon import protocol
from bpcm.daemon.client import DaemonClient
from bpcm.engine.layout import Role
from bpcm.engine.work import Work
from bpcm.errors import BpcmError, ConfigError, NetworkError, StartupError, name_ranks
from bpcm.job.exiting import close_at_exit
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


class Job:
    def __init__(self, rendezvous: Rendezvous, config: Config, settings: dict[str, str]) -> None:
        """`settings` are those that all ranks must share."""
        self.rank, self.config = rendezvous.rank, config
        self.network: Network | None = None
        self.daemon = DaemonClient(config)
        #: Why it can no longer be used.
        self.ended: str | None = None
        self._is_running, self._stopping = True, threading.RLock()
        self.groups: WeakSet[Group] = WeakSet()
        #: Of the communicators that can be made again, and must then go on where they were.
        self.tuners: dict[int, Tuner] = {}
        self._connecting, self._first_to_close = threading.Lock(), threading.Lock()
        with ExitStack() as parts:
            self.health = health = Health(self.rank, config.spin)
            self.runner, self.ordering = health.runner, health.ordering
            parts.callback(self.runner.close)
            self._channel = health.channel = Channel(health.crashed)
            parts.callback(self._leave)
            self.info = health.info = self._channel.meet(rendezvous, config, settings, health)
            self.layout = Layout(tuple(self.info.node_of))
            try:
                self._open_lanes(parts)
            except (TransportError, ConfigError, OSError) as error:
                kind = ConfigError if isinstance(error, ConfigError) else StartupError
                problem = kind(f"{self.info.describe(self.rank)} cannot start: {error}")
                health.report(ErrorReport.of(problem))
                raise problem from error
            self._parts = parts.pop_all()
        self._cancel_exit_hook = close_at_exit(self)

    def _open_lanes(self, parts: ExitStack) -> None:
        job, local_ranks = self.info, self.layout.nodes[self.layout.node_of[self.rank]]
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
        info = self.network.info if self.network else EndpointInfo(this_machine(), [])
        ready = self._channel.run(self._channel.member.join(info, pack(given.tuned)))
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
        self._channel.run(watch.start(self._add_lanes))
        parts.callback(lambda: self._channel.run(watch.stop()))

    def connect(self, ranks: Iterable[int]) -> None:
        """Make sure that there is a lane to each."""
        new = {rank for rank in ranks if rank not in self.runner.peers}
        if new:
            self.require_running()
        if self.rank in new:
            self._add_loopback()
        if new := new - {self.rank}:
            self._add_lanes(self._channel.run(self._channel.member.look_up(new)))

    def _add_lanes(self, endpoints: dict[int, EndpointInfo]) -> None:
        """The control thread calls this too, so the lock is never held while waiting for that."""
        assert self.network
        try:
            with self._connecting:
                for rank in endpoints.keys() - self.runner.peers.keys():
                    lane = self.network.make_lane(rank, endpoints[rank])
                    self.runner.add_peer(lane)
                    self.network.striping.start(lane)
        except NetworkError as error:
            self.health.report(ErrorReport.of(error))
            raise
        self.runner.wake()

    def _add_loopback(self) -> None:
        with self._connecting:
            if self.rank not in self.runner.peers:
                self.runner.add_peer(self.shm.make_loopback())
                self.shm.start_loopback()
                if not self.shm.lanes:
                    self.runner.add_transport(self.shm.state)

    def require_open(self) -> None:
        if self.ended:
            raise BpcmError(self.ended)

    def require_running(self) -> None:
        """While it closes, it still runs the later steps of what has been started."""
        if not self._is_running:
            self.require_open()

    def close(self, finish_work: bool = True) -> None:
        """Raises the failure of an asynchronous operation, if the program has not been given it."""
        if self.ended or not self._first_to_close.acquire(blocking=False):
            with self._stopping:
                if self._is_running and not finish_work:  # another thread is finishing the work
                    self.health.interrupted()
            return
        self._cancel_exit_hook()
        unraised = None
        with self._parts:
            try:
                if finish_work:
                    self._join_errands()
                self._end("the communicator is closed")
                self.health.leaving = True
                if finish_work:
                    self._finish_work()
                    if self.ordering.has_failed and not self.health.was_raised:
                        unraised = self.health.error(True)
            finally:
                self._end("the communicator is closed")
                with self._stopping:
                    self._is_running = False
                if self.health.is_busy() if finish_work else self.health.pending():
                    self.health.interrupted()
                closed = ErrorReport.of(BpcmError("the communicator is closed"))
                self.health.failure = self.health.failure or closed
        if unraised:
            raise unraised

    def disown(self) -> None:
        """In a forked child."""
        parent = os.getppid()
        self._end(f"this communicator belongs to process {parent}; a forked child cannot use it")
        self._is_running, self._stopping = False, threading.RLock()
        self.runner.disowned = str(self.ended)
        self._channel.disown()

    def _join_errands(self) -> None:
        while running := [errand for errand in self.health.errands if errand.is_alive()]:
            running[0].join()

    def _finish_receive(self, work: Work) -> None:
        """Unless no rank is left that could send to it."""
        while not work.done():
            if running := work.blocker():
                if self.health.messages.has_given_up(running):
                    return
                running.wait_a_while()

    def _finish_work(self) -> None:
        """See what was started through, even if its handle was dropped."""
        for work, access in self.ordering.pending.copy().items():
            if access.label is Role.RECEIVE:
                self._finish_receive(work)
            else:
                work.settle()
            self.ordering.has_failed |= work.error is not None
        self._join_errands()
        started = time.monotonic()
        while self.network and not self.health.failure:
            waited, peers = time.monotonic() - started, self.network.striping.undelivered()
            if peers and waited > 0.05:
                peers = self._channel.run(self._channel.member.still_here(peers))
            if waited > HANG_UP_SECONDS and self._channel.member.is_alone:
                peers = [peer for peer in peers if not self.network.striping.has_hung_up(peer)]
            if not peers and (self.network.striping.is_settled() or waited > LINGER_SECONDS):
                return
            if peers and waited > self.config.timeout:
                raise NetworkError(
                    f"{name_ranks(peers, self.info.describe)} did not take the last data of "
                    f"rank {self.rank} within {self.config.timeout:g} s"
                )
            time.sleep(min(0.001 + waited / 4, 0.2))

    def _leave(self) -> None:
        self._channel.close(self.health.goodbye())

    def _end(self, reason: str) -> None:
        self.ended = reason
        self.tuners.clear()
        for group in list(self.groups):
            group.repeats.clear()  # so that every call comes by `require_open`
