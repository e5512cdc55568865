"""One round of K-step averaging: a weighted average of the ranks' replicas of a model."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from bpcm.communicator import Communicator
from bpcm.engine.work import JointWork, Work
from bpcm_transport.native.float_mode import default_float_mode

#: A model's tensors, by device and by the dtype that they are reduced in. Each is one allreduce.
Buckets = dict[tuple[torch.device, torch.dtype], list[Tensor]]


@dataclass(frozen=True, eq=False)
class Averaging:
    buckets: Buckets
    trainable: set[Tensor]
    #: Each bucket's values at the start, if they were kept, and its buffer for the allreduce.
    before: list[Tensor]
    totals: list[Tensor]
    #: Numbers that are summed over the ranks. The first is the rank's share of the average.
    stats: Tensor
    #: All the allreduces. Waiting returns their seconds, or None after `restore`.
    work: Work

    @classmethod
    @torch.no_grad()
    def start(cls, model: nn.Module, comm: Communicator, stats: Any, keep_before: bool) -> Self:
        (buckets, trainable), before, totals = _tensors_of(model), [], []
        began, share = time.perf_counter(), stats[0]
        sums = torch.tensor(stats, dtype=torch.float64, device="cpu")
        works = [comm.allreduce(sums, async_op=True)]
        for (_, dtype), tensors in buckets.items():
            totals.append(total := torch.cat([tensor.reshape(-1).to(dtype) for tensor in tensors]))
            if keep_before:
                before.append(total.clone())
            is_counter = dtype is torch.int64  # such as BatchNorm's, which takes the maximum
            if not is_counter and share != 1:
                total.mul_(share) if share else total.zero_()
            works.append(comm.allreduce(total, "max" if is_counter else "sum", async_op=True))
        work = JointWork(works, lambda: time.perf_counter() - began)
        return cls(buckets, trainable, before, totals, sums, work)

    @classmethod
    def restore(cls, model: nn.Module, state: dict[str, Any]) -> Self:
        buckets, trainable = _tensors_of(model)
        before, totals = (
            [flat.to(device) for flat, (device, _) in zip(state[key], buckets, strict=True)]
            for key in ("before", "totals")
        )
        return cls(buckets, trainable, before, totals, state["figures"], JointWork([]))

    def state_dict(self) -> dict[str, Any]:
        self.work.wait()
        return {"before": self.before, "totals": self.totals, "figures": self.stats}

    @torch.no_grad()
    def apply(self, has_trained: bool) -> tuple[list[float], float]:
        """Writes the mean into the model, plus the local updates since `start` if `has_trained`.

        Returns the summed stats, and this rank's squared drift: |before - mean|^2 / |mean|^2.
        """
        self.work.wait()
        stats, gaps, norms = self.stats.tolist(), [], []
        for index, tensors in enumerate(self.buckets.values() if stats[0] else ()):
            total, sizes = self.totals[index], [tensor.numel() for tensor in tensors]
            means = (total if total.dtype is torch.int64 else _divide(total, stats[0])).split(sizes)
            befores = self.before[index].split(sizes) if self.before else means
            for tensor, mean, before in zip(tensors, means, befores, strict=True):
                if self.before and tensor in self.trainable:
                    gaps.append(torch.dist(mean, before).to(self.totals[0].device))
                    norms.append(mean.norm().to(self.totals[0].device))
                if has_trained:
                    now = tensor.reshape(-1)
                    mean = torch.where(mean == before, now, now + (mean - before))
                tensor.copy_(mean.view(tensor.shape))
        drift = torch.stack(gaps).norm() / torch.stack(norms).norm() if gaps else torch.zeros(())
        return stats, drift.nan_to_num(0, 1e9).item() ** 2


def _tensors_of(model: nn.Module) -> tuple[Buckets, set[Tensor]]:
    buckets: Buckets = defaultdict(list)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trainable:
        buckets[weight.device, torch.promote_types(weight.dtype, torch.float32)].append(weight)
    for buffer in model.buffers():
        # In float64, a buffer that is equal on all ranks survives the averaging unchanged.
        wide = torch.promote_types(buffer.dtype, torch.float64)
        is_counter = not (buffer.is_floating_point() or buffer.is_complex())
        buckets[buffer.device, torch.int64 if is_counter else wide].append(buffer)
    return buckets, set(trainable)


def _divide(total: Tensor, divisor: float) -> Tensor:
    """Divides in NumPy: torch's threads may flush denormals on some ranks and not on others."""
    if not total.is_cpu:
        return total / divisor
    with default_float_mode():
        return torch.from_numpy(total.numpy() / divisor)
