"""Compiles functions with Numba and keeps the machine code between runs.

Numba's cache notices changes only in a function's own file, and an installed tree may be read-only.
So the cache lies in the user's cache folder, under a digest of all source that can be compiled in.
"""

import ctypes
import fcntl
import functools
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

import bpcm_transport.native.lowering  # noqa: F401

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_TRANSPORT = Path(__file__).parents[1]
_compiling = threading.Lock()


def compiled(function: F) -> F:
    """A function that only other compiled functions call."""
    wrap = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(F, wrap(function))


def inlined(function: F) -> F:
    """Like `compiled`, but pasted into its callers, so it may take functions as arguments."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


@functools.cache
def entry_point(function: F, release_gil: bool = True) -> F:
    """Compile a function of integers for Python to call."""
    with _cache_for(function) as cache:
        wrap = numba.njit(
            _signature(function), nogil=release_gil, cache=cache, no_cfunc_wrapper=True, **_OPTIONS
        )
        # Calling the one overload directly spares the dispatcher's type checks.
        dispatcher = wrap(function)
        _loaded.append(dispatcher)
        return cast(F, next(iter(dispatcher.overloads.values())).entry_point)


@functools.cache
def callback(function: Callable[..., int]) -> int:
    """Compile a function of integers, and give the address by which C or `invoke` calls it."""
    with _cache_for(function) as cache:
        machine_code = numba.cfunc(_signature(function), cache=cache, **_OPTIONS)(function)
        _loaded.append(machine_code)
        return int(machine_code.address)


def builtin(function: Callable[[int, int, int], int], bound: object) -> Callable[..., Any]:
    """Make a `callback` a METH_FASTCALL function, which gets Python's objects by their addresses.

    It is passed `bound`, an array of the arguments and their number, and holds the GIL.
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


@contextmanager
def _cache_for(function: Callable[..., Any]) -> Iterator[bool]:
    folder = _cache_folder(Path(function.__code__.co_filename).parent)
    if folder is None:
        yield False
        return
    # One rank compiles while the node's others wait, and then load its result.
    with _compiling, open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        users_setting, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            yield True
        finally:
            numba.config.CACHE_DIR = users_setting


@functools.cache
def _cache_folder(package: Path) -> Path | None:
    sources = {*package.glob("*.py"), *_TRANSPORT.glob("*.py"), *_TRANSPORT.glob("native/*.py")}
    sources |= set(package.parent.glob("*/layout.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources)))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("BPCM_CACHE_DIR") or Path(home, "bpcm"))
    folder = root / f"{package.name}-{digest.hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    except OSError as error:
        logging.getLogger("bpcm").warning(
            "compiling anew at every start: %s. Set BPCM_CACHE_DIR to a writable folder.", error
        )
        return None
    return folder
