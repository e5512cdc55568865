"""Loads UCXX, and lets compiled code call the libucp that it loaded."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace

import llvmlite.binding

from bpcm_transport.lane import TransportError
from bpcm_transport.ucx import messages

#: UCX reads these once, as it loads.
_PROCESS_SETTINGS = {
    "UCX_DEBUG_SIGNO": "0",  # or it takes over SIGHUP
    "UCX_ERROR_SIGNALS": "",  # or it takes over SIGSEGV and others
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_LEVEL": "fatal",  # it would log every probe of a dead rail; BPCM reports that once
}


def prefer(folder: Path) -> None:
    """Use the UCX in this folder in place of PyPI's, unless one is loaded already."""
    if "ucxx" not in sys.modules:
        with _process_settings():
            ctypes.CDLL(str(folder / "libucp.so.0"))
        # UCXX would use this package to load PyPI's UCX too, and two copies kill the process.
        sys.modules["libucx"] = SimpleNamespace(load_library=list)  # type: ignore[assignment]


def has_rdma() -> bool:
    ucxx()
    maps = Path("/proc/self/maps").read_text()
    folder = Path(re.findall(r"(/.*libucp\.so.*)", maps)[0]).parent
    return (folder / "ucx/libuct_ib.so.0").exists()


@contextmanager
def _process_settings() -> Iterator[None]:
    """Set them only while UCX loads, or they and UCXX's own would reach contexts and children."""
    before = set(os.environ)
    for name, value in _PROCESS_SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        yield
    finally:
        for name in set(os.environ) - before:
            del os.environ[name]


@functools.cache
def ucxx() -> ModuleType:
    try:
        with _process_settings():
            import ucxx._lib.libucxx as binding
    except ImportError as error:
        raise TransportError(
            "a job on several nodes needs UCXX: install BPCM with its cu12 or cu13 extra, "
            f"whichever matches torch's CUDA; both work without a GPU ({error})"
        ) from error
    for function in vars(messages).values():
        if (name := getattr(function, "symbol", "")).startswith("ucp_"):  # set by `external`
            address = ctypes.cast(getattr(libucp(), name), ctypes.c_void_p).value
            llvmlite.binding.add_symbol(name, address)
    return binding  # type: ignore[no-any-return]


@functools.cache
def libucp() -> ctypes.CDLL:
    # Opening it by path could load a second copy, which kills the process.
    return ctypes.CDLL("libucp.so.0", os.RTLD_NOLOAD)
