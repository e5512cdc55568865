"""Compiles functions with Numba. Those that Python or C can call go through the compile cache."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc
from numba.core.types.misc import unliteral

import bpcm_transport.native.lowering  # noqa: F401
from bpcm_transport.native.cache import cache_entry
from bpcm_transport.native.float_mode import default_float_mode

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}


def compiled(function: F) -> F:
    """A function that only other compiled functions call."""
    wrap = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    dispatcher = wrap(function)
    # Numba would compile the function once more for each constant that a caller passes.
    template_for = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: template_for([*map(unliteral, args)], kws)
    return cast(F, dispatcher)


def inlined(function: F) -> F:
    """Like `compiled`, but pasted into its callers, so it may take functions as arguments."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


@functools.cache
def entry_point(function: F, release_gil: bool = True) -> F:
    """Compile a function of integers for Python to call."""
    dispatcher = numba.njit(nogil=release_gil, no_cfunc_wrapper=True, **_OPTIONS)(function)
    kind = "entry point" if release_gil else "entry point with the GIL"
    # Calling the one overload directly spares the dispatcher's type checks.
    return cast(F, _compile(dispatcher, function, kind, _signature(function)))


@functools.cache
def callback(function: Callable[..., int]) -> int:
    """Compile a function of integers, and return the address by which C or `invoke` calls it."""
    signature = _signature(function)
    machine_code = CFunc(function, (signature.args, signature.return_type), {}, dict(_OPTIONS))
    _compile(machine_code, function, "callback")
    return cast(int, machine_code.address)


def builtin(function: Callable[[int, int, int], int], bound: object) -> Callable[..., Any]:
    """Wrap a `callback` as a METH_FASTCALL builtin, which gets Python objects as addresses.

    Its arguments are `bound`, the array of the call's arguments, and their number. It holds the
    GIL.
    """
    method = _MethodDef(function.__name__.encode(), callback(function), _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # it is read even as Python shuts down
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = kind(("PyCFunction_NewEx", ctypes.pythonapi))
    return cast(Callable[..., Any], new(ctypes.addressof(method), bound, None))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_loaded: list[object] = []


def _signature(function: Callable[..., Any]) -> Any:
    return numba.int64(*[numba.int64] * function.__code__.co_argcount)


def _compile(compiler: Any, function: Callable[..., Any], kind: str, *arguments: Any) -> Any:
    # Numba and LLVM fold some constants with this thread's own arithmetic.
    with default_float_mode(), cache_entry(function, kind) as entry:
        compiler._cache = entry
        _loaded.append(compiler)
        return compiler.compile(*arguments)
