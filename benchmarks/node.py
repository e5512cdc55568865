"""Allreduce on one node, beside Gloo and Open MPI."""

import json
import shutil
import subprocess

from benchmarks import report, timing
from testbed.ranks import ROOT, run

SIZES = [8, 64 * 2**10, 2**20, 25 * 2**20, 256 * 2**20]
OPEN_MPI = ROOT / ".cache/openmpi"
#: Its own choice, then recursive doubling, ring, segmented ring and Rabenseifner's.
MPI_ALGORITHMS = (0, 3, 4, 5, 6)


def best(runs):
    """Open MPI has a run for each algorithm, so the others get as many."""
    return [min(times) for times in zip(*map(report.slowest, runs), strict=True)]


def open_mpi_times():
    """The best of its algorithms at each size."""
    if not OPEN_MPI.exists():
        packages = ["python=3.11", "numpy", "mpi4py", "openmpi"]
        create = ["micromamba", "create", "-qy", "-p", OPEN_MPI, "-c", "conda-forge", *packages]
        subprocess.run(create, check=True, capture_output=True)
    runs = []
    for algorithm in MPI_ALGORITHMS:
        tuning = f"coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm {algorithm}"
        options = f"--allow-run-as-root -n 2 --mca pml ob1 --mca btl self,sm --mca {tuning}".split()
        program = [OPEN_MPI / "bin/python", timing.__file__, json.dumps(SIZES)]
        output = subprocess.check_output([OPEN_MPI / "bin/mpirun", *options, *program])
        runs.append(json.loads(output))
    return best(runs)


def torch_times(backend):
    return best([run(timing.torch_times, 2, SIZES, backend) for _ in MPI_ALGORITHMS])


def crowded():
    report.heading("One node, 8 ranks, `dist.all_reduce`", *map(report.size, SIZES[:-1]))
    for name in ("Gloo", "BPCM"):
        report.row(name, *report.slowest(run(timing.torch_times, 8, SIZES[:-1], name.lower())))


def main():
    two_ranks()
    crowded()


def two_ranks():
    report.heading("One node, 2 ranks, fp32", *map(report.size, SIZES))
    report.row("Gloo", *torch_times("gloo"))
    if OPEN_MPI.exists() or shutil.which("micromamba"):
        report.row("Open MPI", *open_mpi_times())
    else:
        report.row("Open MPI: not run, as installing it needs micromamba")
    report.row("BPCM, `dist.all_reduce`", *torch_times("bpcm"))
    for name, shared in (("NumPy arrays", False), ("`comm.empty`", True)):
        runs = [run(timing.bpcm_times, 2, SIZES, shared, fresh=True) for _ in MPI_ALGORITHMS]
        report.row(f"BPCM, {name}", *best(runs))
