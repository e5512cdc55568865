"""The hooks that torch 2.14 lets a program put before and after a process group's operations."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from bpcm.torch.internals import c10d
from bpcm.torch.overloads import OPERATIONS, tensors_in
from bpcm.torch.work import TorchWork

Hook = Callable[[Any], None]
#: By "pre" or "post", and the hook's id.
Hooks = dict[tuple[str, int], Hook]


def observe(call: TorchWork, hooks: Hooks, opts: Any, outputs: Any, inputs: Any) -> None:
    """Runs the pre-hooks now, and the post-hooks once the operation has started."""
    name = getattr(c10d.HookOpName, OPERATIONS[call.operation].hook_name)

    def run(kind: str, **more: Any) -> None:
        for key, hook in list(hooks.items()):
            if key[0] == kind:
                hook(SimpleNamespace(name=name, async_op=call.later, op_id=call.number, **more))

    root = getattr(opts, "rootRank", -1)
    run("pre", root=root, input_tensors=tensors_in(inputs), output_tensors=tensors_in(outputs))
    call.when_started(lambda started: run("post", work=started))
