"""Shows operations in torch's profiler, each from its call to its end."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from bpcm.engine.work import Work
from bpcm.torch import internals


def begin(name: str) -> Callable[[Work | None], None]:
    """Only if `internals.is_profiling()`. Give the result the work, if that goes on."""
    record = profiler.record_function(f"bpcm:{name}")
    record.__enter__()

    def end_with(work: Work | None) -> None:
        if work:
            finished: torch.futures.Future[Any] = torch.futures.Future()
            internals.end_record_with(record, finished)
            work.add_done_callback(lambda _: finished.set_result(None))
        record.__exit__(None, None, None)

    return end_with


def start(name: str, operation: Callable[..., Work], *arguments: Any, **options: Any) -> Work:
    """Call a communicator's operation asynchronously."""
    end_with = begin(name) if internals.is_profiling() else None
    work = operation(*arguments, **{"async_op": True} | options)
    if end_with:
        end_with(work)
    return work
