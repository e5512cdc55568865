"""A rank's GPU, and the best way from it to each peer.

A way is used only after it has given a known answer. Each pair of ranks tries its way on threads
of their own, so no order of first operations can make them wait for each other in a circle.
"""

import ctypes
import logging
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bpcm.cuda import driver, kernels
from bpcm.cuda.gpu import MIB, SLAB_BYTES, Event, Gpu
from bpcm.engine.layout import Way
from bpcm.errors import ArgumentError, BpcmError, DeviceError
from bpcm.job.group import Group, stream_id
from bpcm.job.health import Scope
from bpcm_transport.lane import TransportError

if TYPE_CHECKING:
    from bpcm.job.job import Job

WAY_NAMES = {Way.STAGED: "pinned host staging", Way.DIRECT: "GPUDirect", Way.IPC: "CUDA IPC"}
#: For each rail. Once it is full, payloads land in host memory.
LANDING_BYTES = 8 * MIB
_PATTERN = np.arange(1, 4097, dtype=np.float32)
_HANDLE_BYTES, _REASON_BYTES = 64, 448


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
            for peer in peers:
                if peer not in self._trials and (way := self._candidate(peer)):
                    trial = threading.Thread(
                        None, self._try, "bpcm-trial", (peer, way), daemon=True
                    )
                    self._trials[peer] = trial
                    self._job.errands.append(trial)
                    trial.start()
                elif peer not in self._trials:
                    self.paths[peer] = GpuPath(Way.STAGED, "its rails do not all use RDMA")
        for peer in peers if wait else ():
            if peer in self._trials:
                self._trials[peer].join()
        return {peer: self.paths[peer].way for peer in peers if peer in self.paths}

    def _open(self, ordinal: int) -> Gpu:
        gpu = Gpu(driver.load(), ordinal)
        self._job.resources.callback(gpu.close)
        _check_staging(gpu)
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
        with suppress(BpcmError):  # the job has failed, and the next operation says why
            reason = _Trial(self, self._job, peer, way).run()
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


class _Trial:
    """Both ranks take the same steps, and after each learn whether either has had a problem."""

    def __init__(self, devices: Devices, job: "Job", peer: int, way: Way) -> None:
        assert devices._gpu
        self._devices, self._job, self._gpu, self._peer, self._way = (
            devices,
            job,
            devices._gpu,
            peer,
            way,
        )
        ranks = sorted((job.rank, peer))
        self._pair = Group(job, devices, ranks)
        self._stream = job.runner.stream(stream_id("trial", ranks), history=4)
        job.health.scopes[self._stream] = Scope(ranks, ", to try a way between their GPUs")
        self._their_handle = b""

    def run(self) -> str:
        try:
            for step in (self._offer, self._accept, self._add):
                try:
                    handle, problem = step(), ""
                except (DeviceError, TransportError) as error:
                    handle, problem = b"", f"rank {self._job.rank}: {error}"
                if problem := self._compare_notes(handle or b"", problem):
                    return problem
            return ""
        finally:
            self._job.runner.called[self._stream.id] = self._stream.submitted

    def _offer(self) -> bytes | None:
        setting = "cuda_ipc" if self._way == Way.IPC else "gpudirect"
        if not getattr(self._job.config, setting):
            raise DeviceError(f"{setting} is off in the configuration")
        self._sample = self._gpu.allocate(_PATTERN.nbytes)
        if self._way == Way.IPC:
            return self._gpu.share_slab()
        self._devices.prepare_rails()
        return None

    def _accept(self) -> None:
        if self._way == Way.IPC:
            self._job.runner.peers[self._peer].slab = self._gpu.map_slab(self._their_handle)
        values = _PATTERN * (1 + 2 * self._pair.rank)
        self._gpu.copy(self._sample, values.ctypes.data, values.nbytes)

    def _add(self) -> None:
        gpu, values = self._gpu, np.empty_like(_PATTERN)
        call = self._pair.prepare(
            "allreduce", values.nbytes, "float32", "sum", 0, gpu.ordinal, "none", way=self._way
        )
        event = Event(gpu, gpu.state.stream)
        self._job.runner.run(self._stream, call, self._sample, self._sample, event.handle, event)
        gpu.copy(values.ctypes.data, self._sample, values.nbytes)
        if not np.array_equal(values, 4 * _PATTERN):
            raise DeviceError("a known sum came out wrong")

    def _compare_notes(self, handle: bytes, problem: str) -> str:
        note = handle.ljust(_HANDLE_BYTES, b"\0") + problem.encode()[:_REASON_BYTES].ljust(
            _REASON_BYTES
        )
        ours, both = np.frombuffer(note, np.uint8), np.empty((2, len(note)), np.uint8)
        call = self._pair.prepare("allgather", len(note), "uint8", "sum", 0, None)
        self._job.runner.run(
            self._stream, call, ours.ctypes.data, both.ctypes.data, 0, (ours, both)
        )
        self._their_handle = both[1 - self._pair.rank, :_HANDLE_BYTES].tobytes()
        problems = [row[_HANDLE_BYTES:].tobytes().decode(errors="replace").strip() for row in both]
        return problems[0] or problems[1]


def _check_staging(gpu: Gpu) -> None:
    """Staging is the last resort and needs no peer, so it is checked here, before the engine has
    the device: a payload from host memory is added on the GPU and copied to pinned memory."""
    state, nbytes = gpu.state, _PATTERN.nbytes
    command = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 10)(state.command)
    poll = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(state.poll)
    kernel, slab, pinned = (
        gpu.kernel(kernels.source("float32", "sum")),
        state.slab.start,
        state.pinned.start,
    )
    with gpu.current():
        state.from_host = nbytes
        command(state.address, 0, slab, 0, _PATTERN.ctypes.data, nbytes, 0, 0, 0)
        command(state.address, kernel, slab, slab, _PATTERN.ctypes.data, nbytes, 1, 1, 2)
        state.from_host = 0
        last = command(state.address, 0, pinned, 0, slab, nbytes, 0, 0, 0)
        while state.released < last and not state.error:
            poll(state.address, False)
            time.sleep(0.0001)
    if state.error:
        raise DeviceError(f"GPU {gpu.ordinal} cannot be used: {gpu.driver.describe(state.error)}")
    if ctypes.string_at(pinned, nbytes) != (2 * _PATTERN).tobytes():
        raise DeviceError(f"GPU {gpu.ordinal} got a known sum wrong, through pinned host memory")
