"""The matrix between hosts."""

from benchmarks import matrix
from benchmarks.timing import SHAPES
from testbed.hosts import Cluster

SOME = ["allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast"]
#: Hosts, rails, the percentage of packets that the last rail loses, and the collectives.
SETTINGS = {
    "2 hosts, one unshaped link": (2, [None], 0, SHAPES),
    "4 hosts, one unshaped link each": (4, [None], 0, SHAPES),
    "8 hosts, one unshaped link each": (8, [None], 0, SOME),
    "2 hosts, 4 x 1000 Mbit/s": (2, [1000] * 4, 0, SHAPES),
    "2 hosts, 2000 + 1000 + 500 + 100": (2, [2000, 1000, 500, 100], 0, SHAPES),
    "3 hosts, 2 x 1000": (3, [1000] * 2, 0, SOME),
    "2 hosts, 4 x 1000; one is dead": (2, [1000] * 4, 100, SOME),
    "2 hosts, 4 x 1000; one loses 2%": (2, [1000] * 4, 2, SOME[:2]),
}


def measure(hosts, rails, loss, cases):
    with Cluster(hosts, rails) as cluster:
        cluster.cut(cluster.rails[-1], loss=loss)
        if loss == 100:  # the peers could hang on it, so they are told to keep off it
            cluster.rails.pop()
        # Where packets are lost, each of Open MPI's algorithms takes minutes.
        return matrix.measure(cluster, cases, forces_algorithms=not 0 < loss < 100)


def main():
    results = {}
    try:
        for setting, (hosts, rails, loss, names) in SETTINGS.items():
            dtypes = ["float32"] if rails[0] else ["float32", "bfloat16"]
            cases = matrix.cases_of(matrix.SIZES, dtypes, names)
            if (hosts, rails) == (2, [None]):
                cases.insert(2 * len(matrix.SIZES), ("allreduce", 256 * matrix.MIB, "float32"))
            results[setting] = measure(hosts, rails, loss, cases)
            matrix.allreduce_table(setting, results[setting])
    finally:  # it takes long, so Ctrl-C keeps what there is
        matrix.summary(results)
        matrix.draw(results, "network")
