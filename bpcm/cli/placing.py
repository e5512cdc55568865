"""Places ranks on this node, given its rails, the cores allowed and the GPUs made visible."""

import os
from collections.abc import Mapping

from bpcm.config import load_config
from bpcm.daemon.rails import Interfaces
from bpcm.topology.machine import Device, Machine
from bpcm.topology.placement import Place, best_ring, places, visible_gpus


def placement(
    machine: Machine, ranks: int, variables: Mapping[str, str]
) -> list[tuple[dict[str, str], list[int]]]:
    """Each rank's variables and cores. Rank r is taken to use the GPU that CUDA numbers r."""
    named, shared = variables.get("CUDA_VISIBLE_DEVICES"), {}
    gpus = machine.gpus if named is None else visible_gpus(machine, named)
    if not 1 < ranks <= len(gpus):
        return [({}, [])] * ranks
    if named is None:
        ring = best_ring(gpus, ranks)
        gpus = [*ring, *(gpu for gpu in gpus if gpu not in ring)]  # a rank may use several
        order = ",".join(str(gpu.index) for gpu in gpus)
        shared = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": order}
    return [
        (shared | ({"BPCM_NEAR_RAILS": ",".join(rails)} if rails else {}), cores)
        for _, cores, rails in places_here(machine, gpus[:ranks])
    ]


def places_here(machine: Machine, ring: list[Device]) -> list[Place]:
    if not ring:
        return []
    rails = load_config().rails or [rail.name for rail in Interfaces().spare_rails()]
    return places(machine, ring, rails, os.sched_getaffinity(0))
