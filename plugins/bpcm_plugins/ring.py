"""Rings: each rank talks only to its two neighbours, and sends the minimum number of bytes."""

from bpcm.plugin import Program, Workload, algorithm
from bpcm_plugins.phases import neighbours, ring_allgather, ring_allreduce


def allreduce_cost(w: Workload) -> float:
    return w.flat(2 * (w.size - 1), 2 * w.nbytes * (w.size - 1) / w.size)


def one_round_cost(w: Workload) -> float:
    return w.flat(w.size - 1, w.nbytes * (w.size - 1))


@algorithm("allreduce", name="ring", cost=allreduce_cost)
def allreduce(p: Program) -> None:
    """Reduce-scatter, then allgather: 2(n-1) hops."""
    ring_allreduce(p, p.ranks_from(0), p.data)


@algorithm("allgather", name="ring", cost=one_round_cost)
def allgather(p: Program) -> None:
    ring, block = p.ranks_from(0), p.output.split(p.size)
    p.copy(block[p.rank], p.input)
    ring_allgather(p, ring, [block[rank] for rank in ring])


@algorithm("reduce_scatter", name="ring", cost=one_round_cost)
def reduce_scatter(p: Program) -> None:
    """The input is read-only, so partial sums alternate between two scratch chunks."""
    ring, block, n = p.ranks_from(0), p.input.split(p.size), p.size
    me, left, right = neighbours(p, ring)
    spare = [p.scratch(p.output) for _ in range(min(n - 2, 2))]
    outgoing = block[left]
    for i in range(1, n):
        p.send(right, outgoing)
        outgoing = p.output if i == n - 1 else spare[i % len(spare)]
        p.recv_reduce(left, outgoing, block[ring[(me - i - 1) % n]])
    if n == 1:
        p.copy(p.output, p.input)
