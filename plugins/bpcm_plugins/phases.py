"""Halves of an allreduce, for algorithms to put together. Each works among some of the ranks."""

from collections.abc import Sequence

from bpcm.plugin import Chunk, Parts, Program


def neighbours(p: Program, ring: Sequence[int]) -> tuple[int, int, int]:
    """This rank's position, and the ranks before and after it."""
    me = ring.index(p.rank)
    return me, ring[me - 1], ring[(me + 1) % len(ring)]


def ring_reduce_scatter(p: Program, ring: Sequence[int], chunk: Parts) -> None:
    """Afterwards `ring[i]` has the sum of `chunk[i]`."""
    (me, left, right), n = neighbours(p, ring), len(ring)
    for i in range(1, n):
        p.send(right, chunk[(me - i) % n])
        p.recv_reduce(left, chunk[(me - i - 1) % n])


def ring_allgather(p: Program, ring: Sequence[int], chunk: Parts | Sequence[Chunk]) -> None:
    """`ring[i]` has `chunk[i]`, and afterwards all have all."""
    (me, left, right), n = neighbours(p, ring), len(ring)
    for i in range(n - 1):
        p.send(right, chunk[(me - i) % n])
        p.recv(left, chunk[(me - i - 1) % n])


def ring_allreduce(p: Program, ring: Sequence[int], data: Chunk) -> None:
    chunk = data.split(len(ring))
    ring_reduce_scatter(p, ring, chunk)
    ring_allgather(p, ring, chunk)


def others(p: Program, members: Sequence[int]) -> list[int]:
    """The other members, starting after this rank, so that not all turn to the same one first."""
    me = members.index(p.rank)
    return [*members[me + 1 :], *members[:me]]


def reduce_to_owners(p: Program, members: Sequence[int], owned: dict[int, Chunk]) -> None:
    """Each member that owns a chunk gets its sum, straight from all the others."""
    for peer in others(p, members):
        if peer in owned:
            p.send(peer, owned[peer])
    for peer in reversed(others(p, members)) if p.rank in owned else ():
        p.recv_reduce(peer, owned[p.rank])


def spread_from_owners(p: Program, members: Sequence[int], owned: dict[int, Chunk]) -> None:
    for peer in others(p, members) if p.rank in owned else ():
        p.send(peer, owned[p.rank])
    for peer in reversed(others(p, members)):
        if peer in owned:
            p.recv(peer, owned[peer])


def shares(owners: Sequence[int], data: Chunk) -> dict[int, Chunk]:
    chunk = data.split(len(owners))
    return {owner: chunk[i] for i, owner in enumerate(owners)}


def gather_up(
    p: Program, parent: int | None, children: Sequence[int], data: Chunk, total: Chunk
) -> None:
    """Add up along a tree. `total` takes the partial sum; it may be `data`."""
    for child in children:
        p.recv_reduce(child, total, data)
        data = total
    if parent is not None:
        p.send(parent, data)


def hand_down(p: Program, parent: int | None, children: Sequence[int], data: Chunk) -> None:
    if parent is not None:
        p.recv(parent, data)
    for child in children:
        p.send(child, data)
