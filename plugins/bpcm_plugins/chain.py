"""The data passes through the ranks in a line, so every link carries it once."""

from bpcm.plugin import Program, Workload, algorithm
from bpcm_plugins.phases import gather_up, hand_down


def chain_cost(w: Workload) -> float:
    """Each hop holds a segment up for as long as it takes to send."""
    return w.flat(w.size - 1, w.nbytes + (w.size - 2) * min(w.nbytes, 256 * 1024))


def links(p: Program) -> tuple[int | None, list[int]]:
    order = p.ranks_from(p.root)
    me = order.index(p.rank)
    return order[me - 1] if me else None, order[me + 1 : me + 2]


@algorithm("broadcast", name="chain", cost=chain_cost)
@algorithm("message", name="direct", cost=chain_cost)
def broadcast(p: Program) -> None:
    hand_down(p, *links(p), p.data)


@algorithm("reduce", name="chain", cost=chain_cost)
def reduce(p: Program) -> None:
    gather_up(p, *links(p), p.data, p.data if p.rank == p.root else p.scratch(p.data))
