"""Allreduces in which a rank's role depends on its node or its position in a grid."""

import math

from bpcm.plugin import Program, Workload, algorithm
from bpcm_plugins import phases


def hierarchical_cost(w: Workload) -> float | None:
    if not 1 < w.nodes < w.size:
        return None
    within = w.local.time(2, 2 * w.nbytes, 2 * w.per_node)
    return within + w.network.time(2 * (w.nodes - 1), 2 * w.nbytes * (w.nodes - 1) / w.nodes)


@algorithm("allreduce", cost=hierarchical_cost)
def hierarchical(p: Program) -> None:
    """A reduce-scatter within each node, a ring across nodes for each shard, then an allgather."""
    width = min(map(len, p.nodes))
    p.data.split(width * len(p.nodes))  # ranks that own no shard must split as finely as the rest
    owned = phases.shards(p.local_ranks[:width], p.data)
    phases.reduce_to_owners(p, p.local_ranks, owned)
    if p.rank in owned:
        place = p.local_ranks.index(p.rank)
        phases.ring_allreduce(p, [node[place] for node in p.nodes], owned[p.rank])
    phases.broadcast_from_owners(p, p.local_ranks, owned)


def row_length(size: int) -> int:
    return next(size // rows for rows in range(math.isqrt(size), 0, -1) if size % rows == 0)


def torus_cost(w: Workload) -> float:
    columns = row_length(w.size)
    rows = w.size // columns
    along = w.flat(2 * (columns - 1), 2 * w.nbytes * (columns - 1) / columns)
    return along + w.flat(2 * (rows - 1), 2 * w.nbytes * (rows - 1) / w.size, 0, w.per_node)


@algorithm("allreduce", cost=lambda w: torus_cost(w) if row_length(w.size) < w.size else None)
def torus(p: Program) -> None:
    """Rings along a grid's rows and columns: a ring's traffic, in about 4 sqrt(n) hops."""
    order, columns = p.ranks_from(0), row_length(p.size)
    y, x = divmod(order.index(p.rank), columns)
    row, chunk = order[y * columns : (y + 1) * columns], p.data.split(columns)
    phases.ring_reduce_scatter(p, row, chunk)
    phases.ring_allreduce(p, order[x::columns], chunk[x])
    phases.ring_allgather(p, row, chunk)


@algorithm("allreduce")
def parameter_server(p: Program) -> None:
    """The first rank of each node serves a shard. All ranks push to it, and pull the sum."""
    phases.sharded_allreduce(p, [node[0] for node in p.nodes])
