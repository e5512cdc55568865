"""CPU kernels for `out = left (op) right`. Swapping the operands never changes a bit of the result.

The engine calls a kernel by address, through `compute` in `bpcm/engine/steps.py`, with (out, left,
right, nbytes, ours, theirs, n). `out` may be `left`. Only "avg" uses the last three: `left` holds
the contributions of `ours` ranks and `right` of `theirs`, so `ours + theirs == n` in the last step.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bpcm.kernels.dtypes import COMPLEX_PARTS, DTYPES
from bpcm.kernels.elements import accessors
from bpcm_transport.native.float_mode import enter_default_mode, pin, restore_mode
from bpcm_transport.native.jit import callback, inlined


@functools.cache
def kernel(dtype: str, op: str) -> int:
    """Compiles the kernel, and returns its address."""
    if dtype in COMPLEX_PARTS and op != "prod":
        return kernel(COMPLEX_PARTS[dtype], op)
    if dtype in COMPLEX_PARTS:
        loop = _complex_product(dtype)
    elif op == "avg":
        loop = _integer_average(dtype) if "int" in dtype else _float_average(dtype)
    else:
        table = _BOOL if dtype == "bool" else _INTEGER if "int" in dtype else _FLOAT
        loop = _element_wise(dtype, inlined(table[op]))
    return compile_loop(loop, f"{op}_{dtype}", True)


def compile_loop(loop: Callable[..., None], name: str, often_in_place: bool) -> int:
    """Returns the address of a C function that runs `loop` in the default floating-point mode.

    The calling thread may flush denormals or round otherwise, which would make ranks differ.
    """
    body = inlined(loop)

    def run(out: int, left: int, right: int, nbytes: int, ours: int, theirs: int, n: int) -> int:
        mode = enter_default_mode()
        # `pin` is a compiler barrier. LLVM could otherwise compute with these before the switch.
        nbytes, ours, theirs, n = pin(nbytes), pin(ours), pin(theirs), pin(n)
        # LLVM skips its vectorised loop for overlapping arrays, unless it sees that they are one.
        if often_in_place and out == left:
            body(out, out, right, nbytes, ours, theirs, n)
        else:
            body(out, left, right, nbytes, ours, theirs, n)
        restore_mode(mode)
        return 0

    run.__qualname__ = name  # this becomes the symbol, which must be unique among cached kernels
    return callback(run)


def _float_min(a: Any, b: Any) -> Any:
    tie = a if math.copysign(1, a) < 0 else b  # -0 is less than 0
    return a if a < b else b if b < a else tie if a == b else a + b  # a + b propagates a NaN


def _float_max(a: Any, b: Any) -> Any:
    tie = b if math.copysign(1, a) < 0 else a
    return a if a > b else b if b > a else tie if a == b else a + b


_Table = dict[str, Callable[[Any, Any], Any]]
_FLOAT: _Table = {
    "sum": lambda a, b: a + b,
    "prod": lambda a, b: a * b,
    "min": _float_min,
    "max": _float_max,
}
_INTEGER: _Table = _FLOAT | {
    "min": lambda a, b: min(a, b),
    "max": lambda a, b: max(a, b),
    "band": lambda a, b: a & b,
    "bor": lambda a, b: a | b,
    "bxor": lambda a, b: a ^ b,
}
_BOOL: _Table = {
    **dict.fromkeys(("sum", "max", "bor"), lambda a, b: (a != 0) | (b != 0)),
    **dict.fromkeys(("prod", "min", "band"), lambda a, b: (a != 0) & (b != 0)),
    "bxor": lambda a, b: (a != 0) ^ (b != 0),
}


def _element_wise(dtype: str, combine: Callable[[Any, Any], Any]) -> Callable[..., None]:
    (load, store), itemsize = accessors(dtype), DTYPES[dtype].itemsize

    def loop(out: int, left: int, right: int, nbytes: int, ours: int, theirs: int, n: int) -> None:
        for i in range(nbytes // itemsize):
            store(out, i, combine(load(left, i), load(right, i)))

    return loop


@inlined
def next_power_of_two(count: int) -> int:
    power = 1
    while power < count:
        power *= 2
    return power


def _float_average(dtype: str) -> Callable[..., None]:
    """A partial sum over k ranks is stored divided by `next_power_of_two(k)`, to avoid overflow.

    Scaling by powers of two is exact. Only the last step divides by what remains of `n`.
    """
    (load, store), itemsize = accessors(dtype), DTYPES[dtype].itemsize
    real = np.float64 if dtype == "float64" else np.float32

    def loop(out: int, left: int, right: int, nbytes: int, ours: int, theirs: int, n: int) -> None:
        scale = next_power_of_two(ours + theirs)
        a, b = real(next_power_of_two(ours) / scale), real(next_power_of_two(theirs) / scale)
        if ours + theirs == n and n != scale:
            divisor = real(n / scale)
            for i in range(nbytes // itemsize):
                store(out, i, (load(left, i) * a + load(right, i) * b) / divisor)
        else:
            for i in range(nbytes // itemsize):
                store(out, i, load(left, i) * a + load(right, i) * b)

    return loop


def _integer_average(dtype: str) -> Callable[..., None]:
    """Sums with wrap-around. The last step divides by `n`, rounding towards zero as C does."""
    (load, store), itemsize = accessors(dtype), DTYPES[dtype].itemsize
    wide = np.uint64 if dtype.startswith("u") else np.int64

    def loop(out: int, left: int, right: int, nbytes: int, ours: int, theirs: int, n: int) -> None:
        for i in range(nbytes // itemsize):
            store(out, i, load(left, i) + load(right, i))
        if ours + theirs == n:
            for i in range(nbytes // itemsize):
                total = wide(load(out, i))
                floor = total // wide(n)
                store(out, i, floor + wide(total < 0 and floor * wide(n) != total))

    return loop


def _complex_product(dtype: str) -> Callable[..., None]:
    (load, store), itemsize = accessors(COMPLEX_PARTS[dtype]), DTYPES[dtype].itemsize

    def loop(out: int, left: int, right: int, nbytes: int, ours: int, theirs: int, n: int) -> None:
        for i in range(nbytes // itemsize):
            a, b = load(left, 2 * i), load(left, 2 * i + 1)
            c, d = load(right, 2 * i), load(right, 2 * i + 1)
            store(out, 2 * i, a * c - b * d)
            store(out, 2 * i + 1, a * d + b * c)

    return loop
