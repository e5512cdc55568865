"""Allreduces in which ranks pair up at distances 1, 2, 4 and so on, for log2(n) rounds.

If n is not a power of two, each extra rank gives its data to a neighbour, and gets the result back.
"""

import math
from collections.abc import Callable

from bpcm.plugin import Program, Workload, algorithm


def folding_cost(w: Workload) -> float:
    return 0 if w.size.bit_count() == 1 else w.flat(2, 2 * w.nbytes)


def halving_cost(w: Workload) -> float:
    nbytes = 2 * w.nbytes * (w.size - 1) / w.size
    return w.flat(2 * int(math.log2(w.size)), nbytes, 0, w.all_to_all_crossing) + folding_cost(w)


def doubling_cost(w: Workload) -> float:
    rounds = int(math.log2(w.size))
    exchanges = w.flat(rounds, rounds * w.nbytes, 0, w.all_to_all_crossing)
    return exchanges + w.local.time(0, 2 * rounds * w.nbytes) + folding_cost(w)


def among_a_power_of_two(p: Program, body: Callable[[int, list[int]], None]) -> None:
    """Calls `body(position, partner of each round)` on the ranks that take part."""
    order, count = p.ranks_from(0), 1 << p.size.bit_length() - 1
    paired = 2 * (p.size - count)
    core, place = order[0:paired:2] + order[paired:], order.index(p.rank)
    if p.rank not in core:
        p.send(order[place - 1], p.data)
        return p.recv(order[place - 1], p.data)
    if place < paired:
        p.recv_reduce(order[place + 1], p.data)
    me = core.index(p.rank)
    body(me, [core[me ^ 1 << bit] for bit in range(count.bit_length() - 1)])
    return p.send(order[place + 1], p.data) if place < paired else None


@algorithm("allreduce", cost=halving_cost)
def halving_doubling(p: Program) -> None:
    """Rabenseifner's: reduce-scatter by recursive halving, allgather by recursive doubling."""
    chunk = p.data.split(1 << p.size.bit_length() - 1)

    def body(me: int, partners: list[int]) -> None:
        low, high, rounds = 0, len(chunk), []
        for bit, partner in enumerate(partners):
            halves = [(low, (low + high) // 2), ((low + high) // 2, high)]
            (low, high), given = halves[::-1] if me >> bit & 1 else halves
            rounds.append((partner, chunk[low:high], chunk[given[0] : given[1]]))
        for partner, ours, theirs in rounds:
            p.send(partner, theirs)
            p.recv_reduce(partner, ours)
        for partner, ours, theirs in reversed(rounds):
            p.send(partner, ours)
            p.recv(partner, theirs)

    among_a_power_of_two(p, body)


@algorithm("allreduce", cost=doubling_cost)
def recursive_doubling(p: Program) -> None:
    """Partners exchange the whole array: half the hops of halving-doubling, for small messages."""

    def body(_: int, partners: list[int]) -> None:
        theirs = p.scratch(p.data)
        for partner in partners:
            p.send(partner, p.data)
            p.recv(partner, theirs)
            p.reduce(p.data, theirs)

    among_a_power_of_two(p, body)
