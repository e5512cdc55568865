"""Sparse allreduce: every rank gathers all ranks' entries, and sums them in the same order."""

import torch

from bpcm.communicator import Communicator
from bpcm.errors import ArgumentError, MismatchError
from bpcm_transport.native.float_mode import default_float_mode


def allreduce_sparse(comm: Communicator, x: torch.Tensor, op: str) -> None:
    if op not in ("sum", "avg"):
        raise ArgumentError(f"a sparse tensor can be reduced with sum or avg, not {op}")
    ours = (x.detach() / comm.size if op == "avg" else x.detach()).coalesce()
    layout = torch.tensor([len(ours.values()), ours.sparse_dim(), *ours.shape])
    layouts = layout.new_empty(comm.size, len(layout))
    comm.allgather(layouts, layout)
    for rank, theirs in enumerate(layouts.tolist()):
        if theirs[1:] != layout.tolist()[1:]:
            raise MismatchError(
                f"rank {rank} has a sparse tensor of shape {theirs[2:]} with {theirs[1]} sparse "
                f"dimensions, but rank {comm.rank} has {list(ours.shape)} with {ours.sparse_dim()}"
            )
    counts = layouts[:, 0].tolist()

    def allgather_rows(rows: torch.Tensor) -> torch.Tensor:
        gathered = rows.new_empty(sum(counts), *rows.shape[1:])
        comm.alltoallv(gathered.split(counts), [rows.contiguous()] * comm.size)
        return gathered

    indices, values = allgather_rows(ours.indices().T).T, allgather_rows(ours.values())
    total = torch.sparse_coo_tensor(indices, values, ours.shape, check_invariants=True)
    with torch.no_grad(), default_float_mode():
        x.copy_(total.coalesce())
