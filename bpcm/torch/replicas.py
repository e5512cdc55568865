"""One weighted average of the ranks' copies of a model."""

import time
from collections import defaultdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from bpcm.communicator import Communicator
from bpcm.engine.work import JointWork
from bpcm_transport.native.float_mode import default_float_mode


class Averaging:
    def __init__(self, model: nn.Module) -> None:
        #: By device and by the dtype that they are added up in.
        self._groups: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(
            list
        )
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            self._groups[weight.device, torch.promote_types(weight.dtype, torch.float32)].append(
                weight
            )
        for buffer in model.buffers():
            # With the extra bits, a constant comes out as it went in.
            wide = torch.promote_types(buffer.dtype, torch.float64)
            counts = not (buffer.is_floating_point() or buffer.is_complex())
            self._groups[buffer.device, torch.int64 if counts else wide].append(buffer)
        self._weights = {weight for weight in model.parameters() if weight.requires_grad}
        self._before: list[Tensor] = []
        self._totals: list[Tensor] = []
        self._figures = torch.zeros(0)
        self.work, self.seconds = JointWork([]), 0.0

    @torch.no_grad()
    def start(self, comm: Communicator, figures: tuple[float, ...], remember: bool) -> Self:
        """The figures are added up too; the first is this rank's weight in the average."""
        began, weight = time.perf_counter(), figures[0]
        self._figures = torch.tensor(figures, dtype=torch.float64, device="cpu")
        works = [comm.allreduce(self._figures, async_op=True)]
        for (_, dtype), tensors in self._groups.items():
            total = torch.cat([tensor.reshape(-1).to(dtype) for tensor in tensors])
            if remember:
                self._before.append(total.clone())
            counts = dtype is torch.int64  # such as of batches: the highest holds
            if not counts and weight != 1:
                total.mul_(weight) if weight else total.zero_()
            works.append(comm.allreduce(total, "max" if counts else "sum", async_op=True))
            self._totals.append(total)
        self.work = JointWork(works, lambda: setattr(self, "seconds", time.perf_counter() - began))
        return self

    @torch.no_grad()
    def apply(self, has_moved: bool) -> tuple[list[float], float]:
        """If the model `has_moved` since, it keeps that move.

        Gives the figures' sums, and how far this rank's weights were from the mean, squared and as
        a part of the mean's square.
        """
        self.work.wait()
        figures, apart, whole = self._figures.tolist(), [], []
        for index, tensors in enumerate(self._groups.values() if figures[0] else ()):
            total, sizes = self._totals[index], [tensor.numel() for tensor in tensors]
            means = (total if total.dtype is torch.int64 else _divided(total, figures[0])).split(
                sizes
            )
            befores = self._before[index].split(sizes) if self._before else means
            for tensor, mean, before in zip(tensors, means, befores, strict=True):
                if self._before and tensor in self._weights:
                    apart.append(torch.dist(mean, before).to(self._totals[0].device))
                    whole.append(mean.norm().to(self._totals[0].device))
                if has_moved:
                    now = tensor.reshape(-1)
                    mean = torch.where(mean == before, now, now + (mean - before))
                tensor.copy_(mean.view(tensor.shape))
        drift = torch.stack(apart).norm() / torch.stack(whole).norm() if apart else torch.zeros(())
        return figures, drift.nan_to_num(0, 1e9).item() ** 2

    def state_dict(self) -> dict[str, Any]:
        self.work.wait()
        return {"before": self._before, "totals": self._totals, "figures": self._figures}

    def load_state_dict(self, state: dict[str, Any]) -> Self:
        self._before, self._totals = (
            [flat.to(device) for flat, (device, _) in zip(state[key], self._groups, strict=True)]
            for key in ("before", "totals")
        )
        self._figures = state["figures"]
        return self


def _divided(total: Tensor, divisor: float) -> Tensor:
    """With the same bits on every rank. torch's own threads may be flushing denormals on some."""
    if not total.is_cpu:
        return total / divisor
    with default_float_mode():
        return torch.from_numpy(total.numpy() / divisor)
