"""Sends DistributedDataParallel's gradients over BPCM, whatever its process group.

DDP inspects the hook's annotations, so this module must not postpone them.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bpcm.communicator import Communicator
from bpcm.engine.work import Work
from bpcm.errors import ArgumentError
from bpcm.job.submitter import IN_STEP
from bpcm.torch import internals, ordering, profiling
from bpcm.torch.futures import WorkFuture
from bpcm.torch.joining import communicator_for
from bpcm.torch.pipeline import Pair, Pipeline, pairs_of
from bpcm.torch.sparse import allreduce_sparse
from bpcm.tuning.choice import require_codec


class HookState:
    """All ranks of the process group must make one together.

    `settings` are those of `bpcm.init`. To use a communicator of your own, pass it as `comm`.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        comm: Communicator | None = None,
        codec: str | None = None,
        **settings: Any,
    ) -> None:
        self.comm, self.codec = comm or communicator_for(process_group, settings), codec
        require_codec(codec or "none", ArgumentError)
        self.pipeline: Pipeline | None = None
        self.in_flight: list[tuple[Work, list[Pair]]] = []
        #: By bucket: its parameters' ids, and what a codec's rounding has lost of their gradients.
        self._residuals: dict[int, tuple[list[int], torch.Tensor | None]] = {}

    def residual_for(self, bucket: dist.GradBucket) -> torch.Tensor | None:
        members, gradients = [*map(id, bucket.parameters())], bucket.buffer()
        if self._residuals.get(bucket.index(), (None,))[0] != members:  # DDP has rebuilt them
            wanted = self.comm.wants_residual(gradients, self.codec)
            self._residuals[bucket.index()] = (
                members,
                torch.zeros_like(gradients) if wanted else None,
            )
        return self._residuals[bucket.index()][1]

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that is saved or copied loses its hook, but would try to take this along.
        return type(None), ()


def register(
    ddp: DistributedDataParallel, optimizer: torch.optim.Optimizer | None = None, **settings: Any
) -> HookState:
    """Average this model's gradients over BPCM from now on.

    An `optimizer` is stepped on each bucket as it arrives, before `backward()` returns.
    """
    if not isinstance(ddp, DistributedDataParallel):
        raise ArgumentError(f"expected a DistributedDataParallel, not {type(ddp).__name__}")
    pipeline = Pipeline(ddp, optimizer) if optimizer else None
    state = HookState(ddp.process_group, **settings)
    state.pipeline = pipeline
    ddp.register_comm_hook(state, allreduce_hook)
    return state


@internals.untraced
def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    gradients, comm, work = bucket.buffer(), state.comm, None
    ordering.wait(comm)
    if gradients.is_sparse:
        allreduce_sparse(comm, gradients, "avg")
    else:
        _share_with_local_peers(comm, gradients)
        how = {"async_op": IN_STEP, "codec": state.codec, "residual": state.residual_for(bucket)}
        work = profiling.start("allreduce", comm.allreduce, gradients, "avg", **how)
        # Under `join`, a rank whose data has run out gets here without a backward pass.
        steps = state.pipeline and internals.in_backward()
        state.in_flight.append((work, pairs_of(bucket) if steps else []))
    future = WorkFuture(work, gradients, gradients.device, comm)
    if bucket.is_last():
        # DDP would wait next anyway, but its wait ignores Ctrl-C and hides the error's type.
        in_flight, state.in_flight = state.in_flight, []
        for each, pairs in in_flight:
            each.wait()
            if state.pipeline and pairs:
                state.pipeline.step(pairs)
        comm.tuner.end_step()
    return future


def _share_with_local_peers(comm: Communicator, gradients: torch.Tensor) -> None:
    """Move a bucket, once, to where peers read it without a copy. DDP's views of it follow."""
    storage = gradients.untyped_storage()
    if comm.would_copy(gradients) and internals.CAN_SWAP_MEMORY:
        shared = comm.empty(storage.nbytes(), torch.uint8).untyped_storage()
        shared.copy_(storage)
        internals.swap_memory(storage, shared)
