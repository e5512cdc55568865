"""The data passes through the ranks in a line, so every link carries it once."""

from bpcm.plugin import Program, Workload, algorithm


def chain_cost(w: Workload) -> float:
    return w.flat(w.size - 1, w.nbytes)


@algorithm("broadcast", cost=chain_cost)
def chain(p: Program) -> None:
    order = p.ranks_from(p.root)
    me = order.index(p.rank)
    if me > 0:
        p.recv(order[me - 1], p.data)
    if me < p.size - 1:
        p.send(order[me + 1], p.data)
