"""Turns BPCM's work into torch's futures, whose callbacks keep the order of `ordering`."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import torch

from bpcm.communicator import Communicator
from bpcm.engine.work import Work
from bpcm.errors import BpcmError
from bpcm.torch import internals, ordering

_log = logging.getLogger("bpcm")


class Origin(NamedTuple):
    """What a future hands down to the futures that are made from it."""

    #: The communicators of the collectives that it follows. Without any, its callbacks are not
    #: ordered: a message may well be sent only after the receiver's next collective.
    comms: Sequence[Hashable]
    works: Sequence[Work]
    #: Its GPUs.
    devices: Sequence[torch.device]


class _RunningCallback(threading.local):
    #: The communicators whose failures it has been given; None outside a callback.
    seen: list[Communicator] | None = None


_callback = _RunningCallback()


def _run_callback(callback: Callable[[Any], Any], future: Any, seen: list[Communicator]) -> Any:
    """A failure counts as reported only if the callback handles it, and does not pass it on."""
    outer, _callback.seen = _callback.seen, seen
    try:
        result = callback(future)
    finally:
        _callback.seen = outer
    while seen:
        seen.pop().note_reported()
    return result


class _Failure:
    """The value of a future that has failed.

    Python cannot put an error into a future that C++ code would see, and DDP crashes on a value
    that holds no tensor. But DDP pickles the value to find its tensors, and that can raise.

    It has only the error's text. The traceback leads back to the future, and the garbage collector
    cannot see a cycle that passes through C++.
    """

    def __init__(self, text: str, comm: Communicator | None) -> None:
        self._text, self._comm, self._was_seen = text, comm, False
        #: A future with GPUs pickles its own value as it is set, which tells the program nothing.
        self.is_set = False

    def report(self) -> str:
        self._was_seen |= self.is_set
        if self._comm and self.is_set:
            if _callback.seen is None:
                self._comm.note_reported()
            else:
                _callback.seen.append(self._comm)
        return self._text

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(self.report())

    def __str__(self) -> str:
        """For DDP's error if a hook has returned the future."""
        return f"the result of a failed operation ({self.report()})"

    def __del__(self) -> None:
        if not self._was_seen and not self._comm:
            _log.error("a future failed, and nobody waited for it: %s", self._text)


def _raise_failure(value: object) -> None:
    if isinstance(value, _Failure):
        raise RuntimeError(value.report())


@internals.untraced
class OrderedFuture(torch.futures.Future[Any]):
    def __init__(self, origin: Origin) -> None:
        super().__init__(devices=list(origin.devices))
        self.origin = origin
        self._completed = ordering.Signal()
        self._first_to_complete = threading.Lock()
        self._failed: tuple[Exception, _Failure] | None = None
        internals.check_value_with(self, _raise_failure)

    def wait(self) -> Any:
        self.wait_until_done()
        return self.value() if self._failed else super().wait()

    def value(self) -> Any:
        if not self._failed:
            return super().value()
        error, failure = self._failed
        failure.report()
        raise error

    def wait_until_done(self) -> None:
        """Unlike torch's wait, this lets Ctrl-C through."""
        self._completed.wait()

    def then(self, callback: Callable[[Any], Any]) -> "OrderedFuture":
        chained, seen = OrderedFuture(self.origin), list[Communicator]()

        def result() -> Any:
            try:
                return _run_callback(callback, self, seen)
            except BpcmError:
                raise
            except BaseException as error:  # torch's own futures raise this type and text
                text = "Got the following error when running the callback"
                raise RuntimeError(f"{text}: {type(error).__name__}: {error}") from error

        self._schedule(lambda: chained.complete(result, seen))
        return chained

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        def run() -> None:
            try:
                _run_callback(callback, self, [])
            except BaseException:
                _log.exception("a future's callback raised")

        self._schedule(run)

    def complete(self, result: Callable[[], Any], comms: Sequence[Communicator] = ()) -> None:
        """With what `result` returns or raises. If it raises, `comms` by then holds the
        communicator, if any, that is to report the failure in case nobody sees it."""
        if not self._first_to_complete.acquire(blocking=False):
            return
        try:
            self.set_result(result())
        except BaseException as error:
            cause = error if isinstance(error, Exception) else RuntimeError(repr(error))
            self._failed = (
                cause,
                _Failure(f"{type(cause).__name__}: {cause}", next(iter(comms), None)),
            )
            if not self.done():
                self._failed[1].is_set = not self.origin.devices
                self.set_result(self._failed[1])
            self._failed[1].is_set = True
        finally:
            self._completed.set()

    def _schedule(self, callback: Callable[[], None]) -> None:
        def run() -> None:
            # The future is complete, so torch calls it here, on streams that follow the result.
            torch.futures.Future.add_done_callback(self, internals.untraced(lambda _: callback()))

        comms, works, _ = self.origin
        if self.done():
            if comms:
                ordering.wait(*comms)
            run()
        elif comms:
            ordering.run_in_turn(self._completed, run, comms, works)
        else:
            self._completed.then(lambda: ordering.run_elsewhere(run))


@internals.untraced
class WorkFuture(OrderedFuture):
    """The future of an operation. `result` is a tensor or a list of them."""

    def __init__(
        self,
        work: Work | None,
        result: Any,
        device: torch.device | None,
        comm: Communicator,
        is_collective: bool = True,
    ) -> None:
        gpus = [device] if device and device.type == "cuda" else []
        super().__init__(Origin([comm] * is_collective, [work] if work else [], gpus))
        internals.wrap_collect_all(_collected)
        self._work, self._result, self._comm = work, result, comm
        if work and not work.done():
            work.add_done_callback(self._finish)
        else:
            self._finish()

    def wait_until_done(self) -> None:
        # Waiting for the work moves it on, even if this is the thread that completes futures.
        if self._work and not self.done():
            self._work.settle()
            self._finish()
        super().wait_until_done()

    def _finish(self, _: object = None) -> None:
        self.complete(self._outcome, [self._comm])

    def _outcome(self) -> Any:
        if self._work and self._work.error:
            raise self._work.error(False)
        return self._result


def _collected(all_done: Any, futures: list[Any]) -> Any:
    """`collect_all` makes its future in C++, where no subclass would see callbacks being added."""
    origins = [future.origin for future in futures if isinstance(future, OrderedFuture)]
    if not origins:
        return all_done
    comms, works, devices = (
        list(dict.fromkeys(chain(*parts))) for parts in zip(*origins, strict=True)
    )
    # A future of another kind may be waiting for the program's next collective.
    is_ordered = len(origins) == len(futures) and all(origin.comms for origin in origins)
    collected = OrderedFuture(Origin(comms * is_ordered, works, devices))

    def result() -> list[Any]:
        for future in futures:
            if future.done():  # one that has failed in C++ completes `all_done` early
                future.value()
        return futures

    all_done.add_done_callback(lambda _: collected.complete(result))
    return collected
