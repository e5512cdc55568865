"""`bpcm run` and `bpcm bench` as a user calls them, from a checkout and from installed packages."""

import json
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from testbed.ranks import ROOT, clean_environment, free_port, run

BPCM = [sys.executable, "-m", "bpcm"]
SUM_OF_RANKS = """
import bpcm, numpy, os, sys
with bpcm.init() as comm:
    x = numpy.array([comm.rank])
    comm.allreduce(x)
    os.write(1, f"{x[0]} {sys.argv[1:]}\\n".encode())
"""


def call(*command, **options):
    options = {"env": clean_environment(), "timeout": 200} | options
    return subprocess.run(command, capture_output=True, text=True, **options)


def succeed(*command, **options):
    done = call(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def script(tmp_path):
    (tmp_path / "job.py").write_text(SUM_OF_RANKS)
    return tmp_path / "job.py"


def test_run_passes_arguments_on(script):
    output = succeed(*BPCM, "run", "-n", "3", script, "-n", "--help")
    assert output.splitlines() == ["3 ['-n', '--help']"] * 3


def test_run_on_two_hosts(cluster, script):
    hosts = cluster(2, [None]).hosts
    common = [*BPCM, "run", "-n", "2", "--nodes", "2", "--master-addr", hosts[0].address]
    command = [*hosts[1].prefix, *common, "--node-rank", "1", script]
    with subprocess.Popen(command, env=clean_environment()) as second:
        assert succeed(*hosts[0].prefix, *common, script).splitlines() == ["6 []"] * 2
    assert second.returncode == 0


@pytest.mark.slow
def test_torchrun(script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    assert succeed(*torchrun, "--master-port", str(free_port()), script).count("1 []") == 2


def test_run_ends_the_others_when_a_rank_fails():
    done = call(*BPCM, "run", "-n", "2", "sh", "-c", '[ "$RANK" = 1 ] && exit 7; sleep 1000')
    assert done.returncode == 7
    assert "rank 1 ended with status 7" in done.stderr


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_ranks_end_with_their_launcher(how):
    with psutil.Popen([*BPCM, "run", "-n", "2", "sleep", "1000"]) as launcher:
        while [child.name() for child in launcher.children()] != ["sleep"] * 2:
            time.sleep(0.02)
        ranks = launcher.children()
        getattr(launcher, how)()
    _, alive = psutil.wait_procs(ranks, timeout=2)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)


@pytest.mark.parametrize(
    "options", ["-d bfloat16 -o avg --shared", "-c broadcast", "-d int8 -o prod"]
)
@pytest.mark.slow
def test_bench_json(options):
    command = ["bench", "--local", "3", "--sizes", "0,10,1MiB", "-n", "2", "--json"]
    report = json.loads(succeed(*BPCM, *command, *options.split()))
    assert report["ranks"] == 3
    assert [r["wrong"] for r in report["results"]] == [0, 0, 0]
    last = report["results"][-1]
    assert last["size"] == 2**20
    assert last["algbw"] == pytest.approx(last["size"] / last["time_us"] / 1e3)


def bench_every_collective():
    import bpcm
    from bpcm.cli.measure import Benchmark

    names = "reduce allgather reduce_scatter alltoall gather scatter barrier"
    with bpcm.init() as comm:
        return [
            Benchmark(c, "int32", "max", False, 1, 0).measure(comm, 60_000) for c in names.split()
        ]


@pytest.mark.slow
def test_bench_knows_what_every_collective_should_give():
    results = run(bench_every_collective, 3)[0]
    assert [(size, wrong) for size, *_, wrong in results] == [(60_000, 0)] * 6 + [(0, 0)]


def test_bench_counts_wrong_elements():
    import bpcm
    from bpcm.cli.measure import Benchmark

    with bpcm.init(rank=0, size=1) as comm:
        comm.broadcast = lambda x: x[0, :3].fill(99)
        assert Benchmark("broadcast", "float32", "sum", False, 2, 0).measure(comm, 400).wrong == 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench --local 2 -d float33", "unknown dtype 'float33'"),
        ("bench --local 2 -c allreduse", "did you mean 'allreduce'"),
        ("bench --local 2 --sizes big", "'big' is not a size"),
        ("bench", "RANK is not set"),
        ("run missing.py", "missing.py: no such script"),
    ],
)
@pytest.mark.slow
def test_mistakes(arguments, cause):
    done = call(*BPCM, *arguments.split())
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_a_bare_install_runs_outside_the_checkout(tmp_path, source):
    tree = tmp_path / "tree"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--wheel", tree)
        [package] = tree.glob("dist/*.whl")
    else:
        commit = "-c user.name=test -c user.email=test@localhost commit -m test"
        for arguments in ("init", "add .", commit):
            succeed("git", "-C", tree, *arguments.split())
        package = f"git+file://{tree}"
    outside = {"env": clean_environment() | {"PYTHONPATH": ""}, "cwd": tmp_path}
    succeed(sys.executable, "-m", "venv", "env", **outside)
    succeed("env/bin/pip", "install", "--no-compile", package, **outside)
    shutil.rmtree(tree)
    rows = succeed("env/bin/bpcm", "bench", "--local", "2", **outside).splitlines()
    assert rows[1].split()[1:] == [
        "size",
        "count",
        "type",
        "redop",
        "time",
        "algbw",
        "busbw",
        "#wrong",
    ]
    assert [row.split()[-1] for row in rows[3:]] == ["0"] * 12
