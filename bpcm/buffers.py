"""The one place where users' arrays become memory that the engine can use."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from bpcm.errors import ArgumentError
from bpcm.kernels.dtypes import DTYPES

#: Address, bytes, dtype, whether it may be written to, the object that owns the memory, and, if
#: that is a contiguous copy, what writes it back. A plain tuple, as this is on every call's path.
Buffer = tuple[int, int, str, bool, Any, Callable[[], None] | None]

_word_at = ctypes.c_int64.from_address
#: An ndarray's data pointer comes first in it, by NumPy's ABI. `x.ctypes.data` takes 1 µs.
_DATA_POINTER = object.__basicsize__


def as_buffer(x: Any) -> Buffer:
    if isinstance(x, np.ndarray):
        flags = x.flags
        if flags.c_contiguous:
            address = _word_at(id(x) + _DATA_POINTER).value
            return address, x.nbytes, dtype_name(x.dtype), flags.writeable, x, None
        copy = np.ascontiguousarray(x)
        writable = flags.writeable and not _repeats_elements(x.shape, x.strides)
        return *as_buffer(copy)[:3], writable, copy, lambda: np.copyto(x, copy)
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        return _from_torch(torch, x)
    if not hasattr(x, "__dlpack__"):
        raise ArgumentError(f"expected a NumPy, torch or DLPack array, not {type(x).__name__}")
    try:
        return as_buffer(np.from_dlpack(x, copy=False))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"cannot use this {type(x).__name__} in place: {error}") from error


def _from_torch(torch: Any, x: Any) -> Buffer:
    if x.layout is not torch.strided or not x.is_cpu or x.is_nested:
        raise ArgumentError(f"expected a dense CPU tensor, not a {x.layout} one on {x.device}")
    if x.is_contiguous() and not x.is_conj() and not x.is_neg():
        address, nbytes = x.data_ptr(), x.nbytes
        if nbytes and not address:
            raise ArgumentError(f"this {type(x).__name__} has no memory of its own")
        return address, nbytes, dtype_name(x.dtype), True, x, None
    copy = x.detach().resolve_conj().resolve_neg().contiguous()

    def write_back() -> None:
        with torch.inference_mode(x.is_inference()):
            x.detach().copy_(copy)

    writable = not _repeats_elements(x.shape, x.stride())
    return *_from_torch(torch, copy)[:3], writable, copy, write_back


def _repeats_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return any(length > 1 and not stride for length, stride in zip(shape, strides, strict=True))


@functools.lru_cache(256)
def dtype_name(dtype: Any) -> str:
    """Of a NumPy or torch dtype."""
    name = str(dtype).removeprefix("torch.")  # a foreign byte order shows in it, as in ">f4"
    if name not in DTYPES:
        raise ArgumentError(f"dtype {name} is not supported; these are: {', '.join(DTYPES)}")
    return name


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Also knows the dtypes that NumPy itself lacks, by name."""
    try:
        return np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)
    except TypeError:
        raise ArgumentError(
            f"unknown dtype {dtype!r}; these are known: {', '.join(DTYPES)}"
        ) from None
