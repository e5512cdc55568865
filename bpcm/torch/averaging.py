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
    """Targets for adapting K and the batch size to the cost of averaging and to replica drift."""

    #: K grows until averaging takes at most this fraction of the training steps' time.
    overhead: float = 0.1
    #: K is limited so that replicas stay this close to their mean, relative to the mean's norm.
    drift: float = 0.1
    max_k: int = 64
    #: If `drift` keeps K too low to meet `overhead`, `batch_scale` doubles, up to this.
    max_batch_scale: int = 1

    def next(self, k: int, scale: int, cost_in_steps: float, drift: float) -> tuple[int, int]:
        wanted = min(math.ceil(cost_in_steps / self.overhead), self.max_k)
        allowed = k * (self.drift / max(drift, 1e-9)) ** 2  # drift grows as the square root of K
        if allowed < min(wanted, k + 1) and 2 * scale <= self.max_batch_scale:
            return k, 2 * scale
        return max(min(wanted, int(allowed), 2 * k), k // 2, 1), scale


class Stats(NamedTuple):
    """Numbers that each rank contributes to an averaging, and that are summed over the ranks."""

    share: float  # this rank's weight in the average
    is_training: float
    step_seconds: float
    steps: float
    averaging_seconds: float
    squared_drift: float


@internals.untraced
class KStepAverager:
    """Call `step()` after each `optimizer.step()`, and `finish()` when the data runs out.

    All ranks create it together, and start from rank 0's weights. With `overlap`, training goes on
    during an averaging, whose result is added to the weights K steps later.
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
            raise ArgumentError(f"{k=} must be a positive integer, and all of {adaptive=} positive")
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
        """Counts a step, and returns whether that has started an averaging."""
        self._steps += 1
        if self._steps < self.k:
            return False
        self._start_averaging(is_training=True)
        if not self._overlap:
            self._apply_averaging()
        return True

    def finish(self) -> None:
        """Wait for the ranks that have more data. Afterwards all have the same weights.

        Training may continue afterwards, so also call this before evaluating or saving the model.
        """
        while True:
            self._start_averaging(is_training=False)
            if not self._apply_averaging().is_training:
                return

    def state_dict(self) -> dict[str, Any]:
        """The state differs between ranks. Save each rank's with that rank's weights."""
        pending = self._pending and self._pending.state_dict()
        counts = {"k": self.k, "batch_scale": self.batch_scale, "steps": self._steps}
        return counts | {"squared_drift": self._squared_drift, "pending": pending}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._pending:
            self._pending.work.wait()
        self.k, self.batch_scale, self._steps = state["k"], state["batch_scale"], state["steps"]
        self._squared_drift, self._since = state["squared_drift"], time.perf_counter()
        self._pending = state["pending"] and Averaging.restore(self._model, state["pending"])

    def _check_agreement(self) -> None:
        ours = np.array([self.k, self._overlap, *(self._adaptive or [0] * 4)], np.float64)
        self.comm.allgather(all_ranks := np.empty((self.comm.size, len(ours))), ours)
        if different := np.flatnonzero((all_ranks != all_ranks[0]).any(axis=1)).tolist():
            raise ArgumentError(f"rank {different[0]} and rank 0 differ in k, adaptive or overlap")

    def _start_averaging(self, is_training: bool) -> None:
        if self._adaptive and any(weight.is_cuda for weight in self._model.parameters()):
            torch.cuda.current_stream().synchronize()
        # A rank whose data has run out counts only for the steps that it has taken.
        share, seconds = self._steps / self.k, time.perf_counter() - self._since
        if self._pending:
            self._apply_averaging()
        timed = is_training * seconds, is_training * self._steps
        stats = Stats(share, is_training, *timed, self._seconds, self._squared_drift)
        keep_before = self._overlap or bool(self._adaptive)
        ordering.wait(self.comm)
        self._pending = Averaging.start(self._model, self.comm, stats, keep_before)
        self._steps, self._since = 0, time.perf_counter()

    def _apply_averaging(self) -> Stats:
        assert self._pending
        averaging, self._pending = self._pending, None
        sums, self._squared_drift = averaging.apply(has_trained=self._steps > 0)
        total, self._seconds = Stats(*sums), averaging.work.wait() or 0.0
        if self._adaptive and total.step_seconds and total.averaging_seconds:
            cost = total.averaging_seconds / self.comm.size * total.steps / total.step_seconds
            drift = math.sqrt(total.squared_drift / self.comm.size)
            self.k, self.batch_scale = self._adaptive.next(self.k, self.batch_scale, cost, drift)
        self._since = time.perf_counter()
        return total
