"""Pipelined chains: the data passes through the ranks in a line, and crosses each hop once."""

from bpcm.plugin import Program, Workload, algorithm
from bpcm_plugins.phases import tree_broadcast, tree_reduce


def chain_cost(w: Workload) -> float:
    """Each further hop adds the time to send one segment."""
    return w.flat(w.size - 1, w.nbytes + (w.size - 2) * min(w.nbytes, 256 * 1024))


def chain(p: Program) -> tuple[int | None, list[int]]:
    """Returns this rank's parent and children, in a chain that starts at the root."""
    order = p.ranks_from(p.root)
    me = order.index(p.rank)
    return order[me - 1] if me else None, order[me + 1 : me + 2]


@algorithm("broadcast", name="chain", cost=chain_cost)
@algorithm("message", name="direct", cost=chain_cost)
def broadcast(p: Program) -> None:
    tree_broadcast(p, *chain(p), p.data)


@algorithm("reduce", name="chain", cost=chain_cost)
def reduce(p: Program) -> None:
    tree_reduce(p, *chain(p), p.data, p.data if p.rank == p.root else p.scratch(p.data))
