"""From `bpcm.init()` to the end of the first collective, in processes that have had a world."""

import statistics
import time
from contextlib import suppress

import numpy as np

import bpcm
from benchmarks import report
from testbed.hosts import Cluster
from testbed.ranks import run

ROUNDS = 11


def second_worlds(first_is):
    """The hosts share a clock, so a round lasts from the last rank's start to the last's sum."""
    rounds = []
    for _ in range(ROUNDS):
        with bpcm.init() as first:
            first.allreduce(start := np.array([time.monotonic() + 0.5], np.float64), "max")
            time.sleep(0.1)  # a failure must not reach a rank that is still in that call
            with suppress(bpcm.MismatchError):
                first.allreduce(np.ones(1000 + first.rank * (first_is == "failed"), np.float32))
            if first_is != "open":
                first.close()
            time.sleep(max(start[0] - time.monotonic(), 0))
            began = time.monotonic()
            with bpcm.init() as second:
                second.allreduce(x := np.ones(1000, np.float32))
                rounds.append((began, time.monotonic()))
                assert (x == second.size).all()
                time.sleep(0.2)  # closing would take a core from the ranks that are still timed
    return rounds


def main():
    cases = "closed", "failed", "open"
    title = "A second world's first allreduce on 4 hosts; the first world is"
    report.heading(title, *(case.capitalize() for case in cases))
    for rails in (1, 2, 4):
        with Cluster(4, [None] * rails) as cluster:
            times = [np.max(run(second_worlds, cluster.hosts, case), axis=0) for case in cases]
        medians = (statistics.median(end - start for start, end in rounds) for rounds in times)
        report.row(f"{rails} x unshaped", *(f"{1000 * seconds:.0f} ms" for seconds in medians))
