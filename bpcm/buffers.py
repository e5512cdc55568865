"""The one place where users' arrays become memory that the engine can use."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy import ndarray

from bpcm.errors import ArgumentError
from bpcm.kernels.dtypes import DTYPES

#: The GPU's ordinal, and the stream on which the array is being produced.
OnGpu = tuple[int, int]
#: Address, bytes, dtype, whether it may be written to, the object that owns the memory, what writes
#: it back if that is a copy, and its GPU. A plain tuple, as this is on every call's path.
Buffer = tuple[int, int, str, bool, Any, Callable[[], None] | None, OnGpu | None]

#: An ndarray's data pointer comes first in it, by NumPy's ABI, so it is this at `id(x) // 8`.
#: `x.ctypes.data` takes 1 µs.
_data_pointers = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))
_names: dict[Any, str] = {}
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


def as_buffer(x: Any, copied: bool = False) -> Buffer:
    """It is a copy if `x` is not contiguous, or on demand."""
    if isinstance(x, ndarray):
        flags = x.flags
        if flags.c_contiguous and not copied:
            dtype = _names.get(x.dtype) or dtype_name(x.dtype)
            return _data_pointers[id(x) >> 3], x.nbytes, dtype, flags.writeable, x, None, None
        copy = np.array(x, order="C")
        writable = flags.writeable and not _repeats_elements(x.shape, x.strides)
        return _of_copy(copy, writable, lambda: np.copyto(x, copy))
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


def _from_torch(torch: Any, x: Any, copied: bool) -> Buffer:
    on_gpu = x.is_cuda
    if x.layout is not torch.strided or not (x.is_cpu or on_gpu) or x.is_nested:
        raise ArgumentError(
            f"expected a dense CPU or CUDA tensor, not a {x.layout} one on {x.device}"
        )
    if x.is_contiguous() and not (copied or x.is_conj() or x.is_neg()):
        address, nbytes = x.data_ptr(), x.nbytes
        if nbytes and not address:
            raise ArgumentError(f"this {type(x).__name__} has no memory of its own")
        gpu = (x.device.index, torch.cuda.current_stream(x.device).cuda_stream) if on_gpu else None
        return address, nbytes, dtype_name(x.dtype), True, x, None, gpu
    copy = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())
    return _of_copy(
        copy, not _repeats_elements(x.shape, x.stride()), lambda: copy_tensors([x], [copy])
    )


def copy_tensors(targets: Sequence[Any], sources: Iterable[Any]) -> None:
    """From any thread, whatever autograd thinks of them. The copies have run when it returns."""
    import torch

    for target, source in zip(targets, sources, strict=True):
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(source.reshape(target.shape))
    if targets and targets[0].is_cuda:
        torch.cuda.current_stream(targets[0].device).synchronize()


def _from_cuda(x: Any, ordinal: int, copied: bool) -> Buffer:
    face = getattr(x, "__cuda_array_interface__", None)
    if face and face.get("strides") is None and not copied:
        (address, read_only), dtype = face["data"], dtype_name(x.dtype)
        nbytes = math.prod(face["shape"]) * DTYPES[dtype].itemsize
        return address, nbytes, dtype, not read_only, x, None, (ordinal, face.get("stream") or 0)
    import cupy

    if not isinstance(x, cupy.ndarray):
        return _from_cuda(cupy.from_dlpack(x), ordinal, copied)
    with x.device:
        copy = x.copy(order="C")

    def write_back() -> None:
        with x.device:
            x[...] = copy
            cupy.cuda.get_current_stream().synchronize()

    return _of_copy(copy, not _repeats_elements(x.shape, x.strides), write_back)


def _of_copy(copy: Any, writable: bool, write_back: Callable[[], None]) -> Buffer:
    address, nbytes, dtype, *_, gpu = as_buffer(copy)
    return address, nbytes, dtype, writable, copy, write_back, gpu


def _repeats_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return any(length > 1 and not stride for length, stride in zip(shape, strides, strict=True))


def dtype_name(dtype: Any) -> str:
    """Of a NumPy or torch dtype."""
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
