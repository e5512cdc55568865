"""Closes the worlds that are still open at exit, and disowns them in a forked child."""

import atexit
import ctypes
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import Protocol

from bpcm.errors import BpcmError


class Open(Protocol):
    def close(self, finish_work: bool = True) -> None: ...
    def disown(self) -> None: ...


_open_worlds: list[Open] = []


def close_at_exit(world: Open) -> Callable[[], None]:
    """Returns the function that cancels this."""
    _open_worlds.append(world)
    # Processes forked by `multiprocessing` skip atexit.
    hook = multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    atexit.unregister(_close_all)
    atexit.register(_close_all)

    def cancel() -> None:
        _open_worlds.remove(world)
        hook.cancel()

    return cancel


def _close_all() -> None:
    # In a child of `multiprocessing` this runs while the exception is still propagating.
    crashed = isinstance(sys.exception(), Exception | KeyboardInterrupt)
    crashed |= hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for world in _open_worlds[::-1]:
        try:
            world.close(finish_work=not crashed)
        except BpcmError as error:
            text = "an operation that nobody waited for has failed: %s: %s"
            logging.getLogger("bpcm").critical(text, type(error).__name__, error)
            _exit_with_an_error()


def _exit_with_an_error() -> None:
    """An exit handler cannot set the status, so this ends the process after all other handlers."""

    def end() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, end, exitpriority=-sys.maxsize)
    else:
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _disown_all() -> None:
    for world in _open_worlds:
        world.disown()
        # A child must never free it, not even at exit: UCX would shut down what the parent uses.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(world))
    _open_worlds.clear()


os.register_at_fork(after_in_child=_disown_all)
