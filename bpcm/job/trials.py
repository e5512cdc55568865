"""Has a way for GPU data work out a known sum, before any of the program's goes that way."""

import ctypes
import time
from typing import TYPE_CHECKING

import numpy as np

from bpcm.cuda import kernels
from bpcm.cuda.gpu import Event, Gpu
from bpcm.engine.layout import Way
from bpcm.engine.streams import Retention
from bpcm.errors import DeviceError
from bpcm.job.group import Group
from bpcm.job.ids import stream_id
from bpcm.job.scope import Scope
from bpcm_transport.lane import TransportError

if TYPE_CHECKING:
    from bpcm.job.devices import Devices
    from bpcm.job.job import Job

_PATTERN = np.arange(1, 4097, dtype=np.float32)
_HANDLE_BYTES, _REASON_BYTES = 64, 448


class Trial:
    """Both ranks take the same steps, and after each learn whether either has had a problem."""

    def __init__(self, devices: "Devices", job: "Job", gpu: Gpu, peer: int, way: Way) -> None:
        self._devices, self._job, self._gpu = devices, job, gpu
        self._peer, self._way = peer, way
        ranks = sorted((job.rank, peer))
        self._pair = Group(job, devices, ranks)
        self._stream = job.runner.streams.open(stream_id("trial", ranks), 4, Retention.RECENT)
        job.health.scopes[self._stream] = Scope(ranks, ", to try a way between their GPUs")
        self._their_handle = b""

    def run(self) -> str:
        for step in (self._offer, self._accept, self._add):
            try:
                handle, problem = step(), ""
            except (DeviceError, TransportError) as error:
                handle, problem = b"", f"rank {self._job.rank}: {error}"
            if problem := self._compare_notes(handle or b"", problem):
                return problem
        return ""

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
        self._job.runner.run(self._stream, call, self._sample, self._sample, event.handle, event, 0)
        gpu.copy(values.ctypes.data, self._sample, values.nbytes)
        if not np.array_equal(values, 4 * _PATTERN):
            raise DeviceError("a known sum came out wrong")

    def _compare_notes(self, handle: bytes, problem: str) -> str:
        reason = problem.encode()[:_REASON_BYTES].ljust(_REASON_BYTES)
        note = handle.ljust(_HANDLE_BYTES, b"\0") + reason
        ours, both = np.frombuffer(note, np.uint8), np.empty((2, len(note)), np.uint8)
        call = self._pair.prepare("allgather", len(note), "uint8", "sum", 0, None)
        self._job.runner.run(
            self._stream, call, ours.ctypes.data, both.ctypes.data, 0, (ours, both), 0
        )
        self._their_handle = both[1 - self._pair.rank, :_HANDLE_BYTES].tobytes()
        problems = [row[_HANDLE_BYTES:].tobytes().decode(errors="replace").strip() for row in both]
        return problems[0] or problems[1]


def check_staging(gpu: Gpu) -> None:
    """Staging is the last resort and needs no peer, so it is checked here, before the engine has
    the device: a payload from host memory is added on the GPU and copied to pinned memory."""
    state, nbytes = gpu.state, _PATTERN.nbytes
    command = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 10)(state.command)
    poll = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(state.poll)
    kernel = gpu.kernel(kernels.source("float32", "sum"))
    slab = state.slab.start
    pinned = state.pinned.start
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
