"""Pairs the rails of two nodes. Each pair of indices becomes one path between the nodes."""

from collections.abc import Sequence

from bpcm.addresses import parse_cidr
from bpcm.daemon.protocol import RailInfo


def pair_rails(
    first: Sequence[RailInfo], second: Sequence[RailInfo], same_machine: bool
) -> list[tuple[int, int]]:
    """Pairs rails by subnet. If no subnet is shared, assumes a routed fabric and pairs in order."""
    ours = {i: parse_cidr(rail.address) for i, rail in enumerate(first)}
    theirs = {j: parse_cidr(rail.address) for j, rail in enumerate(second)}
    if not same_machine:
        # An address that both nodes have, such as a container bridge's, cannot reach the other.
        private = {a.ip for a in ours.values()} & {b.ip for b in theirs.values()}
        ours, theirs = (
            {i: a for i, a in side.items() if a.ip not in private and not a.is_loopback}
            for side in (ours, theirs)
        )
    pairs: list[tuple[int, int]] = []
    for subnet in dict.fromkeys(a.network for a in ours.values()):
        pairs += _round_robin(
            [i for i, a in ours.items() if a.network == subnet],
            [j for j, b in theirs.items() if b.ip in subnet],
        )
    return pairs or _round_robin(list(ours), list(theirs))


def _round_robin(ours: list[int], theirs: list[int]) -> list[tuple[int, int]]:
    """Gives every rail a partner, reusing those of the side that has fewer."""
    count = max(len(ours), len(theirs)) if ours and theirs else 0
    return [(ours[k % len(ours)], theirs[k % len(theirs)]) for k in range(count)]


def pair_by_name(first: Sequence[str], second: Sequence[str]) -> list[tuple[int, int]]:
    """Pairs rails that have no IP address: by interface name, or in order if no name is shared."""
    alike = [(index, second.index(name)) for index, name in enumerate(first) if name in second]
    return alike or _round_robin(list(range(len(first))), list(range(len(second))))
