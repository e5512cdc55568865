"""Which GPUs a node's ranks should take, in which order, and with which cores and rails."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from bpcm.topology.machine import Device, Machine

#: Partial rings that are kept at each length. That is all of them for up to eight GPUs.
BEAM = 400
Ring = tuple[Device, ...]


class Place(NamedTuple):
    gpu: Device
    #: None of either: any will do.
    cores: list[int]
    rails: list[str]


def merit(ring: Ring, closed: bool = True) -> tuple[float, ...]:
    """Its slowest hop, then all its hops, then what its GPUs can copy to the host at once."""
    following = ring[1:] + ring[:1] * (closed and len(ring) > 1)
    hops = [round(a.speed_to(b), 3) for a, b in zip(ring, following, strict=False)]
    uplinks = {gpu.path[:2]: gpu.speed for gpu in sorted(ring, key=lambda gpu: gpu.speed)}
    return min(hops, default=0), round(sum(hops), 3), sum(uplinks.values())


def best_ring(gpus: Sequence[Device], count: int) -> Ring:
    """A ring starts with its lowest GPU, and ties go to lower numbers."""
    rings: list[Ring] = [(gpu,) for gpu in gpus[: len(gpus) - count + 1]]
    for _ in range(count - 1):
        longer = [
            (*ring, gpu)
            for ring in rings
            for gpu in gpus
            if gpu.index > ring[0].index and gpu not in ring
        ]
        distinct: dict[object, Ring] = {}
        for ring in sorted(longer, key=lambda ring: _rank(ring, closed=False), reverse=True):
            distinct.setdefault((frozenset(ring), ring[-1]), ring)
        rings = list(distinct.values())[:BEAM]
    return max(rings, key=_rank)


def _rank(ring: Ring, closed: bool = True) -> tuple[float, ...]:
    return *merit(ring, closed), *(-gpu.index for gpu in ring)


def places(
    machine: Machine, ring: Sequence[Device], rails: Collection[str], allowed: Collection[int]
) -> list[Place]:
    nics = [nic for nic in machine.nics if nic.name in rails]
    near = [
        [nic.name for nic in nics if gpu.distance(nic) == min(map(gpu.distance, nics))]
        for gpu in ring
    ]
    # Keeping to near rails must leave none idle, nor give one more to carry than another.
    load = {rail: sum(1 / len(own) for own in near if rail in own) for rail in rails}
    is_even = load and max(load.values()) - min(load.values()) < 1e-9
    return [
        Place(
            gpu,
            sorted(set(gpu.cores).intersection(allowed)) if len(machine.numa_nodes) > 1 else [],
            own if is_even and len(own) < len(rails) else [],
        )
        for gpu, own in zip(ring, near, strict=True)
    ]


def visible_gpus(machine: Machine, setting: str) -> list[Device]:
    """Those that CUDA_VISIBLE_DEVICES names, in its order; none if it names anything else."""
    found = [
        [
            gpu
            for gpu in machine.gpus
            if name == str(gpu.index) or (name and gpu.uuid.startswith(name))
        ]
        for name in map(str.strip, setting.split(","))
    ]
    return [gpus[0] for gpus in found] if all(len(gpus) == 1 for gpus in found) else []
