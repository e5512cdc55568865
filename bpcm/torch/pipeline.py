"""Steps the optimizer on each bucket as its allreduce finishes, while later ones are in flight."""

import heapq

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from bpcm.errors import ArgumentError
from bpcm.torch.internals import after_backward, version_of

#: A parameter, and its averaged gradient in the bucket.
Pair = tuple[Tensor, Tensor]


def pairs_of(bucket: dist.GradBucket) -> list[Pair]:
    """DDP stores a gradient with its parameter's strides, which `bucket.gradients()` ignores."""
    pairs = zip(bucket.parameters(), bucket.gradients(), strict=True)
    return [
        (p, g.as_strided(p.shape, torch.empty_like(p, device="meta").stride())) for p, g in pairs
    ]


class PipelinedOptimizer:
    """Hooks into the optimizer, so that the program's `step()` skips what was already stepped.

    That `step()` raises if the program has changed gradients or learning rates since `backward()`,
    because the change came too late to take effect.
    """

    def __init__(self, ddp: DistributedDataParallel, optimizer: torch.optim.Optimizer) -> None:
        if ddp.find_unused_parameters or ddp.static_graph:
            raise ArgumentError(
                "the optimizer cannot be pipelined with find_unused_parameters or static_graph: "
                "a bucket does not tell which parameters had no gradient"
            )
        if isinstance(optimizer, torch.optim.LBFGS) or hasattr(optimizer, "consolidate_state_dict"):
            raise ArgumentError(f"{type(optimizer).__name__} cannot step one parameter at a time")
        self._optimizer = optimizer
        self._stepped: set[Tensor] = set()
        self._all_parameters: list[list[Tensor]] = []
        self._in_backward = False
        self._saved_state: object = None
        self._samples: list[tuple[Tensor, Tensor]] = []
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def step(self, pairs: list[Pair]) -> None:
        if any(parameter in self._stepped for parameter, _ in pairs):
            raise ArgumentError(
                "backward() has stepped the optimizer, and has been called again before "
                "optimizer.step(); accumulate gradients under no_sync()"
            )
        if not self._stepped:
            # Queued twice, to follow DDP's callback that writes `.grad`, which is not yet queued.
            after_backward(lambda: after_backward(self._save_state))
        own_gradients = [parameter.grad for parameter, _ in pairs]
        self._filter_parameters({parameter for parameter, _ in pairs}, keep=True)
        self._in_backward = True
        try:
            for parameter, gradient in pairs:
                parameter.grad = gradient
            self._optimizer.step()
        finally:
            self._in_backward = False
            self._restore_parameters()
            for (parameter, _), own in zip(pairs, own_gradients, strict=True):
                parameter.grad = own
        self._stepped.update(parameter for parameter, _ in pairs)

    def _before_step(self, *_: object) -> None:
        if self._in_backward or not self._stepped:
            return
        stepped, changed = self._stepped, self._state() != self._saved_state
        self._stepped = set()
        changed |= not all(torch.allclose(*pair, 0, 0, equal_nan=True) for pair in self._samples)
        if changed or hasattr(self._optimizer, "found_inf"):
            raise ArgumentError(
                "gradients or learning rates were changed after backward(), which had already "
                "stepped the optimizer; to clip or unscale them, register without the optimizer"
            )
        self._filter_parameters(stepped, keep=False)

    def _after_step(self, *_: object) -> None:
        if not self._in_backward:
            self._restore_parameters()

    def _save_state(self) -> None:
        self._saved_state = self._state()
        # GradScaler unscales without bumping versions. It changes all gradients, so sample a few.
        gradients = (p.grad for p in self._stepped if p.grad is not None)
        self._samples = [(g, g.clone()) for g in heapq.nsmallest(3, gradients, key=torch.numel)]

    def _state(self) -> object:
        gradients = [(id(p.grad), version_of(p.grad)) for p in self._stepped if p.grad is not None]
        rates = (group.get("lr") for group in self._optimizer.param_groups)
        return gradients, [version_of(rate) if isinstance(rate, Tensor) else rate for rate in rates]

    def _filter_parameters(self, some: set[Tensor], keep: bool) -> None:
        """Leaves the optimizer only with `some` if `keep`, and otherwise only with the rest."""
        self._restore_parameters()  # the last step may have raised before it could do this
        for group in self._optimizer.param_groups:
            self._all_parameters.append(group["params"])
            group["params"] = [p for p in group["params"] if (p in some) == keep]

    def _restore_parameters(self) -> None:
        groups = self._optimizer.param_groups
        for group, parameters in zip(groups, self._all_parameters, strict=False):
            group["params"] = parameters
        self._all_parameters = []
