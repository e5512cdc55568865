"""From `import bpcm` to the end of the first collective, in a new process."""

import tempfile
import time

from benchmarks import report
from testbed.ranks import run


def seconds_to_first_sum():
    start = time.perf_counter()
    import numpy as np

    import bpcm

    with bpcm.init() as comm:
        comm.allreduce(np.ones(1000, np.float32))
        return time.perf_counter() - start


def main():
    report.heading("Import to first allreduce, 2 ranks", "First start", "Second start")
    for name, where in (("One node", 2), ("Two nodes", "ab")):
        with tempfile.TemporaryDirectory() as cache:
            options = {"env": {"BPCM_CACHE_DIR": cache}, "fresh": True}
            starts = [max(run(seconds_to_first_sum, where, **options)) for _ in range(2)]
        report.row(name, *(f"{seconds:.2f} s" for seconds in starts))
