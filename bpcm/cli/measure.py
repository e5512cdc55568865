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

#: Inputs repeat with this period. It is a prime, so that a misplaced segment gives wrong values.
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
    "reduce": lambda n: 1,
    "barrier": lambda n: 0,
    **dict.fromkeys(
        ("allgather", "reduce_scatter", "alltoall", "gather", "scatter"), lambda n: (n - 1) / n
    ),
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
        """`nbytes` is the size of the larger buffer, as in nccl-tests."""
        collective, blocks = self._collective, self._collective.most_blocks(comm.size)
        count = 0 if collective.name == "barrier" else nbytes // self._dtype.itemsize // blocks
        inputs = (collective.input or collective.output).count(comm.size, comm.rank == 0)
        given, expected = np.empty((inputs, count), self._dtype), self._expected(comm, count)
        for block in range(inputs):
            given[block] = np.resize(self._pattern(comm.rank, block, comm.size), count)
        make = comm.empty if self._shared else np.empty
        out = x = make(given.shape, self._dtype)
        arrays = [] if collective.name == "barrier" else [x]
        if collective.input:
            arrays.insert(0, out := make(expected.shape, self._dtype))
        options = {"op": self._op} if collective.reduces else {}
        call = functools.partial(getattr(comm, collective.name), *arrays, **options)

        seconds, wrong = np.zeros(self._warmup + self._iters), np.zeros(1, np.int64)
        for i in range(len(seconds)):
            out[:] = 0
            x[:] = given
            comm.barrier()
            start = time.perf_counter()
            call()
            seconds[i] = time.perf_counter() - start
            comm.barrier()  # checking must not take a core from a rank that is still being timed
            wrong += np.count_nonzero(out != expected)
        comm.allreduce(seconds, "max")
        comm.allreduce(wrong)
        median = float(np.median(seconds[self._warmup :]))
        size = count * blocks * self._dtype.itemsize
        algbw = size / median / 1e9
        busbw = algbw * _BUS_FACTORS[collective.name](comm.size)
        op = options.get("op", "none")
        return Result(size, count, self._dtype.name, op, median * 1e6, algbw, busbw, int(wrong[0]))

    def _pattern(self, rank: int, block: int, size: int) -> Array:
        """Small integers. At most four ranks take part in a sum, so that every dtype is exact."""
        limit = 2 if self._dtype.kind == "b" else 4
        values = np.random.default_rng([rank, block]).integers(0, limit, PERIOD)
        takes_part = ((np.arange(PERIOD) + rank) % size < 4) | (not self._collective.reduces)
        return np.where(takes_part, values, int(self._op in ("prod", "min", "band")))

    def _expected(self, comm: "Communicator", count: int) -> Array:
        collective = self._collective
        outputs = collective.output.count(comm.size, comm.rank == 0)
        expected = np.empty((outputs, count), self._dtype)
        combine = _UFUNCS[self._op if collective.reduces else "sum"]
        for block in range(len(expected)):
            origins = collective.origins(comm.rank, block, comm.size, 0)
            patterns = (self._pattern(*origin, comm.size) for origin in origins)
            total: Array = functools.reduce(combine, patterns)
            averaged = collective.reduces and self._op == "avg"
            expected[block] = np.resize(total / len(origins) if averaged else total, count)
        return expected
