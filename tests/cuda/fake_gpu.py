"""A stand-in for the CUDA driver, with streams that really run later, on threads of their own.

All of BPCM's GPU code runs against it unchanged, but for building the kernels: it launches the
host's. Its device memory faults when the host touches it.
"""

import ctypes
import functools
import itertools
import mmap
import os
import queue
import struct
import threading
import time

import numpy as np

from bpcm.buffers import numpy_dtype
from bpcm.cuda import driver, kernels
from bpcm.kernels.coding import KERNEL_KINDS, codec_kernels
from bpcm.kernels.dtypes import DTYPES
from bpcm.kernels.reductions import kernel
from bpcm.plan.codecs import codecs

WORD = ctypes.c_int64
INVALID_VALUE, INVALID_CONTEXT, ILLEGAL_ADDRESS = 1, 201, 700
libc = ctypes.CDLL(None)


def put(address, value):
    WORD.from_address(address).value = value


def address_of(pages):
    return np.frombuffer(pages, np.uint8).ctypes.data


class Stream:
    def __init__(self, delay):
        self.delay, self.tasks = delay, queue.Queue()
        threading.Thread(target=self.run, daemon=True).start()

    def run(self):
        while True:
            task, slow = self.tasks.get()
            time.sleep(self.delay * slow)
            task()
            self.tasks.task_done()

    def later(self, task, slow=True):
        self.tasks.put((task, slow))


class FakeCuda:
    def __init__(self, delay, reachable):
        """`reachable`: a NIC, and so the host, can read device memory."""
        self.delay, self.reachable = delay, reachable
        self.handles = itertools.count(100)
        self.streams, self.events, self.regions, self.pinned = {}, {}, {}, {}
        self.thread = threading.local()
        self.ipc = "works"
        self.fault = 0
        self.functions = type("Library", (), {})()
        for name in (name for name in dir(self) if name.startswith("cu")):
            method = getattr(self, name)
            kinds = [WORD] * (method.__code__.co_argcount - 1)
            if name == "cuIpcOpenMemHandle_v2":
                kinds[1] = driver.IpcHandle
            wrap = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)
            setattr(self.functions, name, wrap(functools.partial(self.dispatch, method)))

    def dispatch(self, method, *args):
        free = ("cuDevice", "cuCtxPush", "cuGetError")
        if not method.__name__.startswith(free) and not getattr(self.thread, "depth", 0):
            return INVALID_CONTEXT
        try:
            return method(*args) or 0
        except LookupError:
            return INVALID_VALUE

    def map(self, descriptor):
        real, facade = mmap.mmap(descriptor, 0), mmap.mmap(descriptor, 0)
        start = address_of(facade)
        if not self.reachable:
            libc.mprotect(WORD(start), WORD(len(facade)), 0)
        self.regions[start] = (len(real), address_of(real), descriptor, real, facade)
        return start

    def allocate(self, nbytes):
        descriptor = os.memfd_create("fake-gpu")
        os.ftruncate(descriptor, max(nbytes, 1))
        return self.map(descriptor)

    def real(self, address, nbytes, pageable=False):
        for start, (length, real, *_) in [*self.regions.items(), *self.pinned.items()]:
            if start <= address and address + nbytes <= start + length:
                return real + address - start
        if pageable:
            return address
        raise LookupError("neither device memory nor pinned")

    def new_stream(self):
        self.streams[handle := next(self.handles)] = Stream(self.delay)
        return handle

    def cuDeviceGet(self, result, ordinal):
        put(result, ordinal)

    def cuDevicePrimaryCtxRetain(self, result, device):
        put(result, 1)

    def cuDevicePrimaryCtxRelease_v2(self, device):
        pass

    def cuDeviceGetAttribute(self, result, attribute, device):
        put(result, {75: 8, 76: 9}[attribute])

    def cuModuleLoadData(self, result, code):
        put(result, WORD.from_address(code).value)

    def cuModuleGetFunction(self, result, module, name):
        put(result, {b"reduce": module}[ctypes.string_at(name)])

    def cuModuleUnload(self, module):
        pass

    def cuCtxPushCurrent_v2(self, context):
        self.thread.depth = getattr(self.thread, "depth", 0) + 1

    def cuCtxPopCurrent_v2(self, result):
        self.thread.depth -= 1

    def cuGetErrorName(self, status, result):
        self.error_name = ctypes.create_string_buffer(b"FAKE_ERROR_%d" % status)
        put(result, ctypes.addressof(self.error_name))

    def cuStreamCreateWithPriority(self, result, flags, priority):
        put(result, self.new_stream())

    def cuStreamDestroy_v2(self, stream):
        del self.streams[stream]

    def cuStreamSynchronize(self, stream):
        self.streams[stream].tasks.join()

    def cuEventCreate(self, result, flags):
        self.events[handle := next(self.handles)] = [True]
        put(result, handle)

    def cuEventDestroy_v2(self, event):
        del self.events[event]

    def cuEventRecord(self, event, stream):
        passed = self.events[event] = []
        self.streams[stream].later(lambda: passed.append(True), slow=False)

    def cuEventQuery(self, event):
        return self.fault or (0 if self.events[event] else driver.NOT_READY)

    def cuMemAlloc_v2(self, result, nbytes):
        put(result, self.allocate(nbytes))

    def cuMemFree_v2(self, address):
        os.close(self.regions.pop(address)[2])

    cuIpcCloseMemHandle = cuMemFree_v2

    def cuMemHostAlloc(self, result, nbytes, flags):
        start = address_of(pages := mmap.mmap(-1, nbytes))
        self.pinned[start] = (nbytes, start, pages)
        put(result, start)

    def cuMemFreeHost(self, address):
        del self.pinned[address]

    def cuIpcGetMemHandle(self, handle, address):
        ctypes.memmove(handle, struct.pack("qq", os.getpid(), self.regions[address][2]), 16)

    def cuIpcOpenMemHandle_v2(self, result, handle, flags):
        if self.ipc == "refused":
            return INVALID_VALUE
        path = "/proc/{}/fd/{}".format(*struct.unpack_from("qq", bytes(handle)))
        works = self.ipc == "works"
        return put(result, self.map(os.open(path, os.O_RDWR)) if works else self.allocate(2**27))

    def cuMemcpyAsync(self, to, source, nbytes, stream):
        to, source = self.real(to, nbytes, pageable=True), self.real(source, nbytes, pageable=True)
        self.streams[stream].later(lambda: ctypes.memmove(to, source, nbytes))

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        values = [WORD.from_address(p).value for p in (WORD * 7).from_address(parameters)]
        values[:3] = [address and self.real(address, 1) for address in values[:3]]
        self.streams[stream].later(lambda: ctypes.CFUNCTYPE(*[WORD] * 8)(function)(*values))


