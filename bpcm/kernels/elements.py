"""Numba intrinsics, written in LLVM IR, that load and store one array element at a raw address."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from bpcm_transport.native.primitives import I32, pointer, primitive

_I16, _HALF, _FLOAT, _DOUBLE = ir.IntType(16), ir.HalfType(), ir.FloatType(), ir.DoubleType()

Load = Callable[[int, int], Any]  # (address, index) -> value
Store = Callable[[int, int, Any], None]  # (address, index, value)


def accessors(dtype: str) -> tuple[Load, Store]:
    """Returns the dtype's load and store. 16-bit floats are loaded as float32, and rounded back.

    A store replaces every NaN by one canonical NaN. A CPU propagates the payload of one operand's
    NaN, so a + b and b + a could otherwise have different bits.
    """
    if dtype == "bfloat16":
        return _accessors(types.float32, _I16, _from_bfloat16, _to_bfloat16)
    if dtype == "float16":
        return _accessors(types.float32, _HALF, lambda b, x: b.fpext(x, _FLOAT), _to_float16)
    if dtype == "float32":
        return _accessors(types.float32, _FLOAT, _unchanged, _canonical_nan)
    if dtype == "float64":
        return _accessors(types.float64, _DOUBLE, _unchanged, _canonical_nan)
    name = "uint8" if dtype == "bool" else dtype
    stored = ir.IntType(8 * np.dtype(name).itemsize)
    return _accessors(getattr(types, name), stored, _unchanged, lambda b, x: b.trunc(x, stored))


def _accessors(
    computed: Any, stored: Any, widen: Callable[..., Any], narrow: Callable[..., Any]
) -> tuple[Load, Store]:
    """`computed` is the Numba type of a loaded value, and `stored` the LLVM type in memory."""

    def element_at(builder: Any, args: list[Any]) -> Any:
        return builder.gep(pointer(builder, args[0], stored), [args[1]], inbounds=True)

    def load(builder: Any, _: Any, args: list[Any]) -> Any:
        return widen(builder, builder.load(element_at(builder, args), align=1))

    def store(builder: Any, _: Any, args: list[Any]) -> None:
        builder.store(narrow(builder, args[2]), element_at(builder, args), align=1)

    return primitive(computed, load), primitive(types.none, store)


def _unchanged(_: Any, value: Any) -> Any:
    return value


def _canonical_nan(builder: Any, value: Any) -> Any:
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(is_nan, value.type(float("nan")), value)


def _to_float16(builder: Any, value: Any) -> Any:
    return builder.fptrunc(_canonical_nan(builder, value), _HALF)


def _from_bfloat16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), _FLOAT)


def _to_bfloat16(builder: Any, value: Any) -> Any:
    """Keeps a float32's upper 16 bits, rounding to nearest with ties to even."""
    bits = builder.bitcast(_canonical_nan(builder, value), I32)
    is_odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
    to_nearest_even = builder.add(builder.add(bits, I32(0x7FFF)), is_odd)
    return builder.trunc(builder.lshr(to_nearest_even, I32(16)), _I16)
