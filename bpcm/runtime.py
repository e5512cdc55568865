"""What all of a process's worlds share, and what a new world therefore need not set up again.

Whatever a peer can reach is not here, but belongs to the world: its shared memory, its GPU slab,
and its rails' listeners and connections. That lets a failed world cut its peers off, even one that
is stopped in the middle of a write, without disturbing any other world.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from bpcm.cuda.context import CudaContext
from bpcm.daemon.client import DaemonClient
from bpcm.engine.engine import Engine
from bpcm.ndarray import check_layout
from bpcm_transport.ucx.rail import UcxContexts


class Runtime:
    def __init__(self) -> None:
        check_layout()
        self.ucx_contexts = UcxContexts()
        self.cuda_context = functools.cache(CudaContext)
        self.daemon_client = functools.lru_cache(16)(DaemonClient)
        self._engine: Engine | None = None
        self._worlds, self._lock = 0, threading.Lock()

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """The engine runs while any world uses it, so closing the last one leaves no thread."""
        with self._lock:
            engine = self._engine = self._engine or Engine()
            self._worlds += 1
        try:
            yield engine
        finally:
            with self._lock:
                self._worlds -= 1
                if not self._worlds:
                    self._engine = None
                    engine.close()


_runtimes: dict[int, Runtime] = {}


def current_runtime() -> Runtime:
    """A forked child has none of its parent's threads, so it gets a runtime of its own."""
    return _runtimes.get(os.getpid()) or _runtimes.setdefault(os.getpid(), Runtime())


def _disown_runtimes() -> None:
    # A child must never free these, not even at exit: UCX would shut down what the parent uses.
    while _runtimes:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_runtimes.popitem()[1]))


os.register_at_fork(after_in_child=_disown_runtimes)
