"""Every rank talks to every other: the fewest hops, for small messages and for one node."""

from bpcm.plugin import Program, Workload, algorithm
from bpcm_plugins.phases import others, sharded_allreduce, tree_broadcast, tree_reduce


def exchange_cost(w: Workload) -> float:
    """The time for every rank to send a block to every other rank."""
    return w.flat(1, (w.size - 1) * w.nbytes, w.size - 2, w.all_to_all_crossing)


def star_cost(w: Workload) -> float:
    """On one node the data counts once, as all peers read the root's segment from the cache."""
    return w.flat(1, w.nbytes * (1 if w.nodes == 1 else w.size - 1), w.size - 2)


def two_shot_cost(w: Workload) -> float:
    return 2 * exchange_cost(Workload(w.layout, w.nbytes // w.size))


@algorithm("allreduce", cost=lambda w: exchange_cost(w) + w.local.time(0, w.nbytes))
def one_shot(p: Program) -> None:
    """Each rank receives all the data, and sums it in rank order: one hop."""
    for peer in others(p, range(p.size)):
        p.send(peer, p.data)
    total = p.scratch(p.data)
    # The first addition is commutative, so ranks 0 and 1 can both start from their own data.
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
    """Each rank reduces one shard, and sends the result to all others: two hops."""
    sharded_allreduce(p, range(p.size))


@algorithm("broadcast", name="direct", cost=star_cost)
def broadcast(p: Program) -> None:
    is_root = p.rank == p.root
    tree_broadcast(p, None if is_root else p.root, others(p, range(p.size)) * is_root, p.data)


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
    for peer in others(p, range(p.size)):
        p.send(peer, block[peer])
    tree_reduce(p, None, others(p, range(p.size))[::-1], block[p.rank], p.output)
    if p.size == 1:
        p.copy(p.output, p.input)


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
