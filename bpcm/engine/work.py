"""The handle of an asynchronous operation."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from bpcm.engine.layout import Operation, State

if TYPE_CHECKING:
    from bpcm.engine.runner import Runner


class Work:
    """Until it is done, its arrays belong to the operation. Dropping it does not cancel that."""

    def __init__(self, runner: "Runner", keep: object, finish: Callable[[], None] | None) -> None:
        self.operation = Operation.new()
        self._runner, self._keep, self._finish = runner, keep, finish
        self._callbacks: list[Callable[[Work], None]] = []
        self._settled = False
        self._lock = threading.Lock()

    def wait(self, timeout: float | None = None) -> None:
        """Raises the communicator's error if it failed. After a TimeoutError it still runs."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.operation.state == State.PENDING:
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"the operation is still running after {timeout:g} s")
            self._runner.wait_a_while(self.operation.address)
        self._settle()
        if self.operation.state == State.FAILED:
            raise self._runner.error()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        if self.operation.state == State.PENDING:
            return False
        self._settle()
        return True

    def add_done_callback(self, callback: Callable[["Work"], None]) -> None:
        """It runs on any thread, and must not block."""
        with self._lock:
            waiting = not self._settled
            if waiting:
                self._callbacks.append(callback)
        if waiting:
            self._runner.settle_when_done(self)
        else:
            callback(self)

    def __await__(self) -> Generator[Any, None, None]:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: Work) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(done.set)

        self.add_done_callback(wake)
        yield from done.wait().__await__()
        self.wait()

    def _settle(self) -> None:
        with self._lock:
            if self._settled:
                return
            if self._finish and self.operation.state == State.DONE:
                self._finish()
            self._settled, self._finish = True, None
            self._runner.let_go(self, self._keep)
            self._keep = None
        while self._callbacks:
            try:
                self._callbacks.pop(0)(self)
            except Exception:
                logging.getLogger("bpcm").exception("a done callback raised")
