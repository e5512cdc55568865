"""What codecs and the skipping of zeros gain on shaped rails, and cost on a fast link."""

import statistics
import time

import numpy as np

from benchmarks import report
from testbed.hosts import Cluster
from testbed.ranks import run

ROWS, WIDTH = 12_800, 512
#: The part of the rows that is not zero, the codec, and whether zeros are skipped.
CASES = {
    "Dense": (1, None, False),
    "Dense, looking for zeros": (1, None, True),
    "90% zero rows": (0.1, None, True),
    "bf16": (1, "bf16", True),
    "fp16": (1, "fp16", True),
    "int8": (1, "int8", True),
}


def gradient(rank, density):
    chance = np.random.default_rng(rank)
    rows = chance.standard_normal((ROWS, WIDTH), np.float32)
    rows[chance.random(ROWS) >= density] = 0
    return rows


def times():
    import bpcm

    with bpcm.init(skip_zeros=False, tune="off") as plain, bpcm.init(tune="off") as skipping:
        given = {density: [gradient(r, density) for r in (0, 1)] for density in (1, 0.1)}
        x, residual, seconds = *np.zeros((2, ROWS, WIDTH), np.float32), {name: [] for name in CASES}
        for _ in range(15):
            for name, (density, codec, skips) in CASES.items():
                comm, options = skipping if skips else plain, {"codec": codec}
                options |= {"residual": residual} if codec == "int8" else {}
                x[:] = given[density][comm.rank]
                comm.barrier()
                began = time.perf_counter()
                comm.allreduce(x, **options)
                seconds[name].append(time.perf_counter() - began)
                comm.barrier()
                assert np.abs(x - sum(given[density])).max() <= (0.3 if codec else 0)
        return [statistics.median(each[3:]) for each in seconds.values()]


def main():
    report.heading("Two hosts, 25 MiB", *CASES)
    for name, rails in (
        ("4 x 1000 Mbit/s", [1000] * 4),
        ("1000 Mbit/s", [1000]),
        ("Unshaped", [None]),
    ):
        with Cluster(2, rails) as cluster:
            dense, *others = report.slowest(run(times, cluster.hosts))
        report.row(name, dense, *(f"{dense / seconds:.2f}x" for seconds in others))
