"""The communicator that goes with a process group."""

import threading
import weakref
from typing import Any

import torch.distributed as dist

from bpcm.communicator import Communicator
from bpcm.control.rendezvous import StoreRendezvous
from bpcm.errors import StartupError
from bpcm.startup import join
from bpcm.torch.backend import BpcmGroup

#: Models over one process group share its communicator, as they would the group itself.
_shared: "weakref.WeakKeyDictionary[Any, Communicator]" = weakref.WeakKeyDictionary()


def communicator_for(group: dist.ProcessGroup | None, settings: dict[str, Any]) -> Communicator:
    if not dist.is_initialized():
        raise StartupError("call torch.distributed.init_process_group before registering the hook")
    group = group or dist.group.WORLD
    assert group
    if isinstance(group, BpcmGroup) and not settings:
        return group.comm
    if not settings and group in _shared and not _shared[group].closed:
        return _shared[group]
    comm = join(StoreRendezvous(group.get_group_store(), group.rank(), group.size()), **settings)
    if not settings:
        _shared[group] = comm
    # Garbage collection may run on a thread that closing has to wait for.
    weakref.finalize(group, threading.Thread(target=comm.close).start).atexit = False
    return comm
