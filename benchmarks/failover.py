"""Uneven, changing and failing rails; and how soon a lost rank is named."""

import os
import random
import signal
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks import report
from testbed.faults import sums_until_told
from testbed.hosts import Cluster
from testbed.ranks import Ranks

NBYTES = 25 * 2**20


def timed_sums(folder):
    """The start and end of every call."""
    import bpcm

    with bpcm.init() as comm:
        x, stop, calls = np.empty(NBYTES // 4, np.float32), np.zeros(1), []
        while not stop[0]:
            x[:] = comm.rank + 1
            stop[0] = Path(folder, "stop").exists()
            comm.allreduce(stop)
            start = time.time()
            comm.allreduce(x)
            calls.append((start, time.time()))
            assert x.min() == x.max() == 3
            if len(calls) == 20:
                print("running", flush=True)
        return {"calls": calls, "failures": sum(path.failures for path in comm.paths())}


@contextmanager
def running(function, rails, *arguments):
    with Cluster(2, rails) as cluster, tempfile.TemporaryDirectory() as folder:  # noqa: SIM117
        with Ranks(function, cluster.hosts, folder, *arguments) as ranks:
            ranks.reached("running")
            yield cluster, ranks, (outcome := {})
            Path(folder, "stop").touch()
            outcome |= ranks.results()[0]


def efficiencies(calls, rails):
    return [NBYTES * 8 / (sum(rails) * 1e6) / (end - start) for start, end in calls]


def summary(shares):
    return f"{statistics.median(shares):.0%}", f"{min(shares):.0%}"


def mixes():
    report.heading(
        "25 MiB, rails in Mbit/s, of their sum", "Call 1", "Call 3", "Median from 3", "Worst from 3"
    )
    chance = random.Random(int(os.environ.get("SEED", 1)))
    drawn = [[chance.randrange(50, 1500, 10) for _ in range(count)] for count in (2, 3, 5)]
    for rails in ([2000, 1000, 500, 100], *drawn):
        with running(timed_sums, rails) as (_, _, outcome):
            pass
        shares = efficiencies(outcome["calls"], rails)
        report.row(
            " + ".join(map(str, rails)),
            f"{shares[0]:.0%}",
            f"{shares[2]:.0%}",
            *summary(shares[2:]),
        )


def speed_changes():
    report.heading(
        "One of 2000 + 1000 + 500 + 100 changes, of the new sum",
        "Median from 1 s",
        "Worst from 1 s",
    )
    rails, periods = [2000, 1000, 500, 100], []
    with running(timed_sums, rails) as (cluster, _, outcome):
        for rail, mbit in ((0, 200), (0, 2000), (3, 1000), (3, 100)):
            name, rails[rail] = f"{rails[rail]} to {mbit}", mbit
            cluster.shape(f"rail{rail}", mbit)
            periods.append((name, time.time(), list(rails)))
            time.sleep(2.5)
    for name, since, speeds in periods:
        calls = [
            (start, end) for start, end in outcome["calls"] if since + 1 < start < end < since + 2.5
        ]
        report.row(name, *summary(efficiencies(calls, speeds)))


def failing_rails():
    report.heading(
        "One of 4 x 1000 fails, 4 MB calls", "Longest stall", "Carries data after its repair"
    )
    for fault in ("drops everything", "is set down"):
        stalls, returns = [], []
        for outage in (1, 3, 8):
            with running(sums_until_told, [1000] * 4, [1_000_001], {}) as (cluster, _, outcome):
                cluster.cut("rail0") if fault.startswith("drops") else cluster.hosts[0].ip(
                    "link set rail0 down"
                )
                time.sleep(outage)
                repaired = time.time()
                cluster.repair("rail0")
                time.sleep(5)
            calls = outcome["calls"][2:]
            seconds = [end - start for start, end, _ in calls]
            stalls.append(max(seconds) - statistics.median(seconds))
            idle = max(sent[0] for _, end, sent in calls if end < repaired)
            returns.append(next(end for _, end, sent in calls if sent[0] > idle + 10**6) - repaired)
        report.row(f"It {fault}", max(stalls), max(returns))


def until_failure():
    import bpcm

    comm, x = bpcm.init(), np.zeros(1_000_000, np.float32)
    comm.allreduce(x)
    print("running", flush=True)
    try:
        while True:
            comm.allreduce(x)
    except bpcm.RankDiedError:
        return time.time()


def lost_and_slow_ranks():
    report.heading("4 ranks on 2 nodes", "Named by all after")
    for victim in (0, 3):
        with Ranks(until_failure, "aabb") as ranks:
            ranks.reached("running")
            ranks.processes[victim].kill()
            killed = time.time()
            report.row(f"Rank {victim} is killed", max(ranks.results([1, 2, 3 - victim])) - killed)
    with running(timed_sums, [1000] * 4) as (_, ranks, outcome):
        os.kill(ranks.processes[1].pid, signal.SIGSTOP)
        time.sleep(30)
        os.kill(ranks.processes[1].pid, signal.SIGCONT)
        time.sleep(1)
    report.row("A rank is stopped for 30 s", f"no error; {outcome['failures']} rails marked dead")


def waits_in_backward():
    import torch

    import bpcm.torch

    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.distributed.init_process_group("gloo")
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    bpcm.torch.register(ddp)
    print("running", flush=True)
    time.sleep(100) if torch.distributed.get_rank() else ddp(torch.ones(4)).sum().backward()


def ctrl_c():
    with Ranks(waits_in_backward, "ab", fresh=True) as ranks:
        ranks.reached("running")
        time.sleep(1)
        os.kill(ranks.processes[0].pid, signal.SIGINT)
        pressed = time.time()
        ranks.processes[0].join()
        report.heading("Ctrl-C", "The process has ended after")
        report.row("During backward", time.time() - pressed)


def main():
    for part in (mixes, speed_changes, failing_rails, lost_and_slow_ranks, ctrl_c):
        part()
