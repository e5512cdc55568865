"""Backend strings such as "cpu:bpcm,cuda:nccl", which give BPCM only some devices.

torch hands a Python process group the calls for every device, so the group passes on those that
are not its own. A Python `Backend`, which torch 2.14 would route to by itself, cannot serve: torch
wraps its work in an object that never reports completion or a message's sender.
"""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from bpcm.errors import ArgumentError
from bpcm.torch import internals
from bpcm.torch.overloads import OPERATIONS, tensors_in

_ROUTED = (*OPERATIONS, "start_coalescing", "monitored_barrier")


def route(group: dist.ProcessGroup, devices: Collection[str], others: Any) -> None:
    """Calls for any but these device types go to the process group `others`, if there is one.

    The wrappers are set on the instance, so that other groups do not pay for them.
    """
    backends = internals.backends_of(others) if others else {}

    def routed(operation: str, name: str, own: Callable[..., Any]) -> Callable[..., Any]:
        @internals.untraced
        def call(*given: Any, **named: Any) -> Any:
            device = "cpu" if name == "monitored_barrier" else _device([*given, *named.values()])
            if device in devices or not device:
                return own(*given, **named)
            if device not in backends:
                raise ArgumentError(
                    f"this process group has no backend for {device} tensors; name one in its "
                    f'backend string, or write "bpcm" for both CPU and CUDA'
                )
            if operation in ("send", "recv") and backends[device].supports_coalescing:
                _warn_of_ungrouped_messages(backends[device].name())
            # Which of an operation's names torch's own group has depends on the release.
            theirs = next(each for each in _names(operation) if hasattr(others, each))
            return getattr(others, theirs)(*given, **named)

        return call

    for operation in _ROUTED:
        for name in _names(operation):
            setattr(group, name, routed(operation, name, getattr(group, name)))


def _names(operation: str) -> list[str]:
    return [operation, *internals.OTHER_NAMES.get(operation, ())]


def _device(arguments: list[Any]) -> str | None:
    for argument in arguments:
        if tensors := tensors_in(argument):
            return tensors[0].device.type
        if isinstance(argument, torch.device):
            return argument.type
        if isinstance(argument, dist.BarrierOptions) and argument.device:
            return argument.device.type
    return None


def _warn_of_ungrouped_messages(backend: str) -> None:
    if torch.__version__ < "2.14":
        warnings.warn(
            f"before torch 2.14, batch_isend_irecv does not batch {backend}'s messages in a group "
            f'that also has BPCM, so it may hang; give it dist.new_group(backend="{backend}")',
            stacklevel=1,
        )
