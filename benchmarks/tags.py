"""Many sends and receives with distinct tags, all posted at once, in opposite orders."""

import statistics
import time

from benchmarks import report
from testbed.ranks import run

COUNTS = [1000, 10_000, 100_000]


def seconds_for_tags(counts):
    import numpy as np

    import bpcm

    def once(count):
        x, outs = np.full(1, comm.rank), np.full((count, 1), -1)
        comm.barrier()
        began = time.perf_counter()
        works = [comm.recv(outs[tag], peer, tag, async_op=True) for tag in range(count)]
        works += [comm.send(x, peer, tag, async_op=True) for tag in reversed(range(count))]
        for work in works:
            work.wait()
        seconds = time.perf_counter() - began
        assert (outs == peer).all()
        return seconds

    with bpcm.init() as comm:
        peer = 1 - comm.rank
        return [statistics.median(once(count) for _ in range(3)) for count in counts]


def main():
    report.heading("Messages of 8 B each way, 2 ranks", *(f"{count:,} tags" for count in COUNTS))
    for name, where in (("One node", 2), ("Two nodes", "ab")):
        report.row(name, *report.slowest(run(seconds_for_tags, where, COUNTS)))
