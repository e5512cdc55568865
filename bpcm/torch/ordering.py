"""Makes collectives that are started by futures' callbacks run in the same order on all ranks.

A callback on a complete future runs at once. On a rank where the future is still pending it runs
later, on another thread, so ranks could start their collectives in different orders. To prevent
that, every rank keeps the order that it would have if all futures were complete:

- `run_in_turn` gives a deferred callback a *turn*. The callback starts once its future is complete
  and the earlier turns have ended. Its turn ends when it and all callbacks that it added have run.
- Every collective first calls `wait`, which blocks until the earlier turns have ended.

A turn is "earlier" if it has the same *scope*: the thread that added it, or its communicator.
Inside a callback, the only scope is that callback's turn. Threads that use different communicators
never wait for each other, because ranks may interleave them differently.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor

WARNING_SECONDS = 60


class Latch:
    """A one-shot event that runs actions. It then drops them, so that their tensors are freed."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._actions: list[Callable[[], None]] = []

    def set(self) -> None:
        with _lock:
            self._event.set()
            actions, self._actions = self._actions, []
        # Actions set further latches. Queue theirs, or a long chain would overflow the stack.
        if _running.actions is not None:
            _running.actions.extend(actions)
            return
        _running.actions = due = deque(actions)
        try:
            while due:
                due.popleft()()
        finally:
            _running.actions = None

    def wait(self, seconds: float | None = None) -> None:
        if not self._event.wait(seconds):
            raise TimeoutError

    def then(self, action: Callable[[], None]) -> None:
        with _lock:
            if not self._event.is_set():
                self._actions.append(action)
                return
        action()


#: A latch that is set when a callback's turn ends.
Turn = Latch

#: The latest unfinished turn of each scope and operation. While this is empty, nothing has to wait.
pending: dict[Hashable, Turn] = {}
_lock = threading.RLock()
#: A callback may wait for another future, so each running one needs a thread. Idle ones are reused.
_threads = ThreadPoolExecutor(1024, "bpcm-callback")


class _Running(threading.local):
    turn: Turn | None = None
    actions: deque[Callable[[], None]] | None = None


_running = _Running()


def wait(*comms: Hashable) -> None:
    """Waits for the callbacks that must run before this thread's next collective on `comms`."""
    for turn in _latest(_scopes(comms)):
        try:
            turn.wait(WARNING_SECONDS)
        except TimeoutError:
            logging.getLogger("bpcm").warning(
                "a collective has waited %d s for callbacks on an earlier collective's future; it "
                "cannot start until they, and the callbacks that they add, have returned",
                WARNING_SECONDS,
            )
            turn.wait()


def wait_for_callbacks(operation: Hashable, seconds: float | None) -> None:
    """Does nothing inside a callback, which could otherwise wait for itself or for a later one."""
    for turn in [] if _running.turn else _latest([operation]):
        turn.wait(seconds)


def run_in_turn(
    ready: Latch,
    callback: Callable[[], None],
    comms: Iterable[Hashable],
    operations: Iterable[Hashable],
) -> None:
    """Runs `callback` on a pool thread, once `ready` is set and the earlier turns have ended."""
    turn, scopes = Turn(), _scopes(comms)
    keys = [*scopes, *operations]
    with _lock:
        earlier = _latest(scopes)
        pending.update(dict.fromkeys(keys, turn))

    def run() -> None:
        outer, _running.turn = _running.turn, turn
        try:
            callback()
        finally:
            _running.turn = outer
            _after(_latest([turn]), finish)

    def finish() -> None:
        with _lock:
            for key in keys:
                if pending.get(key) is turn:
                    del pending[key]
        turn.set()

    _after([ready, *earlier], lambda: run_in_pool(run))


def run_in_pool(task: Callable[[], None]) -> None:
    first = threading.Lock()

    def run_once() -> None:  # a pool that cannot start a thread raises, but may still run the task
        try:
            if first.acquire(blocking=False):
                task()
        except BaseException:
            logging.getLogger("bpcm").exception("a future's callback raised")

    try:
        _threads.submit(run_once)
    except RuntimeError:  # the interpreter is exiting, or the process can have no more threads
        outer, _running.actions = _running.actions, None  # the task may wait for other latches
        try:
            run_once()
        finally:
            _running.actions = outer


def _scopes(comms: Iterable[Hashable]) -> list[Hashable]:
    return [_running.turn] if _running.turn else [threading.get_ident(), *comms]


def _latest(keys: Iterable[Hashable]) -> list[Turn]:
    return [turn for key in keys if (turn := pending.get(key))]


def _after(latches: list[Latch], action: Callable[[], None]) -> None:
    if latches:
        latches[0].then(lambda: _after(latches[1:], action))
    else:
        action()
