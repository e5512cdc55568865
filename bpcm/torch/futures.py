"""Turns BPCM's work into torch's futures."""

from typing import TypeVar

import torch

from bpcm.engine.work import Work
from bpcm.errors import BpcmError

T = TypeVar("T")


def future_of(work: Work, result: T) -> torch.futures.Future[T]:
    future: torch.futures.Future[T] = torch.futures.Future()

    def complete(work: Work) -> None:
        try:
            work.wait()
        except BpcmError as error:
            future.set_exception(error)  # type: ignore[arg-type]
        else:
            future.set_result(result)

    # DDP crashes on a future that was given an exception, but not on one chained to it.
    chained = future.then(lambda done: done.value())
    work.add_done_callback(complete)
    return chained
