"""Switches a thread to the default floating-point mode: round to nearest, keep denormals, no traps.

The mode belongs to a thread, which inherits it from its creator. `torch.set_flush_denormal`,
`fesetround` and loading a library built with -ffast-math all change it, and with it a sum's bits.

LLVM assumes that the mode never changes, and moves arithmetic freely. So each switch is also a
compiler barrier. Loads and stores cannot cross it, so neither can the arithmetic between a load and
a store. An operand that is not loaded from memory must go through `pin`.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bpcm_transport.native.primitives import I8, I32, I64, emit_call, primitive

_libm = ctypes.CDLL("libm.so.6")
_FE_DFL_ENV = ctypes.c_void_p(-1)
_FENV_BYTES = 64  # at least sizeof(fenv_t)


@contextmanager
def default_float_mode() -> Iterator[None]:
    """For Python code. It covers the calling thread only, not a library's thread pool."""
    saved = ctypes.create_string_buffer(_FENV_BYTES)
    _libm.fegetenv(saved)
    try:
        _libm.fesetenv(_FE_DFL_ENV)
        yield
    finally:
        _libm.fesetenv(saved)


_BYTES = I8.as_pointer()
_MXCSR_DEFAULT, _MXCSR_STATUS_FLAGS, _FPCR_DEFAULT = 0x1F80, 0x3F, 0


def _is_arm(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("aarch64"))


def _read(builder: Any) -> Any:
    if _is_arm(builder):
        return emit_call(builder, "llvm.aarch64.get.fpcr", I64)
    slot = cgutils.alloca_once(builder, I32)
    emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, _BYTES))
    return builder.zext(builder.and_(builder.load(slot), I32(~_MXCSR_STATUS_FLAGS)), I64)


def _write(builder: Any, mode: Any) -> None:
    if _is_arm(builder):
        emit_call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return
    slot = cgutils.alloca_once_value(builder, builder.trunc(mode, I32))
    emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, _BYTES))


def _default(builder: Any) -> Any:
    return I64(_FPCR_DEFAULT if _is_arm(builder) else _MXCSR_DEFAULT)


def _switch(builder: Any, threads_mode: Any, to: Any) -> None:
    """Writing the register stalls the processor, so a thread in the default mode never does."""
    barrier: Any = ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True
    builder.asm(*barrier)
    with builder.if_then(builder.icmp_unsigned("!=", threads_mode, _default(builder)), False):
        _write(builder, to)
    builder.asm(*barrier)


def _enter(builder: Any, _: Any, __: list[Any]) -> Any:
    mode = _read(builder)
    _switch(builder, mode, _default(builder))
    return mode


def _restore(builder: Any, _: Any, args: list[Any]) -> None:
    _switch(builder, args[0], args[0])


def _pin(builder: Any, _: Any, args: list[Any]) -> Any:
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", args, True)


#: For compiled code. It returns the thread's previous mode, to pass to `restore_mode`.
enter_default_mode: Callable[[], int] = primitive(types.int64, _enter)
restore_mode: Callable[[int], None] = primitive(types.none, _restore)
#: pin(integer): the same value, which the compiler cannot use before this point.
pin: Callable[[int], int] = primitive(types.int64, _pin)
