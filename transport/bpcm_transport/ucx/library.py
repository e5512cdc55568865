"""Loads UCXX, and lets compiled code call the libucp that it loaded."""

import ctypes
import functools
import os
from types import ModuleType

import llvmlite.binding

from bpcm_transport.lane import TransportError
from bpcm_transport.ucx.messages import UCP_FUNCTIONS

#: UCX reads these once, as it loads.
_PROCESS_SETTINGS = {
    "UCX_DEBUG_SIGNO": "0",  # or it takes over SIGHUP
    "UCX_ERROR_SIGNALS": "",  # or it takes over SIGSEGV and others
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}


@functools.cache
def ucxx() -> ModuleType:
    before = set(os.environ)
    for name, value in _PROCESS_SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        import ucxx._lib.libucxx as binding
    except ImportError as error:
        raise TransportError(
            "a job on several nodes needs UCXX: install BPCM with its cu12 or cu13 extra, "
            f"whichever matches torch's CUDA; both work without a GPU ({error})"
        ) from error
    finally:
        # Importing UCXX sets variables that would leak into contexts and child processes.
        for name in set(os.environ) - before:
            del os.environ[name]
    for name in UCP_FUNCTIONS:
        address = ctypes.cast(getattr(libucp(), name), ctypes.c_void_p).value
        llvmlite.binding.add_symbol(name, address)
    return binding  # type: ignore[no-any-return]


@functools.cache
def libucp() -> ctypes.CDLL:
    # Opening it by path could load a second copy, which kills the process.
    return ctypes.CDLL("libucp.so.0", os.RTLD_NOLOAD)
