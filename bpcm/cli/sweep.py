"""An exhaustive search of one collective's settings at one size."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from bpcm.cli.measure import Benchmark
from bpcm.communicator import Communicator
from bpcm.errors import BpcmError
from bpcm.plan import registry
from bpcm.tuning.choice import KIB, MIB
from bpcm.tuning.search import MARGIN

SEGMENTS = (16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB)
WINDOWS = (2, 8, 32, 128)
FINALISTS, FINAL_ROUNDS = 5, 5
Settings = dict[str, Any]


def sweep(
    comm: Communicator, benchmark: Benchmark, collective: str, nbytes: int
) -> tuple[Settings, float, float]:
    """Returns the best settings, their time in seconds, and the time with the default settings."""

    def seconds(settings: Settings) -> float:
        result = benchmark.measure(comm.with_rules(settings), nbytes)
        if result.wrong:
            raise BpcmError(f"with {settings}, {result.wrong} elements were wrong")
        return result.time_us / 1e6

    seconds({})  # a first run lets the lanes measure each rail's bandwidth
    ranked = sorted(_all_settings(comm, collective, nbytes), key=seconds)
    # The best of many noisy times is mostly luck, so the fastest few are timed again, interleaved.
    finalists = [{}, *ranked[:FINALISTS]]
    rounds = [[seconds(each) for each in finalists] for _ in range(FINAL_ROUNDS)]
    default, *times = map(statistics.median, zip(*rounds, strict=True))
    if min(times) > MARGIN * default:
        return {}, min(default, *times), default
    return ranked[times.index(min(times))], min(times), default


def _all_settings(comm: Communicator, collective: str, nbytes: int) -> Iterator[Settings]:
    shapes = [
        {"segment": segment, "window": window}
        for segment, window in itertools.product(SEGMENTS, WINDOWS)
        # A segment or window far larger than the buffer behaves like a smaller one.
        if (segment < 4 * nbytes or segment == SEGMENTS[0])
        and (segment * window < 4 * nbytes or window == WINDOWS[0])
    ]
    algorithms = registry.algorithms(collective)
    for name, shape, rails in itertools.product(algorithms, shapes, _sets_of_rails(comm)):
        yield {"algorithm": name} | shape | rails


def _sets_of_rails(comm: Communicator) -> list[Settings]:
    """All rails; and, if every rank has the same rail names, all but rank 0's slowest rail."""
    rates = {path.rail: path.bytes_per_second or 0 for path in comm.paths()}
    names = " ".join(sorted(rates, key=rates.__getitem__)).encode().ljust(1024)
    comm.broadcast(theirs := np.frombuffer(names[:1024], np.uint8).copy())
    slowest_first = theirs.tobytes().decode().split()
    comm.allreduce(alike := np.array([set(slowest_first) == set(rates)]), "min")
    return [{}, {"rails": slowest_first[1:]}] if alike[0] and len(rates) > 1 else [{}]
