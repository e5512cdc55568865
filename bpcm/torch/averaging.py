"""K-step model averaging: ranks train on their own, and average their weights now and then."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bpcm.communicator import Communicator
from bpcm.errors import ArgumentError
from bpcm.startup import init
from bpcm.torch import internals, ordering
from bpcm.torch.joining import communicator_for
from bpcm.torch.replicas import Averaging


class Adaptive(NamedTuple):
    """How K and the batch size are to follow the cost of averaging and the replicas' drift."""

    #: K is raised until averaging takes no more than this, as a part of the steps' own time.
    overhead: float = 0.1
    #: But replicas may not drift further from their mean than this, as a part of its norm.
    drift: float = 0.1
    max_k: int = 64
    #: Where the drift forbids the K that the cost calls for, `batch_scale` doubles, up to this.
    max_batch_scale: int = 1

    def next(self, k: int, scale: int, cost_in_steps: float, drift: float) -> tuple[int, int]:
        wanted = min(math.ceil(cost_in_steps / self.overhead), self.max_k)
        allowed = k * (self.drift / max(drift, 1e-9)) ** 2  # noise adds up as the root of K
        if allowed < min(wanted, k + 1) and 2 * scale <= self.max_batch_scale:
            return k, 2 * scale
        return max(min(wanted, int(allowed), 2 * k), k // 2, 1), scale


class Figures(NamedTuple):
    """What each rank adds to an averaging."""

    weight: float
    is_training: float
    step_seconds: float
    steps: float
    averaging_seconds: float
    squared_drift: float


@internals.untraced
class KStepAverager:
    """Call `step()` after each `optimizer.step()`, and `finish()` when the data runs out.

    All ranks make it together, and start from rank 0's weights. With `overlap`, training goes on
    during an averaging, whose outcome is added to the weights K steps later.
    """

    def __init__(
        self,
        model: nn.Module,
        k: int = 8,
        *,
        adaptive: Adaptive | bool = False,
        overlap: bool = False,
        comm: Communicator | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, DistributedDataParallel):
            raise ArgumentError(f"expected a module without DDP, not {type(model).__name__}")
        self._adaptive = Adaptive() if adaptive is True else adaptive
        if not isinstance(k, int) or k < 1 or (self._adaptive and min(self._adaptive) <= 0):
            raise ArgumentError(f"k={k!r} and adaptive={adaptive!r} must be above 0, and k whole")
        self.comm = comm or (
            communicator_for(process_group, {})
            if process_group or dist.is_initialized()
            else init()
        )
        self.k, self._model, self._overlap = k, model, overlap
        #: What the program should multiply its batch size by.
        self.batch_scale = 1
        self._steps, self._since = 0, time.perf_counter()
        self._seconds = self._squared_drift = 0.0
        self._pending: Averaging | None = None
        ordering.wait(self.comm)
        self._check_agreement()
        for tensor in (*model.parameters(), *model.buffers()):
            self.comm.broadcast(tensor.data)

    def step(self) -> bool:
        """Whether it has begun an averaging."""
        self._steps += 1
        if self._steps < self.k:
            return False
        self._average(is_training=True)
        if not self._overlap:
            self._conclude()
        return True

    def finish(self) -> None:
        """Wait for the ranks that have more data. Afterwards all have the same weights.

        Training may go on after it, so it also serves before evaluating or saving the model.
        """
        while True:
            self._average(is_training=False)
            if not self._conclude().is_training:
                return

    def state_dict(self) -> dict[str, Any]:
        """This rank's own, to be saved with its own weights."""
        pending = self._pending and self._pending.state_dict()
        counts = {"k": self.k, "batch_scale": self.batch_scale, "steps": self._steps}
        return counts | {"squared_drift": self._squared_drift, "pending": pending}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._pending:
            self._pending.work.wait()
        self.k, self.batch_scale, self._steps = state["k"], state["batch_scale"], state["steps"]
        self._squared_drift, self._since = state["squared_drift"], time.perf_counter()
        self._pending = state["pending"] and Averaging(self._model).load_state_dict(
            state["pending"]
        )

    def _check_agreement(self) -> None:
        ours = np.array([self.k, self._overlap, *(self._adaptive or [0] * 4)], np.float64)
        self.comm.allgather(all_ranks := np.empty((self.comm.size, len(ours))), ours)
        if different := np.flatnonzero((all_ranks != all_ranks[0]).any(axis=1)).tolist():
            raise ArgumentError(f"rank {different[0]} and rank 0 differ in k, adaptive or overlap")

    def _average(self, is_training: bool) -> None:
        if self._adaptive and any(weight.is_cuda for weight in self._model.parameters()):
            torch.cuda.current_stream().synchronize()
        # A rank whose data has run out counts only for the steps that it has taken.
        weight, seconds = self._steps / self.k, time.perf_counter() - self._since
        if self._pending:
            self._conclude()
        timed = is_training * seconds, is_training * self._steps
        figures = Figures(weight, is_training, *timed, self._seconds, self._squared_drift)
        remember = self._overlap or bool(self._adaptive)
        ordering.wait(self.comm)
        self._pending = Averaging(self._model).start(self.comm, figures, remember)
        self._steps, self._since = 0, time.perf_counter()

    def _conclude(self) -> Figures:
        assert self._pending
        averaging, self._pending = self._pending, None
        sums, self._squared_drift = averaging.apply(has_moved=self._steps > 0)
        total, self._seconds = Figures(*sums), averaging.seconds
        if self._adaptive and total.step_seconds and total.averaging_seconds:
            cost = total.averaging_seconds / self.comm.size * total.steps / total.step_seconds
            drift = math.sqrt(total.squared_drift / self.comm.size)
            self.k, self.batch_scale = self._adaptive.next(self.k, self.batch_scale, cost, drift)
        self._since = time.perf_counter()
        return total
