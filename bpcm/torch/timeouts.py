"""A process group's default timeout, and the timeouts of single operations."""

import threading
from datetime import timedelta

import torch.distributed as dist

from bpcm.communicator import Communicator
from bpcm.config import load_config
from bpcm.engine.work import Work

#: The timeout in the options of an operation that has none of its own.
UNSET = timedelta(milliseconds=-1)


def chosen_seconds(timeout: timedelta) -> float | None:
    """Returns None for torch's default timeout, so that BPCM's own setting applies."""
    return None if timeout == dist.default_pg_timeout else _seconds(timeout)


def group_seconds(timeout: timedelta) -> float:
    """As on Gloo, a subgroup does not inherit the timeout that the default group was given."""
    return chosen_seconds(timeout) or load_config().timeout


class Timeouts:
    """While an operation with its own timeout runs, the communicator uses that timeout.

    Its expiry is then like any other: the job fails, and the error names the absent ranks.
    """

    def __init__(self, comm: Communicator, default: timedelta) -> None:
        self.default, self._comm, self._seconds = default, comm, group_seconds(default)
        self._limits: dict[Work, float] = {}
        self._lock = threading.Lock()

    def set_default(self, timeout: timedelta) -> None:
        with self._lock:
            self.default, self._seconds = timeout, _seconds(timeout)
            self._comm.set_timeout(self._seconds)
            self._apply_oldest()

    def limit(self, work: Work, timeout: timedelta) -> None:
        with self._lock:
            self._limits[work] = _seconds(timeout)
            self._apply_oldest()
        work.add_done_callback(self._lift)

    def _lift(self, work: Work) -> None:
        with self._lock:
            del self._limits[work]
            self._apply_oldest()

    def _apply_oldest(self) -> None:
        self._comm.set_timeout(next(iter(self._limits.values()), self._seconds), messages=False)


def _seconds(timeout: timedelta) -> float:
    return max(timeout.total_seconds(), 0.001)  # the communicator would read 0 as "not set"
