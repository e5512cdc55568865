"""Building blocks of the algorithms. Each works on a subset of the ranks."""

from collections.abc import Sequence

from bpcm.plugin import Chunk, Parts, Program


def neighbours(p: Program, ring: Sequence[int]) -> tuple[int, int, int]:
    """Returns this rank's position in the ring, and the ranks before and after it."""
    me = ring.index(p.rank)
    return me, ring[me - 1], ring[(me + 1) % len(ring)]


def ring_reduce_scatter(p: Program, ring: Sequence[int], chunk: Parts) -> None:
    """Afterwards `ring[i]` has the sum of `chunk[i]`."""
    (me, left, right), n = neighbours(p, ring), len(ring)
    for i in range(1, n):
        p.send(right, chunk[(me - i) % n])
        p.recv_reduce(left, chunk[(me - i - 1) % n])


def ring_allgather(p: Program, ring: Sequence[int], chunk: Parts | Sequence[Chunk]) -> None:
    """`ring[i]` starts with `chunk[i]`. Afterwards every rank of the ring has every chunk."""
    (me, left, right), n = neighbours(p, ring), len(ring)
    for i in range(n - 1):
        p.send(right, chunk[(me - i) % n])
        p.recv(left, chunk[(me - i - 1) % n])


def ring_allreduce(p: Program, ring: Sequence[int], data: Chunk) -> None:
    chunk = data.split(len(ring))
    ring_reduce_scatter(p, ring, chunk)
    ring_allgather(p, ring, chunk)


def others(p: Program, members: Sequence[int]) -> list[int]:
    """Returns the other members, starting after this rank, so that no peer becomes a hot spot."""
    me = members.index(p.rank)
    return [*members[me + 1 :], *members[:me]]


def reduce_to_owners(p: Program, members: Sequence[int], owned: dict[int, Chunk]) -> None:
    """Each member that owns a chunk gets its sum, straight from all the others."""
    for peer in others(p, members):
        if peer in owned:
            p.send(peer, owned[peer])
    for peer in reversed(others(p, members)) if p.rank in owned else ():
        p.recv_reduce(peer, owned[p.rank])


def broadcast_from_owners(p: Program, members: Sequence[int], owned: dict[int, Chunk]) -> None:
    for peer in others(p, members) if p.rank in owned else ():
        p.send(peer, owned[p.rank])
    for peer in reversed(others(p, members)):
        if peer in owned:
            p.recv(peer, owned[peer])


def shards(owners: Sequence[int], data: Chunk) -> dict[int, Chunk]:
    chunk = data.split(len(owners))
    return {owner: chunk[i] for i, owner in enumerate(owners)}


def sharded_allreduce(p: Program, owners: Sequence[int]) -> None:
    owned = shards(owners, p.data)
    reduce_to_owners(p, range(p.size), owned)
    broadcast_from_owners(p, range(p.size), owned)


def tree_reduce(
    p: Program, parent: int | None, children: Sequence[int], data: Chunk, total: Chunk
) -> None:
    """Reduces towards the root. `total` receives this subtree's sum, and may be `data`."""
    for child in children:
        p.recv_reduce(child, total, data)
        data = total
    if parent is not None:
        p.send(parent, data)


def tree_broadcast(p: Program, parent: int | None, children: Sequence[int], data: Chunk) -> None:
    if parent is not None:
        p.recv(parent, data)
    for child in children:
        p.send(child, data)
