"""Each rank talks only to its two neighbours, and sends the least that is possible."""

from bpcm.plugin import Program, Workload, algorithm


def ring_cost(w: Workload) -> float:
    return w.flat(2 * (w.size - 1), 2 * w.nbytes * (w.size - 1) / w.size)


@algorithm("allreduce", cost=ring_cost)
def ring(p: Program) -> None:
    """Reduce-scatter, then all-gather: 2(n-1) hops."""
    order = p.ranks_from(0)
    me, n = order.index(p.rank), p.size
    left, right = order[me - 1], order[(me + 1) % n]
    chunk = p.data.split(n)
    for i in range(n - 1):
        p.send(right, chunk[(me - i) % n])
        p.recv_reduce(left, chunk[(me - i - 1) % n])
    for i in range(n - 1):
        p.send(right, chunk[(me + 1 - i) % n])
        p.recv(left, chunk[(me - i) % n])
