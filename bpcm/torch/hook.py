"""Sends DistributedDataParallel's gradients over BPCM, whatever its process group.

DDP inspects the hook's annotations, so this module must not postpone them.
"""

import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bpcm.communicator import Communicator
from bpcm.control.rendezvous import StoreRendezvous
from bpcm.engine.work import Work
from bpcm.errors import ArgumentError, StartupError
from bpcm.startup import join
from bpcm.torch import profiling
from bpcm.torch.backend import BpcmGroup
from bpcm.torch.futures import Completion
from bpcm.torch.sparse import allreduce_sparse

#: Models over one process group share its communicator, as they would the group itself.
_shared: "weakref.WeakKeyDictionary[Any, Communicator]" = weakref.WeakKeyDictionary()


class HookState:
    """All ranks of the process group must make one together.

    `settings` are those of `bpcm.init`. To use a communicator of your own, pass it as `comm`.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        comm: Communicator | None = None,
        **settings: Any,
    ) -> None:
        self.comm = comm or _communicator_for(process_group, settings)
        self.in_flight: list[Work] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that is saved or copied loses its hook, but would try to take this along.
        return type(None), ()


def register(ddp: DistributedDataParallel, **settings: Any) -> HookState:
    """Average this model's gradients over BPCM from now on."""
    if not isinstance(ddp, DistributedDataParallel):
        raise ArgumentError(f"expected a DistributedDataParallel, not {type(ddp).__name__}")
    state = HookState(ddp.process_group, **settings)
    ddp.register_comm_hook(state, allreduce_hook)
    return state


def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    gradients = bucket.buffer()
    work = None
    if gradients.is_sparse:
        allreduce_sparse(state.comm, gradients, "avg")
    else:
        _share_with_local_peers(state.comm, gradients)
        work = profiling.start("allreduce", state.comm.allreduce, gradients, "avg")
        state.in_flight.append(work)
    future = Completion(work, gradients, gradients.device, may_block=False).future
    if bucket.is_last():
        # DDP would wait next anyway, but its wait ignores Ctrl-C and hides the error's type.
        in_flight, state.in_flight = state.in_flight, []
        for each in in_flight:
            each.wait()
    return future


def _share_with_local_peers(comm: Communicator, gradients: torch.Tensor) -> None:
    """Move a bucket, once, to where peers read it without a copy. DDP's views of it follow."""
    storage = gradients.untyped_storage()
    if comm.would_copy(gradients) and hasattr(storage, "_swap_data_ptr_"):
        shared = comm.empty(storage.nbytes(), torch.uint8).untyped_storage()
        shared.copy_(storage)
        storage._swap_data_ptr_(shared)


def _communicator_for(group: dist.ProcessGroup | None, settings: dict[str, Any]) -> Communicator:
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
