"""Finds or creates the communicator that the hook and the averager use for a process group."""

import logging
import threading
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from bpcm.communicator import Communicator
from bpcm.control.rendezvous import StoreRendezvous
from bpcm.errors import StartupError
from bpcm.startup import join
from bpcm.torch.backend import BpcmGroup

#: Models that share a process group also share one communicator, unless they have own settings.
_shared: "weakref.WeakKeyDictionary[Any, Communicator]" = weakref.WeakKeyDictionary()


def communicator_for(group: dist.ProcessGroup | None, settings: dict[str, Any]) -> Communicator:
    group = group or dist.group.WORLD
    if not group:
        raise StartupError("call torch.distributed.init_process_group before registering the hook")
    if isinstance(group, BpcmGroup) and not settings:
        return group.comm
    if not settings and group in _shared and not _shared[group].closed:
        return _shared[group]
    comm = join(StoreRendezvous(group.get_group_store(), group.rank(), group.size()), **settings)
    if not settings:
        _shared[group] = comm
    weakref.finalize(group, _close_in_the_background, comm).atexit = False
    return comm


def _close_in_the_background(comm: Communicator) -> None:
    """Closing joins BPCM's threads, and the garbage collector may call this on one of them."""

    def close() -> None:
        try:
            comm.close()
        except Exception:
            logging.getLogger("bpcm").exception("closing a process group's communicator failed")

    with suppress(RuntimeError):  # if no thread can start, the communicator is closed at exit
        threading.Thread(target=close, name="bpcm-close").start()
