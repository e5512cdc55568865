"""What a rank holds on its GPU: a stream, events, two slabs and kernels."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from bpcm.cuda import commands, kernels
from bpcm.cuda.commands import LANDING_BYTES, Command, CudaDevice
from bpcm.cuda.driver import Driver, IpcHandle
from bpcm.engine.layout import COMMANDS_IN_FLIGHT, SLAB_PAGE
from bpcm.errors import DeviceError
from bpcm_transport.native.jit import callback
from bpcm_transport.native.structs import Array

MIB = 1024 * 1024
SLAB_BYTES = 128 * MIB
PINNED_BYTES = 64 * MIB
# From cuda.h.
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING, _IPC_LAZY_PEER_ACCESS = 1, 2, 1
_HOST_PORTABLE_AND_MAPPED = 3
_CAPABILITY = 75, 76
_HIGHEST_PRIORITY = -100  # the driver clamps it


class Event:
    """Marks all that has been queued on a stream so far."""

    def __init__(self, gpu: "Gpu", stream: int) -> None:
        self._spares = gpu.spare_events
        with gpu.current():
            try:
                self.handle = self._spares.pop()
            except IndexError:
                self.handle = gpu.new_event()
            gpu.driver.call("cuEventRecord", self.handle, stream)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._spares.append(self.handle)


class Gpu:
    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        self.spare_events: list[int] = []
        #: The function that this source defines.
        self.kernel = functools.cache(self._load_kernel)
        self._device = device = driver.get("cuDeviceGet", ordinal)
        # The primary context is torch's and CuPy's too; one of our own would cost a gigabyte.
        self._context = driver.get("cuDevicePrimaryCtxRetain", device)
        self._release = functools.partial(driver.call, "cuDevicePrimaryCtxRelease_v2", device)
        self._owned = ExitStack()
        try:
            with self.current():
                self._build()
        except BaseException:
            self.close()
            raise

    def _build(self) -> None:
        stream = self._own(
            "cuStreamCreateWithPriority",
            "cuStreamDestroy_v2",
            _STREAM_NON_BLOCKING,
            _HIGHEST_PRIORITY,
        )
        pinned = self._own(
            "cuMemHostAlloc",
            "cuMemFreeHost",
            PINNED_BYTES + LANDING_BYTES,
            _HOST_PORTABLE_AND_MAPPED,
        )
        functions = (
            commands.command,
            commands.poll,
            commands.arm,
            commands.abort,
            commands.enter,
            commands.has_passed,
        )
        self.state = state = CudaDevice.new(
            descriptor=-1,
            context=self._context,
            stream=stream,
            commands=Array.new(Command, COMMANDS_IN_FLIGHT),
            landing=pinned + PINNED_BYTES,
            **{function.__name__: callback(function) for function in functions},
            **{
                name: self.driver.address(name)
                for name in CudaDevice.FIELDS
                if name.startswith("cu")
            },
        )
        for index in range(COMMANDS_IN_FLIGHT):
            state.commands[index].event = self.new_event()
        self._ledgers = [
            Array.new(int, nbytes // SLAB_PAGE) for nbytes in (SLAB_BYTES, PINNED_BYTES)
        ]
        state.slab.start, state.slab.pages = self.allocate(SLAB_BYTES), SLAB_BYTES // SLAB_PAGE
        state.pinned.start, state.pinned.pages = pinned, PINNED_BYTES // SLAB_PAGE
        state.slab.lent, state.pinned.lent = self._ledgers

    @contextmanager
    def current(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.driver.get("cuCtxPopCurrent_v2")

    def new_event(self) -> int:
        return self._own("cuEventCreate", "cuEventDestroy_v2", _EVENT_DISABLE_TIMING)

    def allocate(self, nbytes: int) -> int:
        """It is freed with the rest."""
        with self.current():
            return self._own("cuMemAlloc_v2", "cuMemFree_v2", nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """It has run when this returns."""
        with self.current():
            self.driver.call("cuMemcpyAsync", to, source, nbytes, self.state.stream)
        self.wait_for(self.state.stream)

    def wait_for(self, stream: int) -> None:
        with self.current():
            self.driver.call("cuStreamSynchronize", stream)

    def share_slab(self) -> bytes:
        handle = np.zeros(ctypes.sizeof(IpcHandle), np.uint8)
        with self.current():
            self.driver.call("cuIpcGetMemHandle", handle.ctypes.data, self.state.slab.start)
        return handle.tobytes()

    def map_slab(self, handle: bytes) -> int:
        by_value = IpcHandle.from_buffer_copy(handle)
        with self.current():
            return self._own(
                "cuIpcOpenMemHandle_v2", "cuIpcCloseMemHandle", by_value, _IPC_LAZY_PEER_ACCESS
            )

    def close(self) -> None:
        with suppress(DeviceError), self.current():  # after a fault, every call fails
            self._owned.close()
        with suppress(DeviceError):
            self._release()

    def _load_kernel(self, source: str) -> int:
        major, minor = (
            self.driver.get("cuDeviceGetAttribute", a, self._device) for a in _CAPABILITY
        )
        code = np.frombuffer(kernels.build(source, 10 * major + minor), np.uint8)
        name = ctypes.create_string_buffer(b"reduce")
        with self.current():
            module = self._own("cuModuleLoadData", "cuModuleUnload", code.ctypes.data)
            return self.driver.get("cuModuleGetFunction", module, ctypes.addressof(name))

    def _own(self, create: str, destroy: str, *arguments: object) -> int:
        made = self.driver.get(create, *arguments)
        self._owned.callback(self.driver.call, destroy, made)
        return made
