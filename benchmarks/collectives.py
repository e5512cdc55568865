"""The other collectives on shaped rails, each against its own bound; and plans for a large job."""

import time

from benchmarks import report
from testbed.hosts import Cluster
from testbed.ranks import run

NBYTES = 25 * 2**20
#: Hosts, and the rate of each of four rails. All hosts share this machine's cores.
CLUSTERS = [(2, 1000), (3, 500), (4, 250)]
COLLECTIVES = ["allreduce", "allgather", "reduce_scatter", "broadcast", "alltoall"]


def bus_bandwidths():
    import bpcm
    from bpcm.cli.measure import Benchmark

    with bpcm.init() as comm:
        results = [
            Benchmark(c, "float32", "sum", False, 7, 2).measure(comm, NBYTES) for c in COLLECTIVES
        ]
    assert not any(result.wrong for result in results)
    return [result.busbw for result in results]


def plan_seconds(algorithm, layout):
    from bpcm.plan.compiler import compile_plan

    start = time.perf_counter()
    compile_plan(algorithm.record(8, layout), 1)
    return time.perf_counter() - start


def main():
    from bpcm.plan import collectives, program, registry

    report.heading("25 MiB, of the bandwidth bound", *COLLECTIVES)
    for hosts, mbit in CLUSTERS:
        with Cluster(hosts, [mbit] * 4) as cluster:
            rates = run(bus_bandwidths, cluster.hosts)[0]
        report.row(
            f"{hosts} hosts, 4 x {mbit} Mbit/s",
            *(f"{rate * 8e3 / (4 * mbit):.0%}" for rate in rates),
        )

    layout = program.Layout.of([rank // 8 for rank in range(4096)])
    everything = (a for name in collectives.COLLECTIVES for a in registry.algorithms(name).values())
    times = {str(a): min(plan_seconds(a, layout) for _ in range(3)) for a in everything}
    report.heading("Slowest plans for 4,096 ranks", "To compile")
    for name in sorted(times, key=times.get, reverse=True)[:3]:
        report.row(name, times[name])
