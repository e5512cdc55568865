"""The cost model against real runs on up to 16 hosts, and what it then says of larger jobs."""

from benchmarks import report, timing
from bpcm.plan import registry
from bpcm.plan.cost import NETWORK, Medium, Workload
from bpcm.plan.program import Layout
from testbed.hosts import Cluster
from testbed.ranks import run

#: Slow enough for two cores to drive sixteen hosts.
RAILS, NBYTES = [50, 50], 8 * 2**20
MEASURED, PROJECTED = (2, 4, 8, 16), (64, 256, 1024)


def estimate(nodes, per_node, nbytes, mbit):
    """The algorithm that BPCM would choose, and its time on rails of this summed rate."""

    class OnTheseRails(Workload):
        network = Medium(NETWORK.latency, NETWORK.overhead, mbit * 1e6 / 8)

    layout = Layout.of([rank // per_node for rank in range(nodes * per_node)])
    algorithm = registry.estimates("allreduce", Workload(layout, nbytes))[0][1]
    return algorithm.name, algorithm.cost(OnTheseRails(layout, nbytes))


def main():
    report.heading("8 MiB, a rank a host, 2 x 50 Mbit/s", "Algorithm", "Model", "Measured", "Error")
    for nodes in MEASURED:
        with Cluster(nodes, RAILS) as cluster:
            [seconds] = report.slowest(run(timing.allreduce_times, cluster.hosts, [NBYTES]))
        name, expected = estimate(nodes, 1, NBYTES, sum(RAILS))
        report.row(f"{nodes} hosts", name, expected, seconds, f"{expected / seconds - 1:+.0%}")
    sizes = 2**16, 25 * 2**20, 2**30
    report.heading("**Projection**: 8 ranks a node, 4 x 10 Gbit/s", *map(report.size, sizes))
    for nodes in (MEASURED[-1], *PROJECTED):
        estimates = (estimate(nodes, 8, nbytes, 40_000) for nbytes in sizes)
        report.row(f"{nodes} nodes", *(f"{report.duration(s)}, `{name}`" for name, s in estimates))
