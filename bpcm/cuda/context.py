"""A GPU's primary context and the kernels loaded into it. These last as long as the process."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bpcm.cuda import driver, kernels

#: The device attributes of the compute capability's two digits, from cuda.h.
_CAPABILITY = 75, 76


class CudaContext:
    def __init__(self, ordinal: int) -> None:
        self.driver, self.ordinal = driver.load(), ordinal
        self._device = self.driver.get("cuDeviceGet", ordinal)
        # torch and CuPy use the primary context too. One of our own would cost a gigabyte.
        self.handle = self.driver.get("cuDevicePrimaryCtxRetain", self._device)
        #: Returns the function that a piece of CUDA source defines.
        self.kernel = functools.cache(self._load_kernel)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", self.handle)
        try:
            yield
        finally:
            self.driver.get("cuCtxPopCurrent_v2")

    def _load_kernel(self, source: str) -> int:
        get = self.driver.get
        major, minor = (get("cuDeviceGetAttribute", each, self._device) for each in _CAPABILITY)
        code = np.frombuffer(kernels.build(source, 10 * major + minor), np.uint8)
        name = ctypes.create_string_buffer(b"reduce")
        with self.current():
            module = get("cuModuleLoadData", code.ctypes.data)
            return get("cuModuleGetFunction", module, ctypes.addressof(name))
