"""The quickest way from Python into the engine: built-ins that take NumPy's arrays whole.

Reading an array's address, size and flags in Python takes longer than a small allreduce does.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bpcm.engine import driver
from bpcm_transport.native.jit import builtin, callback, compiled
from bpcm_transport.native.primitives import WORD, external, invoke, stack_words, zero_bytes
from bpcm_transport.native.structs import Array, Inline, Struct, size_of, view, words

_new_bytes, _bytes_value = external("PyBytes_FromStringAndSize"), external("PyBytes_AsString")
_new_int, _int_value = external("PyLong_FromLong"), external("PyLong_AsLong")
_release_gil, _take_gil = external("PyEval_SaveThread"), external("PyEval_RestoreThread")

#: Every object starts with a header of this size, which ends with its type.
_HEADER = object.__basicsize__
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400


class Ndarray(Struct):
    """What follows the header, by NumPy 2's ABI. `rank` and `flags` are only the lower halves."""

    data: int
    rank: int
    shape: Array[int]
    strides: int
    base: int
    dtype: int
    flags: int


class Dtype(Struct):
    scalar_type: int
    codes: int
    flags: int
    itemsize: int


class Context(Struct):
    """Addresses that differ from process to process, so they cannot be compiled in."""

    ndarray: int
    none: int
    serve: int


class Form(Struct):
    dtype: int
    nbytes: int
    writable: int


class Likeness(Struct):
    out: Inline[Form]
    x: Inline[Form]
    overlap: int
    distance: int


@functools.cache
def doorway() -> tuple[Callable[..., int], Callable[[Any, Any], bytes]]:
    """`driver.serve`, which then takes an array for its address, and None for 0; and `likeness`.

    `likeness(out, x)` is empty unless each is None or a contiguous NumPy array. Else it holds all
    that a call's checks depend on. That includes the dtypes' addresses, so keep those alive.
    """
    context = np.array([id(np.ndarray), id(None), callback(driver.serve)], np.int64).tobytes()
    return builtin(_serve, context), builtin(_likeness, context)


def _serve(bound: int, arguments: int, _: int) -> int:
    context, values = view(Context, _bytes_value(bound)), words(stack_words())
    for index in range(7):
        given = words(arguments)[index]
        if _type_of(given) == context.ndarray:
            values[index] = view(Ndarray, given + _HEADER).data
        else:
            values[index] = 0 if given == context.none else _int_value(given)
    thread = _release_gil()
    result = invoke(
        context.serve, values[0], values[1], values[2], values[3], values[4], values[5], values[6]
    )
    _take_gil(thread)
    return _new_int(result)


def _likeness(bound: int, arguments: int, _: int) -> int:
    context, like = view(Context, _bytes_value(bound)), view(Likeness, stack_words())
    zero_bytes(like.address, size_of(Likeness))
    out = _describe(context, words(arguments)[0], like.out)
    x = _describe(context, words(arguments)[1], like.x)
    if x < out + like.out.nbytes and out < x + like.x.nbytes:
        like.overlap, like.distance = True, x - out
    return _new_bytes(like.address, size_of(Likeness) if min(out, x) >= 0 else 0)


@compiled
def _describe(context: Context, given: int, form: Form) -> int:
    """The address of its data; 0 for None, and -1 for what is not a contiguous array."""
    if _type_of(given) != context.ndarray:
        return 0 if given == context.none else -1
    array = view(Ndarray, given + _HEADER)
    form.dtype, form.writable = array.dtype, array.flags & _WRITEABLE
    form.nbytes = view(Dtype, array.dtype + _HEADER).itemsize
    for axis in range(array.rank & 0xFFFFFFFF):
        form.nbytes *= array.shape[axis]
    return array.data if array.flags & _C_CONTIGUOUS else -1


@compiled
def _type_of(given: int) -> int:
    return words(given + _HEADER - WORD)[0]
