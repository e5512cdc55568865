"""Makes the process group that torch asks the backend "bpcm" for."""

from typing import Any

import torch.distributed as dist

from bpcm.communicator import Communicator
from bpcm.errors import ConfigError
from bpcm.torch import internals
from bpcm.torch.backend import BpcmGroup
from bpcm.torch.group import DEVICES, Setup, start_job
from bpcm.torch.timeouts import group_seconds


@internals.untraced
def create(options: Any, backend_options: Any) -> BpcmGroup:
    request = internals.group_request()
    devices = [device for device, name in request.backends.items() if name == "bpcm"]
    if unknown := [device for device in devices if device not in DEVICES]:
        raise ConfigError(
            f"BPCM serves only cpu and cuda tensors; name another backend for {unknown[0]}, as in "
            f'"cpu:bpcm,{unknown[0]}:gloo"'
        )
    setup = Setup(
        request.group.get_group_store(),
        options.timeout,
        options.global_ranks_in_group,
        devices,
        _other_backends(request, options, backend_options),
        request.group.bound_device_id,
    )
    return BpcmGroup(_communicator(request, options), setup)


def _communicator(request: internals.GroupRequest, options: Any) -> Communicator:
    """A subgroup lists its ranks in the default group, and is made through that group's store.

    Any other group is a job of its own. Its other members may not even be in this default group.
    """
    world, ranks = dist.group.WORLD, options.global_ranks_in_group
    if not (ranks and isinstance(world, BpcmGroup) and request.store is internals.default_store()):
        return start_job(options.store, options.group_rank, options.group_size, options.timeout)
    if (ranks.index(world.rank()), len(ranks)) != (options.group_rank, options.group_size):
        raise ConfigError(
            f"rank {world.rank()} cannot be rank {options.group_rank} of {options.group_size} "
            f"in a group of the ranks {ranks}"
        )
    # torch counts its groups, but a name that it has hashed from the ranks can come again.
    name, seconds = options.group_id, group_seconds(options.timeout)
    return world.comm.subgroup(ranks, name, seconds, once=name.isdigit())


def _other_backends(request: internals.GroupRequest, options: Any, backend_options: Any) -> Any:
    """torch stops at BPCM's place in the backend string, so those that follow are made here."""
    named = {device: name for device, name in request.backends.items() if name != "bpcm"}
    if not named:
        return None
    backends = internals.backends_of(request.group)
    if missing := {device: name for device, name in named.items() if device not in backends}:
        group = internals.unlisted_group(missing, request, options, backend_options)
        if type(group) is not dist.ProcessGroup:
            raise ConfigError(
                f"{group.name()} takes every device of a process group, so it cannot share one "
                f'with BPCM; write "bpcm", and make a group for it with dist.new_group(backend=...)'
            )
        backends |= internals.backends_of(group)
    internals.add_backends(request.group, backends)
    return request.group
