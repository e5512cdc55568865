"""The one place that knows NumPy's C layout.

Reading an array's address, size and flags through Python takes longer than a small allreduce does.
The layout is part of NumPy 2's ABI, and `check_layout` confirms it at start-up.
"""

import ctypes

import numpy as np

from bpcm.errors import StartupError
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD
from bpcm_transport.native.structs import Array, Struct, view, words

#: Every Python object starts with a header of this size, which ends with its type.
_HEADER = object.__basicsize__
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
#: `data_pointers[id(x) >> 3]` is the address of the array x's data. `x.ctypes.data` takes 1 µs.
data_pointers = ctypes.cast(_HEADER, ctypes.POINTER(ctypes.c_int64))


class Ndarray(Struct):
    """PyArrayObject, after the header. `ndim` and `flags` are C ints, in the lower halves."""

    data: int
    ndim: int
    shape: Array[int]
    strides: int
    base: int
    dtype: int
    flags: int


class Dtype(Struct):
    """PyArray_Descr, after the header."""

    scalar_type: int
    codes: int
    flags: int
    itemsize: int


@compiled
def type_of(address: int) -> int:
    return words(address + _HEADER - WORD)[0]


@compiled
def as_ndarray(address: int) -> Ndarray:
    return view(Ndarray, address + _HEADER)


@compiled
def nbytes_of(array: Ndarray) -> int:
    nbytes = view(Dtype, array.dtype + _HEADER).itemsize
    for axis in range(array.ndim & 0xFFFFFFFF):
        nbytes *= array.shape[axis]
    return nbytes


def check_layout() -> None:
    """With another layout, BPCM would read and write the wrong memory."""
    dense, frozen = np.zeros((3, 5), np.complex128), np.zeros((2, 4, 6), np.int16)[::2, 1:, ::3]
    frozen.flags.writeable = False
    for x in (dense, frozen):
        array = Ndarray(id(x) + _HEADER)
        flags = x.flags.c_contiguous * C_CONTIGUOUS | x.flags.writeable * WRITEABLE
        # Each pointer is followed only after the fields around it have proved right.
        if not (
            words(id(x) + _HEADER - WORD)[0] == id(np.ndarray)
            and array.data == data_pointers[id(x) >> 3] == x.ctypes.data
            and (array.ndim & 0xFFFFFFFF, array.dtype) == (x.ndim, id(x.dtype))
            and array.flags & (C_CONTIGUOUS | WRITEABLE) == flags
            and tuple(array.shape[axis] for axis in range(x.ndim)) == x.shape
            and Dtype(array.dtype + _HEADER).itemsize == x.itemsize
        ):
            raise StartupError(f"the arrays of NumPy {np.__version__} do not have NumPy 2's layout")
