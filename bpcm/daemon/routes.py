"""Decides which of one node's rails talks to which of another's."""

import ipaddress
from collections.abc import Sequence

from bpcm.daemon.protocol import RailInfo

Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


def pair_rails(
    first: Sequence[RailInfo], second: Sequence[RailInfo], same_machine: bool
) -> list[tuple[int, int]]:
    """Within each subnet, every rail gets a partner.

    Nodes that share no subnet are taken to be on a routed fabric, and paired in order.
    """
    ours, theirs = _addresses(first), _addresses(second)
    if not same_machine:
        # An address that both have is private to each, like that of a container bridge.
        private = {a.ip for a in ours.values()} & {b.ip for b in theirs.values()}
        ours, theirs = (
            {i: a for i, a in side.items() if a.ip not in private and not a.is_loopback}
            for side in (ours, theirs)
        )
    pairs: list[tuple[int, int]] = []
    for subnet in dict.fromkeys(a.network for a in ours.values()):
        pairs += _spread(
            [i for i, a in ours.items() if a.network == subnet],
            [j for j, b in theirs.items() if b.ip in subnet],
        )
    return pairs or _spread(list(ours), list(theirs))


def _addresses(rails: Sequence[RailInfo]) -> dict[int, Interface]:
    return {index: ipaddress.ip_interface(rail.address) for index, rail in enumerate(rails)}


def _spread(ours: list[int], theirs: list[int]) -> list[tuple[int, int]]:
    count = max(len(ours), len(theirs)) if ours and theirs else 0
    return [(ours[k % len(ours)], theirs[k % len(theirs)]) for k in range(count)]


def pair_by_name(first: Sequence[str], second: Sequence[str]) -> list[tuple[int, int]]:
    """For rails that have no address. Nodes that share no name pair theirs in order."""
    alike = [(index, second.index(name)) for index, name in enumerate(first) if name in second]
    return alike or _spread(list(range(len(first))), list(range(len(second))))
