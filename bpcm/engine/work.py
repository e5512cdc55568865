"""Handles of asynchronous operations."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from bpcm.engine.layout import Operation, State
from bpcm.errors import BpcmError

if TYPE_CHECKING:
    from bpcm.engine.runner import Runner

Callback = Callable[["Work"], None]
#: The nanoseconds that a timed operation took, and the manners in which the ranks called it.
Timing = tuple[int, int]


def timing_of(operation: Operation) -> Timing:
    return operation.took, operation.manners


class Work:
    """Until it is done, its arrays belong to the operation. Dropping it does not cancel that."""

    def wait(self, timeout: float | None = None) -> Any:
        """Raises the communicator's error if it failed. After a TimeoutError it still runs.

        It returns what the blocking call would have.
        """
        raise NotImplementedError

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        raise NotImplementedError

    def add_done_callback(self, callback: Callback) -> None:
        """It runs on any thread, and must not block."""
        raise NotImplementedError

    def __await__(self) -> Generator[Any, None, Any]:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: Work) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(done.set)

        self.add_done_callback(wake)
        yield from done.wait().__await__()
        return self.wait()


class EngineWork(Work):
    """One operation of the engine."""

    def __init__(
        self, runner: "Runner", keep: object, finish: Callable[[], None] | None, manner: int
    ) -> None:
        self.operation = Operation.new(manners=manner)
        self._runner, self._keep, self._finish = runner, keep, finish
        self._callbacks: list[Callback] = []
        self._settled = False
        self._lock = threading.Lock()

    def wait(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self.done():
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError("the operation is still running")
            self._runner.wait_a_while(self.operation.address)
        if self.operation.state == State.FAILED:
            raise self._runner.error()

    def done(self) -> bool:
        if self.operation.state == State.PENDING:
            return False
        with self._lock:
            if self._settled:
                return True
            if self._finish and self.operation.state == State.DONE:
                self._finish()
            self._settled, self._finish, self._keep = True, None, None
            self._runner.let_go(self)
        while self._callbacks:
            try:
                self._callbacks.pop(0)(self)
            except Exception:
                logging.getLogger("bpcm").exception("a done callback raised")
        return True

    def add_done_callback(self, callback: Callback) -> None:
        with self._lock:
            waiting = not self._settled
            if waiting:
                self._callbacks.append(callback)
        if waiting:
            self._runner.settle_when_done(self)
        else:
            callback(self)


class JointWork(Work):
    """Several pieces of work, and what to do once all have succeeded."""

    def __init__(self, parts: Sequence[Work], finish: Callable[[], object] | None = None) -> None:
        self._parts, self._finish = parts, finish
        self._lock = threading.Lock()
        if finish:
            self.add_done_callback(lambda _: None)  # even if the handle is dropped

    def wait(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        for part in self._parts:
            part.wait(deadline and deadline - time.monotonic())
        with self._lock:
            if self._finish:
                self._finish()
            self._finish = None

    def done(self) -> bool:
        if not all(part.done() for part in self._parts):
            return False
        if self._finish:
            with suppress(BpcmError):
                self.wait()
        return True

    def add_done_callback(self, callback: Callback) -> None:
        remaining = iter(self._parts)

        def proceed(_: object = None) -> None:
            for part in remaining:
                if not part.done():
                    return part.add_done_callback(proceed)
            self.done()
            return callback(self)

        proceed()


class ThreadWork(Work):
    """A blocking call on a thread of its own, for what takes several dependent operations."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._future: Future[object] = Future()

        def run() -> None:
            try:
                self._future.set_result(call())
            except Exception as error:
                self._future.set_exception(error)

        threading.Thread(target=run, name="bpcm-work", daemon=True).start()

    def wait(self, timeout: float | None = None) -> Any:
        return self._future.result(timeout)

    def done(self) -> bool:
        return self._future.done()

    def add_done_callback(self, callback: Callback) -> None:
        self._future.add_done_callback(lambda _: callback(self))