def build(source, architecture):
    """In place of machine code, the address of the host's kernel."""
    assert architecture == 89
    for codec, job in itertools.product(codecs().values(), KERNEL_KINDS):
        if source == kernels.codec_source(codec.cuda or "", codec.values, job):
            return struct.pack("q", codec_kernels(codec.name, codec.body, codec.values)[job])
    cases = ((d.name, op) for d in DTYPES.values() for op in d.ops)
    return struct.pack("q", kernel(*next(c for c in cases if kernels.source(*c) == source)))


class Array:
    """Like a CuPy array. Its values are produced on the program's stream, a while later."""

    def __init__(self, gpu, values, lateness=0.0):
        self.gpu, self.dtype, self.shape = gpu, numpy_dtype(values.dtype), values.shape
        self.address = gpu.allocate(values.nbytes)
        memory = np.frombuffer(gpu.regions[self.address][3], np.uint8, values.nbytes)
        self.memory = memory.view(self.dtype).reshape(self.shape)
        self.memory[...] = 77
        gpu.streams[gpu.program_stream].later(lambda: time.sleep(lateness), slow=False)
        gpu.streams[gpu.program_stream].later(lambda: np.copyto(self.memory, values), slow=False)
        self.__cuda_array_interface__ = {
            "data": (self.address, False),
            "shape": self.shape,
            "stream": gpu.program_stream,
        }

    def __dlpack_device__(self):
        return 2, getattr(self, "ordinal", 0)

    def __array__(self, dtype=None, copy=None):
        """What is there now, without waiting for anything."""
        return self.memory.copy()


def install(delay=0.0005, reachable=False):
    gpu = FakeCuda(delay, reachable)
    gpu.program_stream = gpu.new_stream()
    gpu.array = functools.partial(Array, gpu)
    driver.load, kernels.build = functools.partial(driver.Driver, gpu.functions), build
    return gpu
