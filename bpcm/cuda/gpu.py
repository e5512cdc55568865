"""What a world holds on its GPU: a stream, events and two slabs."""

import ctypes
import time
from contextlib import ExitStack, suppress

import numpy as np

from bpcm.cuda import commands, kernels
from bpcm.cuda.commands import UPLOAD_BYTES, Command, CudaDevice
from bpcm.cuda.context import CudaContext
from bpcm.cuda.driver import IpcHandle
from bpcm.engine.device import COMMANDS_IN_FLIGHT, SLAB_PAGE, Slab
from bpcm.errors import DeviceError
from bpcm_transport.lane import ReceiveDescriptor
from bpcm_transport.native.jit import callback
from bpcm_transport.native.structs import Array

MIB = 1024 * 1024
SLAB_BYTES = 128 * MIB
PINNED_BYTES = 64 * MIB
TEST_PATTERN = np.arange(1, 4097, dtype=np.float32)
# From cuda.h.
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING, _IPC_LAZY_PEER_ACCESS = 1, 2, 1
_HOST_PORTABLE_AND_MAPPED = 3
_HIGHEST_PRIORITY = -100  # the driver clamps it


class Event:
    """Marks all that has been queued on a stream so far."""

    def __init__(self, gpu: "Gpu", stream: int) -> None:
        self._spares = gpu.spare_events
        with gpu.context.current():
            try:
                self.handle = self._spares.pop()
            except IndexError:
                self.handle = gpu.new_event()
            gpu.driver.call("cuEventRecord", self.handle, stream)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._spares.append(self.handle)


class Gpu:
    def __init__(self, context: CudaContext) -> None:
        self.context, self.driver, self._current = context, context.driver, context.current
        self.spare_events: list[int] = []
        self._owned = ExitStack()
        try:
            with self._current():
                self.state = self._allocate_device()
                self._test_staging()
        except BaseException:
            self.close()
            raise

    def new_event(self) -> int:
        return self._own("cuEventCreate", "cuEventDestroy_v2", _EVENT_DISABLE_TIMING)

    def allocate(self, nbytes: int) -> int:
        """The memory is freed by `close`."""
        with self._current():
            return self._own("cuMemAlloc_v2", "cuMemFree_v2", nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """The copy has run when this returns."""
        with self._current():
            self.driver.call("cuMemcpyAsync", to, source, nbytes, self.state.stream)
            self.driver.call("cuStreamSynchronize", self.state.stream)

    def share_slab(self) -> bytes:
        handle = np.zeros(ctypes.sizeof(IpcHandle), np.uint8)
        with self._current():
            self.driver.call("cuIpcGetMemHandle", handle.ctypes.data, self.state.slab.start)
        return handle.tobytes()

    def map_slab(self, handle: bytes) -> int:
        by_value = IpcHandle.from_buffer_copy(handle)
        with self._current():
            return self._own(
                "cuIpcOpenMemHandle_v2", "cuIpcCloseMemHandle", by_value, _IPC_LAZY_PEER_ACCESS
            )

    def close(self) -> None:
        with suppress(DeviceError), self._current():  # after a fault, every call fails
            self._owned.close()

    def _allocate_device(self) -> CudaDevice:
        how = _STREAM_NON_BLOCKING, _HIGHEST_PRIORITY
        stream = self._own("cuStreamCreateWithPriority", "cuStreamDestroy_v2", *how)
        how = PINNED_BYTES + UPLOAD_BYTES, _HOST_PORTABLE_AND_MAPPED
        pinned = self._own("cuMemHostAlloc", "cuMemFreeHost", *how)
        records = Command.table(COMMANDS_IN_FLIGHT)
        records["event"] = [self.new_event() for _ in records]
        callbacks = "command", "poll", "arm", "abort", "enter", "has_passed"
        driver_calls = (name for name in CudaDevice.FIELDS if name.startswith("cu"))
        return CudaDevice.new(
            descriptor=-1,
            context=self.context.handle,
            stream=stream,
            commands=Array.over(Command, records),
            slab=_slab(self.allocate(SLAB_BYTES), SLAB_BYTES),
            pinned=_slab(pinned, PINNED_BYTES),
            upload_ring=pinned + PINNED_BYTES,
            **{name: callback(getattr(commands, name)) for name in callbacks},
            **{name: self.driver.address(name) for name in driver_calls},
        )

    def _test_staging(self) -> None:
        """Self-test the last resort: add a host payload on the GPU, and copy it back."""
        state, nbytes, name = self.state, TEST_PATTERN.nbytes, f"GPU {self.context.ordinal}"
        command = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 11)(state.command)
        poll = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(state.poll)
        add = self.context.kernel(kernels.source("float32", "sum"))
        device, slab, pinned = state.address, state.slab.start, state.pinned.start
        message = ReceiveDescriptor.new(payload=TEST_PATTERN.ctypes.data, nbytes=nbytes)
        command(device, 0, slab, 0, message.payload, nbytes, 0, 0, 0, message.address)
        command(device, add, slab, slab, message.payload, nbytes, 1, 1, 2, message.address)
        last = command(device, 0, pinned, 0, slab, nbytes, 0, 0, 0, 0)
        while state.completed < last and not state.error:
            poll(device, False)
            time.sleep(0.0001)
        if state.error:
            raise DeviceError(f"{name} cannot be used: {self.driver.describe(state.error)}")
        if ctypes.string_at(pinned, nbytes) != (2 * TEST_PATTERN).tobytes():
            raise DeviceError(f"{name} got a known sum wrong, through pinned host memory")

    def _own(self, create: str, destroy: str, *arguments: object) -> int:
        made = self.driver.get(create, *arguments)
        self._owned.callback(self.driver.call, destroy, made)
        return made


def _slab(start: int, nbytes: int) -> Slab:
    pages = nbytes // SLAB_PAGE
    return Slab.new(start=start, pages=pages, allocated=Array.new(int, pages))
