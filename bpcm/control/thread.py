"""A world's control thread: an asyncio loop, and the ZeroMQ context of the sockets that it uses."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import zmq.asyncio

T = TypeVar("T")


class ControlThread:
    def __init__(self, crashed: Callable[[str, BaseException], None]) -> None:
        """`crashed` is told of each exception that ends a task or a callback."""
        self._crashed = crashed
        self._tasks: set[asyncio.Task[None]] = set()
        self.context = zmq.asyncio.Context()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._handle_exception)
        self._thread = threading.Thread(None, self._loop.run_forever, "bpcm-control", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """From another thread: run a coroutine on the control thread, and wait for its result."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def call(self, function: Callable[[], T]) -> T:
        """The same for a plain function. The control thread itself may call this too."""

        async def call() -> T:
            return function()

        return function() if threading.current_thread() is self._thread else self.run(call())

    def supervise(self, what: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that fails the world if it raises."""

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._crashed(what, error)

        def start() -> asyncio.Task[None]:
            self._tasks.add(task := self._loop.create_task(work))
            task.add_done_callback(ended)
            return task

        return self.call(start)

    def close(self, close_sockets: Callable[[], None]) -> None:
        """Cancel all tasks, have the sockets closed, and wait until these have sent everything."""

        async def stop() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            close_sockets()
            self.context.destroy(linger=0)  # this also closes what an interrupted start has left

        # The thread ends by itself, even if Ctrl-C interrupts this wait.
        stopped = asyncio.run_coroutine_threadsafe(stop(), self._loop)
        stopped.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        self._thread.join()
        stopped.result()
        self._loop.close()

    def _handle_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "exception" in context and "handle" in context:
            self._crashed("the control channel", context["exception"])
        else:
            loop.default_exception_handler(context)
