"""A 25 MiB allreduce between two hosts, on shaped rails."""

import statistics

import numpy as np

from benchmarks import report, timing
from testbed.hosts import Cluster
from testbed.ranks import run

NBYTES = 25 * 2**20
MIXES = [[1000] * 4, [2000, 1000, 500, 500], [2000, 1000, 500, 100]]


def while_python_runs():
    import bpcm

    with bpcm.init() as comm:
        x = np.empty(NBYTES // 4, np.float32)

        def allreduce(x):
            work = comm.allreduce(x, async_op=True)
            while not work.done():
                statistics.fmean(range(100))

        return [timing.allreduce_seconds(allreduce, comm.barrier, x, comm.rank, comm.size)]


def main():
    columns = ("Line rate", "BPCM", "of line rate", "BPCM, main thread busy in Python")
    report.heading("Two hosts, 25 MiB; rails in Mbit/s", *columns, "Management link")
    for mix in MIXES:
        with Cluster(2, mix) as cluster:
            [ours] = report.slowest(run(timing.allreduce_times, cluster.hosts, [NBYTES]))
            [busy] = report.slowest(run(while_python_runs, cluster.hosts))
            management = sum(host.sent_bytes()["mgmt"] for host in cluster.hosts)
        line = NBYTES * 8 / (sum(mix) * 1e6)
        name = " + ".join(map(str, mix))
        report.row(name, line, ours, f"{line / ours:.0%}", busy, report.size(management))
