"""The hooks that torch 2.14 lets a program put before and after a process group's operations."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from bpcm.torch.internals import c10d
from bpcm.torch.overloads import OPERATIONS, tensors_in

Hook = Callable[[Any], None]
#: The key is "pre" or "post", and the hook's id.
Hooks = dict[tuple[str, int], Hook]


def run_pre_hooks(hooks: Hooks, operation: str, number: int, async_op: bool, args: Any) -> Hook:
    """Returns a function that runs the post-hooks, given the started operation's handle."""
    name = getattr(c10d.HookOpName, OPERATIONS[operation].hook_name)

    def run(kind: str, **fields: Any) -> None:
        for key, hook in list(hooks.items()):
            if key[0] == kind:
                hook(SimpleNamespace(name=name, async_op=async_op, op_id=number, **fields))

    # Outputs come first and inputs second, unless one list of tensors serves as both.
    in_place = "tensors tensor" in OPERATIONS[operation].parameters
    outputs = [] if operation == "send" else tensors_in(args[0])
    inputs = [] if operation.startswith("recv") else tensors_in(args[0] if in_place else args[1:2])
    run("pre", root=getattr(args[-1], "rootRank", -1), input_tensors=inputs, output_tensors=outputs)
    return lambda handle: run("post", work=handle)
