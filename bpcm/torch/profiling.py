"""Shows operations in torch's profiler, each from its call to its end."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from bpcm.engine.work import JointWork, Work
from bpcm.torch import internals


def _recorded(work: Work, record: profiler.record_function) -> Work:
    """Work whose record has ended by the time that anyone learns that it is done, or has failed.

    The program may stop the profiler next, and a record that ends after that corrupts its memory.
    """
    ended: torch.futures.Future[Any] = torch.futures.Future()
    internals.end_record_with(record, ended)

    def end() -> Work:
        ended.set_result(None)
        return work

    return JointWork([work], end, even_if_failed=True)


def begin(name: str) -> Callable[[Work | None], Work | None]:
    """Only while profiling. The result takes the work, and gives the one to use in its place."""
    record = profiler.record_function(f"bpcm:{name}")
    record.__enter__()

    def end_with(work: Work | None) -> Work | None:
        recorded = work and _recorded(work, record)
        record.__exit__(None, None, None)
        return recorded

    return end_with


def start(name: str, operation: Callable[..., Work], *arguments: Any, **options: Any) -> Work:
    """Call a communicator's operation asynchronously."""
    end_with = begin(name) if internals.is_profiling() else None
    work = operation(*arguments, **{"async_op": True} | options)
    return (end_with and end_with(work)) or work
