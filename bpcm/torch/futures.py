"""Turns BPCM's work into torch's futures."""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from bpcm.engine.work import Work
from bpcm.errors import BpcmError

#: A callback may wait for another future, so each needs a thread. Idle ones are reused.
_completers = ThreadPoolExecutor(1024, "bpcm-future")
_this_thread = threading.local()


class Completion:
    """A future, and whether its callbacks have run."""

    def __init__(
        self, work: Work | None, result: Any, device: torch.device, may_block: bool
    ) -> None:
        """`may_block`: the future's callbacks might."""
        self._work, self._result = work, result
        devices: Any = [device] if device.type == "cuda" else None
        self._source: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        # DDP crashes on a future that was given an exception, but not on one chained to it.
        self.future = self._source.then(lambda done: done.value())
        self.callbacks_ran = threading.Event()
        if not work or work.done():
            self._complete()
        else:
            work.add_done_callback(self._complete_elsewhere if may_block else self._complete)

    def _complete(self, _: object = None) -> None:
        try:
            if self._work:
                self._work.wait()
        except BpcmError as error:
            self._source.set_exception(error)
        else:
            self._source.set_result(self._result)
        finally:
            self.callbacks_ran.set()

    def _complete_elsewhere(self, _: object) -> None:
        def complete() -> None:
            _this_thread.runs_callbacks = True
            self._complete()

        try:
            _completers.submit(complete)
        except RuntimeError:  # the interpreter is exiting
            self._complete()


class CallbackOrder:
    """Callbacks may start collectives, as PowerSGD's do, and all ranks must start them in the same
    order. So a collective waits until the callbacks of those before it have run."""

    def __init__(self) -> None:
        self.pending: deque[Completion] = deque()

    def wait(self) -> None:
        while self.pending and not hasattr(_this_thread, "runs_callbacks"):
            with suppress(IndexError):
                self.pending.popleft().callbacks_ran.wait()
