"""Trees reach n ranks in log2(n) hops."""

import math

from bpcm.plugin import Program, Workload, algorithm
from bpcm_plugins.phases import tree_broadcast, tree_reduce

Family = tuple[int | None, list[int]]  # a rank's parent (None at the root) and its children


def binomial(p: Program) -> Family:
    """Returns this rank's place in a binomial tree. Children with larger subtrees come first."""
    order = p.ranks_from(p.root)
    me = order.index(p.rank)
    reach = me & -me or 2 * p.size  # the lowest set bit: the distance to the parent
    steps = [1 << bit for bit in reversed(range(p.size.bit_length()))]
    children = [order[me + step] for step in steps if step < reach and me + step < p.size]
    return order[me - reach] if me else None, children


def binomial_cost(w: Workload) -> float:
    rounds = math.ceil(math.log2(w.size))
    return w.flat(rounds, rounds * w.nbytes)


@algorithm("broadcast", name="binomial_tree", cost=binomial_cost)
def broadcast(p: Program) -> None:
    tree_broadcast(p, *binomial(p), p.data)


@algorithm("reduce", name="binomial_tree", cost=binomial_cost)
def reduce(p: Program) -> None:
    parent, children = binomial(p)
    tree_reduce(p, parent, children[::-1], p.data, p.data if parent is None else p.scratch(p.data))


def binary(order: list[int], rank: int) -> Family:
    """Returns the rank's place in a binary search tree over `order`, with leaves at even places."""
    me, parent, low, high = order.index(rank), None, 0, len(order)

    def top(low: int, high: int) -> int:
        return low + (1 << (high - low).bit_length() - 1) - 1

    while (node := top(low, high)) != me:
        parent, (low, high) = order[node], (low, node) if me < node else (node + 1, high)
    return parent, [order[top(a, b)] for a, b in ((low, me), (me + 1, high)) if a < b]


def double_tree_cost(w: Workload) -> float:
    hops = 2 * math.ceil(math.log2(w.size))
    filling = hops * min(w.nbytes / 2, 256 * 1024)
    return w.flat(hops, 2 * w.nbytes + filling, hops, min(w.per_node, 2))


@algorithm("allreduce", cost=double_tree_cost)
def double_binary_tree(p: Program) -> None:
    """As in NCCL, each half has its own tree, and one tree's leaves are the other's parents."""
    order, half = p.ranks_from(0), p.data.split(2)
    trees = [binary(order, p.rank), binary(order[1:] + order[:1], p.rank)]
    for i, family in enumerate(trees):
        tree_reduce(p, *family, half[i], half[i])
    for i, family in enumerate(trees):
        tree_broadcast(p, *family, half[i])
