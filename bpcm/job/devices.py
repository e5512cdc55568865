"""A rank's GPU, and the best way from it to each peer.

A way is used only after it has given a known answer. Each pair of ranks tries its way on threads
of their own, so no order of first operations can make them wait for each other in a circle.
"""

import functools
import logging
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from bpcm.cuda import driver
from bpcm.cuda.gpu import MIB, SLAB_BYTES, Event, Gpu
from bpcm.engine.layout import Way
from bpcm.errors import ArgumentError, BpcmError
from bpcm.job.trials import Trial, check_staging
from bpcm_transport.lane import TransportError

if TYPE_CHECKING:
    from bpcm.job.job import Job

WAY_NAMES = {Way.STAGED: "pinned host staging", Way.DIRECT: "GPUDirect", Way.IPC: "CUDA IPC"}
#: For each rail. Once it is full, payloads land in host memory.
LANDING_BYTES = 8 * MIB


class GpuPath(NamedTuple):
    way: Way
    #: Why a better way is not used.
    reason: str = ""


class Devices:
    def __init__(self, job: "Job") -> None:
        self._job = job
        self._gpu: Gpu | None = None
        self.paths: dict[int, GpuPath] = {}
        self._trials: dict[int, threading.Thread] = {}
        self._rails_prepared = False
        self._lock = threading.RLock()

    def gpu(self, ordinal: int) -> Gpu:
        with self._lock:
            if not self._gpu:
                self._gpu = self._open(ordinal)
        if self._gpu.ordinal != ordinal:
            raise ArgumentError(
                f"this array is on GPU {ordinal}, but rank {self._job.rank} has been using GPU "
                f"{self._gpu.ordinal}; a rank has one GPU"
            )
        return self._gpu

    def event(self, stream: int) -> Event:
        assert self._gpu
        return Event(self._gpu, stream)

    def ways(self, peers: Collection[int], wait: bool) -> dict[int, Way]:
        """Those that are known."""
        with self._lock:
            for peer in (peer for peer in peers if peer != self._job.rank):
                if peer not in self._trials and (way := self._candidate(peer)):
                    trial = functools.partial(self._try, peer, way)
                    self._trials[peer] = self._job.health.spawn("trial", trial)
                    self._job.health.errands.append(self._trials[peer])
                elif peer not in self._trials:
                    self.paths[peer] = GpuPath(Way.STAGED, "its rails do not all use RDMA")
        for peer in peers if wait else ():
            if peer in self._trials:
                self._trials[peer].join()
        return {peer: self.paths[peer].way for peer in peers if peer in self.paths}

    def _open(self, ordinal: int) -> Gpu:
        gpu = Gpu(driver.load(), ordinal)
        self._job.resources.callback(gpu.close)
        check_staging(gpu)
        self._job.health.describe_device_error = lambda: gpu.driver.describe(gpu.state.error)
        self._job.runner.state.device = gpu.state
        self._job.runner.add_transport(gpu.state)
        return gpu

    def _candidate(self, peer: int) -> Way | None:
        """Both ranks come to the same."""
        if peer in self._job.shm.lanes:
            return Way.IPC
        assert self._job.network
        striping = self._job.network.striping
        rails = [striping.rails[route.rail] for route in striping.routes[peer] if not route.standby]
        return Way.DIRECT if all(rail.transport == "rdma" for rail in rails) else None

    def _try(self, peer: int, way: Way) -> None:
        assert self._gpu
        with suppress(BpcmError):  # the job has failed, and the next operation says why
            reason = Trial(self, self._job, self._gpu, peer, way).run()
            self.paths[peer] = (
                GpuPath(Way.STAGED, f"{WAY_NAMES[way]} is set aside: {reason}")
                if reason
                else GpuPath(way)
            )
            for group in list(self._job.groups):
                if group.size == 2 and peer in group.ranks:
                    group.forget_calls()
            if reason and "in the configuration" not in reason and self._job.rank < peer:
                ranks = self._job.rank, peer, self.paths[peer].reason
                logging.getLogger("bpcm").warning("between rank %d and rank %d, %s", *ranks)

    def prepare_rails(self) -> None:
        assert self._gpu
        assert self._job.network
        gpu, rails = self._gpu, dict(self._job.network.striping.rails)
        with self._lock, gpu.current():
            for name, rail in rails.items() if not self._rails_prepared else ():
                if rail.transport == "rdma":
                    if not rail.reaches_devices:
                        raise TransportError(f"UCX cannot reach GPU memory on {name}")
                    landing = gpu.allocate(LANDING_BYTES)
                    rail.register(gpu.state.slab.start, SLAB_BYTES)
                    rail.register(landing, LANDING_BYTES)
                    rail.land_on_device(landing, LANDING_BYTES)
            self._rails_prepared = True
