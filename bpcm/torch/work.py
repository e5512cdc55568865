"""The handle that torch.distributed's calls return."""

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bpcm.engine.work import Work
from bpcm.errors import BpcmError
from bpcm.torch.futures import CallbackOrder, Completion
from bpcm.torch.internals import untraced


@untraced
class TorchWork(dist.Work):
    def __init__(
        self,
        work: Work | None,
        tensors: list[torch.Tensor],
        order: CallbackOrder | None = None,
        source: int = -1,
    ) -> None:
        """With no `work`, it is done already."""
        super().__init__()
        self._work, self._tensors, self._order, self._source = work, tensors, order, source
        self._completion: Completion | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            sender = self._work and self._work.wait(timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise BpcmError(f"Timed out after {timeout}; the operation is still running") from None
        if isinstance(sender, int):
            self._source = sender
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        if not self._completion:
            device = self._tensors[0].device if self._tensors else torch.device("cpu")
            self._completion = Completion(self._work, self._tensors, device, may_block=True)
        # A future cannot tell whether it has callbacks, so see if the caller means to add any.
        caller = sys._getframe().f_back
        if self._order and caller and {"then", "add_done_callback"} & set(caller.f_code.co_names):
            self._order.pending.append(self._completion)
        return self._completion.future

    def is_completed(self) -> bool:
        return not self._work or self._work.done()

    def exception(self) -> Any:
        try:
            self.is_completed() and self.wait()
        except BpcmError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def source_rank(self) -> int:
        self.wait()
        return self._source

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize
