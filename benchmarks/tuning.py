"""The online tuner beside an exhaustive search, on unlike networks."""

import time
from contextlib import ExitStack

import numpy as np

from benchmarks import report
from testbed.daemons import Daemon, sockets_of
from testbed.hosts import Cluster
from testbed.ranks import Ranks

MIB, STEPS = 2**20, 200
#: The rails, the percentage of packets that the last one loses, and the bytes.
NETWORKS = {
    "2000 + 1000 + 500 + 100 Mbit/s": ([2000, 1000, 500, 100], 0, 4 * MIB),
    "1000 + 1000, and 200 that loses 5%": ([1000, 1000, 200], 5, 2 * MIB),
    "One unshaped link": ([None], 0, 8 * MIB),
    "One node": (None, 0, 16 * MIB),
}


def seconds(comm, x):
    x[:] = comm.rank + 1
    comm.barrier()
    began = time.perf_counter()
    comm.allreduce(x)
    return time.perf_counter() - began


def exhaustive(nbytes):
    import bpcm
    from bpcm.cli.measure import Benchmark
    from bpcm.cli.sweep import sweep

    with bpcm.init(tune="off") as comm:
        return sweep(
            comm, Benchmark("allreduce", "float32", "sum", False, 2, 1), "allreduce", nbytes
        )[0]


def tuned_job(nbytes, steps, best):
    """Each step's seconds, beside those of the defaults and of the best settings, in turn."""
    import bpcm

    with bpcm.init() as comm:
        x = np.empty(nbytes // 4, np.float32)
        comms = (comm, comm.with_rules(), comm.with_rules(best))
        for each in comms[1:] * 5:
            seconds(each, x)
        times, chance = np.zeros((steps, len(comms))), np.random.default_rng(0)
        for step in range(steps):
            for index in chance.permutation(len(comms)):
                times[step, index] = seconds(comms[index], x)
        [(settings, _)] = comm.tuner.settings().values()
        return times.tolist(), settings


def measure(rails, loss, nbytes):
    with ExitStack() as stack:
        if rails:
            cluster = stack.enter_context(Cluster(2, rails))
            cluster.cut(cluster.rails[-1], loss=loss)
            where, daemons = cluster.hosts, [stack.enter_context(Daemon(h)) for h in cluster.hosts]
        else:
            where, daemons = 2, [stack.enter_context(Daemon())] * 2

        def run(function, *arguments):
            with Ranks(function, where, nbytes, *arguments, env=sockets_of(daemons)) as ranks:
                return ranks.results(timeout=900)[0]

        best = run(exhaustive)
        (first, found), (second, _) = run(tuned_job, STEPS + 100, best), run(tuned_job, 42, best)
    tuned, default, optimum = np.median(first[STEPS:], axis=0).tolist()
    # The first call of a job compiles its plan and connects.
    totals, again = np.sum(first[2:STEPS], axis=0), np.median(second[2:], axis=0)
    ratios = tuned / optimum, totals[0] / totals[2], totals[0] / totals[1], again[0] / again[2]
    print(f"<!-- exhaustive: {best or 'the defaults'}; tuner: {found} -->")
    return default, optimum, tuned, *(f"{ratio:.2f}" for ratio in ratios)


def main():
    columns = "Defaults", "Exhaustive", "Tuner", "Tuner / exhaustive"
    columns += "First 200 steps / exhaustive", "/ defaults", "Second job / exhaustive"
    report.heading("Allreduce, 2 ranks", *columns)
    for name, (rails, loss, nbytes) in NETWORKS.items():
        report.row(f"{name}; {report.size(nbytes)}", *measure(rails, loss, nbytes))
