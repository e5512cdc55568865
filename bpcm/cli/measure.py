"""Times one collective at one size, and counts the wrong elements of every call."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bpcm.buffers import dtype_name, numpy_dtype
from bpcm.errors import ArgumentError, suggest
from bpcm.kernels.dtypes import require_op
from bpcm.plan.collectives import COLLECTIVES

if TYPE_CHECKING:
    from bpcm.communicator import Communicator

Array = np.ndarray[Any, Any]

#: Inputs repeat with this period: a prime, so that a misplaced segment shows.
PERIOD = 4099
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
#: nccl-tests' factor from algorithm bandwidth to bus bandwidth.
_BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "allreduce": lambda n: 2 * (n - 1) / n,
    "broadcast": lambda n: 1,
    "barrier": lambda n: 0,
}


class Result(NamedTuple):
    size: int
    count: int  # type: ignore[assignment]
    dtype: str
    op: str
    time_us: float
    algbw: float
    busbw: float
    wrong: int


class Benchmark:
    def __init__(
        self, collective: str, dtype: str, op: str, shared: bool, iters: int, warmup: int
    ) -> None:
        if collective not in _BUS_FACTORS:
            raise ArgumentError(
                f"unknown collective {collective!r}; {suggest(collective, _BUS_FACTORS)}"
            )
        self._collective, self._dtype, self._op = COLLECTIVES[collective], numpy_dtype(dtype), op
        self._shared, self._iters, self._warmup = shared, iters, warmup
        if self._collective.reduces:
            require_op(op, dtype_name(self._dtype))

    def measure(self, comm: "Communicator", nbytes: int) -> Result:
        name = self._collective.name
        count = 0 if name == "barrier" else nbytes // self._dtype.itemsize
        x = (comm.empty if self._shared else np.empty)(count, self._dtype)
        given = np.resize(self._pattern(comm.rank, comm.size).astype(self._dtype), count)
        expected = np.resize(self._expected(comm.size), count)
        arguments = () if name == "barrier" else (x, self._op) if self._collective.reduces else (x,)
        call = functools.partial(getattr(comm, name), *arguments)

        seconds, wrong = np.zeros(self._warmup + self._iters), np.zeros(1, np.int64)
        for i in range(len(seconds)):
            x[:] = given
            comm.barrier()
            start = time.perf_counter()
            call()
            seconds[i] = time.perf_counter() - start
            comm.barrier()  # checking must not take a core from a rank that is still being timed
            wrong += np.count_nonzero(x != expected)
        comm.allreduce(seconds, "max")
        comm.allreduce(wrong)
        median = float(np.median(seconds[self._warmup :]))
        algbw = x.nbytes / median / 1e9
        op = self._op if self._collective.reduces else "none"
        busbw = algbw * _BUS_FACTORS[name](comm.size)
        return Result(
            x.nbytes, count, self._dtype.name, op, median * 1e6, algbw, busbw, int(wrong[0])
        )

    def _pattern(self, rank: int, size: int) -> Array:
        """Small integers, from at most four ranks an element, so that every dtype is exact."""
        values = np.random.default_rng(rank).integers(
            0, 2 if self._dtype.kind == "b" else 4, PERIOD
        )
        takes_part = (np.arange(PERIOD) + rank) % size < 4
        return np.where(takes_part, values, int(self._op in ("prod", "min", "band")))

    def _expected(self, size: int) -> Array:
        if not self._collective.reduces:
            return self._pattern(0, size).astype(self._dtype)
        patterns = (self._pattern(rank, size) for rank in range(size))
        total: Array = functools.reduce(_UFUNCS[self._op], patterns)
        return (total / size if self._op == "avg" else total).astype(self._dtype)
