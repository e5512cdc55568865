"""Every rank talks to every other: the fewest hops, for small messages and for one node."""

from bpcm.plugin import Program, Workload, algorithm
from bpcm_plugins.phases import hand_down, others, reduce_to_owners, shares, spread_from_owners


def exchange_cost(w: Workload) -> float:
    """Of sending a block to every other rank."""
    return w.flat(1, (w.size - 1) * w.nbytes, w.size - 2, w.all_to_all_crossing)


def star_cost(w: Workload) -> float:
    """Local peers all read the root's segment while it is in the cache."""
    return w.flat(1, w.nbytes * (1 if w.nodes == 1 else w.size - 1), w.size - 2)


def two_shot_cost(w: Workload) -> float:
    return 2 * exchange_cost(Workload(w.layout, w.nbytes // w.size))


@algorithm("allreduce", cost=lambda w: exchange_cost(w) + w.local.time(0, w.nbytes))
def one_shot(p: Program) -> None:
    """Each rank gets all the data and adds it up in the order of the ranks: one hop."""
    for peer in others(p, range(p.size)):
        p.send(peer, p.data)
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


@algorithm("allreduce", name="direct", cost=two_shot_cost)
def allreduce(p: Program) -> None:
    """Each rank adds up one part for all, then hands it out: two hops."""
    everyone = range(p.size)
    owned = shares(everyone, p.data)
    reduce_to_owners(p, everyone, owned)
    spread_from_owners(p, everyone, owned)


@algorithm("broadcast", name="direct", cost=star_cost)
def broadcast(p: Program) -> None:
    is_root = p.rank == p.root
    hand_down(p, None if is_root else p.root, others(p, range(p.size)) * is_root, p.data)


@algorithm("allgather", name="direct", cost=exchange_cost)
def allgather(p: Program) -> None:
    block = p.output.split(p.size)
    for peer in others(p, range(p.size)):
        p.send(peer, p.input)
        p.recv(peer, block[peer])
    p.copy(block[p.rank], p.input)


@algorithm("reduce_scatter", name="direct", cost=exchange_cost)
def reduce_scatter(p: Program) -> None:
    block = p.input.split(p.size)
    so_far = block[p.rank]
    for peer in others(p, range(p.size)):
        p.send(peer, block[peer])
    for peer in reversed(others(p, range(p.size))):
        p.recv_reduce(peer, p.output, so_far)
        so_far = p.output
    if p.size == 1:
        p.copy(p.output, so_far)


@algorithm("alltoall", name="direct", cost=exchange_cost)
def alltoall(p: Program) -> None:
    outgoing, incoming = p.input.split(p.size), p.output.split(p.size)
    for peer in others(p, range(p.size)):
        p.send(peer, outgoing[peer])
        p.recv(peer, incoming[peer])
    p.copy(incoming[p.rank], outgoing[p.rank])


@algorithm("gather", name="direct", cost=star_cost)
def gather(p: Program) -> None:
    if p.rank != p.root:
        return p.send(p.root, p.input)
    block = p.output.split(p.size)
    for peer in others(p, range(p.size)):
        p.recv(peer, block[peer])
    return p.copy(block[p.rank], p.input)


@algorithm("scatter", name="direct", cost=star_cost)
def scatter(p: Program) -> None:
    if p.rank != p.root:
        return p.recv(p.root, p.output)
    block = p.input.split(p.size)
    for peer in others(p, range(p.size)):
        p.send(peer, block[peer])
    return p.copy(p.output, block[p.rank])
