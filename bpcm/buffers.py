"""The one place where users' arrays become memory that the engine can use."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np
from numpy import ndarray

from bpcm.errors import ArgumentError
from bpcm.kernels.dtypes import DTYPES
from bpcm.ndarray import data_pointers
from bpcm.regions import Region, strided

_names: dict[Any, str] = {}
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


class Temporary(NamedTuple):
    """A contiguous stand-in for an array. Any thread may fill it, or copy it back."""

    fill: Callable[[], None]
    copy_back: Callable[[], None]
    #: The array's own address, shape, strides and item size.
    layout: tuple[int, Sequence[int], Sequence[int], int]


class Buffer(msgspec.Struct, gc=False):
    """Contiguous memory. Each call makes one, and a NamedTuple would take several times as long."""

    address: int
    nbytes: int
    dtype: str
    writable: bool
    owner: Any  # keeps the memory alive
    temporary: Temporary | None = None
    #: Its GPU, and the CUDA stream on which it is being produced.
    ordinal: int | None = None
    stream: int = 0


def as_buffer(x: Any, copied: bool = False) -> Buffer:
    """If `x` is not contiguous, or with `copied`, the result is a temporary that is not filled."""
    if isinstance(x, ndarray):
        flags, address = x.flags, data_pointers[id(x) >> 3]
        if flags.c_contiguous and not copied:
            dtype = _names.get(x.dtype) or dtype_name(x.dtype)
            return Buffer(address, x.nbytes, dtype, flags.writeable, x)
        copy = np.empty(x.shape, x.dtype)
        writable = flags.writeable and not _repeats_elements(x.shape, x.strides)
        layout = address, x.shape, x.strides, x.itemsize
        temporary = Temporary(lambda: np.copyto(copy, x), lambda: np.copyto(x, copy), layout)
        return _of_copy(copy, writable, temporary)
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        return _from_torch(torch, x, copied)
    if not hasattr(x, "__dlpack_device__"):
        raise ArgumentError(
            f"expected a NumPy, CuPy, torch or DLPack array, not {type(x).__name__}"
        )
    try:
        kind, ordinal = x.__dlpack_device__()
        if kind in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED):
            return _from_cuda(x, ordinal, copied)
        return as_buffer(np.from_dlpack(x, copy=False), copied)
    except ArgumentError:
        raise
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"cannot use this {type(x).__name__} in place: {error}") from error


def region_of(buffer: Buffer) -> Region:
    """The bytes of the program's own array, even if the buffer is a temporary."""
    if buffer.temporary:
        return strided(*buffer.temporary.layout)
    return buffer.address, buffer.address + buffer.nbytes, None


def _from_torch(torch: Any, x: Any, copied: bool) -> Buffer:
    if type(x) is not torch.Tensor and hasattr(x, "trigger_wait"):
        x = x.trigger_wait()  # the result of a functional collective wraps its tensor
    on_gpu = x.is_cuda
    if x.layout is not torch.strided or not (x.is_cpu or on_gpu) or x.is_nested:
        raise ArgumentError(
            f"expected a dense CPU or CUDA tensor, not a {x.layout} one on {x.device}"
        )
    if x.is_contiguous() and not (copied or x.is_conj() or x.is_neg()):
        address, nbytes = x.data_ptr(), x.nbytes
        if nbytes and not address:
            raise ArgumentError(f"this {type(x).__name__} has no memory of its own")
        if not on_gpu:
            return Buffer(address, nbytes, dtype_name(x.dtype), True, x)
        stream = torch.cuda.current_stream(x.device).cuda_stream
        return Buffer(address, nbytes, dtype_name(x.dtype), True, x, None, x.device.index, stream)
    copy = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    strides = [stride * x.itemsize for stride in x.stride()]
    temporary = Temporary(
        on_current_stream(x, lambda: copy_tensors([copy], [x])),
        lambda: copy_tensors([x], [copy], wait=True),
        (x.data_ptr(), x.shape, strides, x.itemsize),
    )
    return _of_copy(copy, not _repeats_elements(x.shape, strides), temporary)


def on_current_stream(x: Any, action: Callable[[], None]) -> Callable[[], None]:
    """Wrap `action` so that it runs on this thread's current CUDA stream, whoever calls it."""
    if not x.is_cuda:
        return action
    import torch

    stream = torch.cuda.current_stream(x.device)

    def run() -> None:
        with torch.cuda.stream(stream):
            action()

    return run


def copy_tensors(targets: Sequence[Any], sources: Iterable[Any], wait: bool = False) -> None:
    """Copy past autograd and inference mode. With `wait`, also wait until the GPU has done so."""
    import torch

    for target, source in zip(targets, sources, strict=True):
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(source.detach().reshape(target.shape))
    if wait and targets and targets[0].is_cuda:
        torch.cuda.current_stream(targets[0].device).synchronize()


def _from_cuda(x: Any, ordinal: int, copied: bool) -> Buffer:
    face = getattr(x, "__cuda_array_interface__", None)
    if face and face.get("strides") is None and not copied:
        (address, read_only), dtype = face["data"], dtype_name(x.dtype)
        nbytes = math.prod(face["shape"]) * DTYPES[dtype].itemsize
        return Buffer(
            address, nbytes, dtype, not read_only, x, None, ordinal, face.get("stream") or 0
        )
    import cupy

    if not isinstance(x, cupy.ndarray):
        return _from_cuda(cupy.from_dlpack(x), ordinal, copied)
    with x.device:
        copy, stream = cupy.empty(x.shape, x.dtype), cupy.cuda.get_current_stream()

    def fill() -> None:
        with x.device, stream:
            copy[...] = x

    def copy_back() -> None:
        with x.device:
            x[...] = copy
            cupy.cuda.get_current_stream().synchronize()

    temporary = Temporary(fill, copy_back, (x.data.ptr, x.shape, x.strides, x.itemsize))
    return _of_copy(copy, not _repeats_elements(x.shape, x.strides), temporary)


def _of_copy(copy: Any, writable: bool, temporary: Temporary) -> Buffer:
    return msgspec.structs.replace(as_buffer(copy), writable=writable, temporary=temporary)


def _repeats_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return any(length > 1 and not stride for length, stride in zip(shape, strides, strict=True))


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or torch dtype."""
    if name := _names.get(dtype):
        return name
    name = str(dtype).removeprefix("torch.")  # a foreign byte order shows in it, as in ">f4"
    if name not in DTYPES:
        raise ArgumentError(f"dtype {name} is not supported; these are: {', '.join(DTYPES)}")
    _names[dtype] = name
    return name


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Also knows the dtypes that NumPy itself lacks, by name."""
    try:
        return np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)
    except TypeError:
        raise ArgumentError(
            f"unknown dtype {dtype!r}; these are known: {', '.join(DTYPES)}"
        ) from None
