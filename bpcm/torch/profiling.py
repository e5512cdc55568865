"""Shows operations in torch's profiler, each from its call to its end."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from bpcm.engine.work import Callback, Work
from bpcm.torch import internals


class _Recorded(Work):
    """Work whose record has ended by the time that anyone learns that it is done.

    The program may stop the profiler next, and a record that ends after that corrupts its memory.
    """

    def __init__(self, work: Work, record: profiler.record_function) -> None:
        self._work, self._lock = work, threading.Lock()
        self._ended: torch.futures.Future[Any] = torch.futures.Future()
        internals.end_record_with(record, self._ended)
        work.add_done_callback(lambda _: self._end())

    def wait(self, timeout: float | None = None) -> Any:
        try:
            return self._work.wait(timeout)
        finally:
            self.done()

    def done(self) -> bool:
        if is_done := self._work.done():
            self._end()
        return is_done

    def add_done_callback(self, callback: Callback) -> None:
        def call(_: Work) -> None:
            self._end()
            callback(self)

        self._work.add_done_callback(call)

    def _end(self) -> None:
        with self._lock:
            if not self._ended.done():
                self._ended.set_result(None)


def begin(name: str) -> Callable[[Work | None], Work | None]:
    """Only while profiling. The result takes the work, and gives the one to use in its place."""
    record = profiler.record_function(f"bpcm:{name}")
    record.__enter__()

    def end_with(work: Work | None) -> Work | None:
        recorded = work and _Recorded(work, record)
        record.__exit__(None, None, None)
        return recorded

    return end_with


def start(name: str, operation: Callable[..., Work], *arguments: Any, **options: Any) -> Work:
    """Call a communicator's operation asynchronously."""
    end_with = begin(name) if internals.is_profiling() else None
    work = operation(*arguments, **{"async_op": True} | options)
    return (end_with and end_with(work)) or work
