"""Gives the collectives that callbacks start one order on all ranks.

A callback on a complete future runs at once, but on a rank where the future is still pending it
runs later, on another thread. So every rank keeps the order that it would have if all futures were
complete: a callback runs after those that were added before it, and a collective waits for them
too. The callbacks that a callback adds count as a part of it.

"Before" means by the same thread, or to a future of the same communicator. Threads that use
different communicators never wait for each other, because ranks may interleave them differently.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor

WARNING_SECONDS = 60


class Signal:
    """Something that happens once. It then lets go of its actions, and so of their tensors."""

    def __init__(self) -> None:
        self._happened = threading.Event()
        self._actions: list[Callable[[], None]] = []

    def set(self) -> None:
        with _lock:
            self._happened.set()
            actions, self._actions = self._actions, []
        # An action may set another signal, as at the end of a long chain. That must not recurse.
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
        if not self._happened.wait(seconds):
            raise TimeoutError

    def then(self, action: Callable[[], None]) -> None:
        with _lock:
            if not self._happened.is_set():
                self._actions.append(action)
                return
        action()


#: A callback's place in the order. It is set once that callback and all that it added have run.
Turn = Signal

#: The latest unfinished turn for each thread, running turn, communicator and operation. While this
#: is empty, nothing has to wait.
pending: dict[Hashable, Turn] = {}
_lock = threading.RLock()
#: A callback may wait for another future, so each running one needs a thread. Idle ones are reused.
_threads = ThreadPoolExecutor(1024, "bpcm-callback")


class _Running(threading.local):
    turn: Turn | None = None
    actions: deque[Callable[[], None]] | None = None


_running = _Running()


def wait(*comms: Hashable) -> None:
    """Waits for the callbacks that go before this thread's next collective on these."""
    for turn in _latest(_scopes(comms)):
        try:
            turn.wait(WARNING_SECONDS)
        except TimeoutError:
            logging.getLogger("bpcm").warning(
                "a collective has waited %d s for the callbacks of an earlier one's future, and "
                "for those that they add; they must end before it can start",
                WARNING_SECONDS,
            )
            turn.wait()


def wait_for_callbacks(operation: Hashable, seconds: float | None) -> None:
    """A callback does not wait, because it may be one of them or go before them."""
    for turn in [] if _running.turn else _latest([operation]):
        turn.wait(seconds)


def run_in_turn(
    ready: Signal,
    callback: Callable[[], None],
    comms: Iterable[Hashable],
    operations: Iterable[Hashable],
) -> None:
    """Runs the callback of a collective's future on another thread, once that is `ready`."""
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

    _after([ready, *earlier], lambda: run_elsewhere(run))


def run_elsewhere(task: Callable[[], None]) -> None:
    first = threading.Lock()

    def run_once() -> None:  # a pool that cannot start a thread raises, but keeps the task
        try:
            if first.acquire(blocking=False):
                task()
        except BaseException:
            logging.getLogger("bpcm").exception("a future's callback raised")

    try:
        _threads.submit(run_once)
    except RuntimeError:  # the interpreter is exiting, or the process can have no more threads
        outer, _running.actions = _running.actions, None  # the task may wait for other signals
        try:
            run_once()
        finally:
            _running.actions = outer


def _scopes(comms: Iterable[Hashable]) -> list[Hashable]:
    return [_running.turn] if _running.turn else [threading.get_ident(), *comms]


def _latest(keys: Iterable[Hashable]) -> list[Turn]:
    return [turn for key in keys if (turn := pending.get(key))]


def _after(signals: list[Signal], action: Callable[[], None]) -> None:
    if signals:
        signals[0].then(lambda: _after(signals[1:], action))
    else:
        action()
