"""Every rank talks to every other: the fewest hops, for small messages and for one node."""

from bpcm.plugin import Program, Workload, algorithm


def one_shot_cost(w: Workload) -> float:
    others = w.size - 1
    copies = w.local.time(0, 2 * w.nbytes)
    return w.flat(1, others * w.nbytes, others, w.all_to_all_crossing) + copies


@algorithm("allreduce", cost=one_shot_cost)
def one_shot(p: Program) -> None:
    """Each rank gets all the data and adds it up in the order of the ranks: one hop."""
    for distance in range(1, p.size):
        p.send((p.rank + distance) % p.size, p.data)
    total = p.scratch(p.data)
    # The first two may be added in either order, so ranks 0 and 1 both start from their own.
    so_far = p.data if p.rank < 2 else None
    for peer in range(p.size):
        if peer != p.rank and so_far:
            p.recv_reduce(peer, total, so_far)
            so_far = total
        elif peer != p.rank:
            p.recv(peer, total)
            so_far = total
        elif peer >= 2:
            p.reduce(total, p.data)
    if p.size > 1:
        p.copy(p.data, total)


def direct_cost(w: Workload) -> float:
    others = w.size - 1
    return w.flat(2, 2 * w.nbytes * others / w.size, 2 * (others - 1), w.all_to_all_crossing)


@algorithm("allreduce", cost=direct_cost)
def direct(p: Program) -> None:
    """Each rank adds up one part for all, then hands it out: two hops."""
    chunk = p.data.split(p.size)
    after = [(p.rank + distance) % p.size for distance in range(1, p.size)]
    for peer in after:
        p.send(peer, chunk[peer])
    for peer in reversed(after):
        p.recv_reduce(peer, chunk[p.rank])
    for peer in after:
        p.send(peer, chunk[p.rank])
    for peer in reversed(after):
        p.recv(peer, chunk[peer])
