"""Shares between jobs, and what the daemon and the engine cost in processor time and memory."""

import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import zmq

from benchmarks import report
from bpcm.daemon import protocol
from testbed.daemons import Daemon, sockets_of
from testbed.hosts import Cluster
from testbed.ranks import Ranks, run

NBYTES = 25 * 2**20


def sums(folder, nbytes=NBYTES):
    """When each call ended."""
    import bpcm

    with bpcm.init() as comm:
        x, stop, ends = np.ones(nbytes // 4, np.float32), np.zeros(1), []
        print("running", flush=True)
        while not stop[0]:
            stop[0] = Path(folder, "stop").exists()
            for work in [comm.allreduce(each, "max", async_op=True) for each in (x, stop)]:
                work.wait()
            ends.append(time.time())
        return ends


@contextmanager
def job(cluster, daemons, weight, *arguments):
    env = [each | {"BPCM_WEIGHT": str(weight)} for each in sockets_of(daemons)]
    with tempfile.TemporaryDirectory() as folder:  # noqa: SIM117
        with Ranks(sums, cluster.hosts, folder, *arguments, env=env) as ranks:
            ranks.reached("running")
            yield (ends := [])
            Path(folder, "stop").touch()
            ends += ranks.results()[0]


def share(ends, start, stop, rails, nbytes=NBYTES):
    """Of the rails' summed rate."""
    calls = np.diff(np.interp([start, stop], ends, range(len(ends))))[0]
    return calls * nbytes * 8 / (stop - start) / (sum(rails) * 1e6)


def shares():
    columns = "First", "Second", "Ratio", "Together", "Second, 1 s after the first ends"
    report.heading("Rails in Mbit/s", "Weights", *columns)
    cases = [([1000] * 2, 3, 1), ([1000, 400, 100], 3, 1), ([1000] * 2, 1, 1), ([1000] * 2, 9, 1)]
    for rails, *weights in cases:
        with ExitStack() as stack:
            cluster = stack.enter_context(Cluster(2, rails))
            daemons = [stack.enter_context(Daemon(host)) for host in cluster.hosts]
            with job(cluster, daemons, weights[1], 4 * 2**20) as second:
                with job(cluster, daemons, weights[0]) as first:
                    start = time.time() + 1.5
                    time.sleep(9)
                time.sleep(2)
        parts = [
            share(first, start, start + 7, rails),
            share(second, start, start + 7, rails, 2**22),
        ]
        after = share(second, first[-1] + 1, first[-1] + 1.5, rails, 2**22)
        cells = (
            *(f"{part:.0%}" for part in parts),
            f"{parts[0] / parts[1]:.2f}",
            f"{sum(parts):.0%}",
        )
        report.row(
            " + ".join(map(str, rails)), "{} and {}".format(*weights), *cells, f"{after:.0%}"
        )


def core_share(action):
    began, spent = time.perf_counter(), time.process_time()
    action()
    return (time.process_time() - spent) / (time.perf_counter() - began)


def costs():
    import bpcm

    with bpcm.init() as comm:
        x, small = np.ones(NBYTES // 4, np.float32), np.ones(1)

        def in_the_background():
            for _ in range(10):
                work = comm.allreduce(x, async_op=True)
                while not work.done():
                    time.sleep(0.01)

        def small_call():
            began = time.perf_counter()
            comm.allreduce(small)
            return time.perf_counter() - began

        comm.allreduce(x)
        usage = [
            core_share(in_the_background),
            core_share(lambda: [comm.allreduce(x) for _ in range(10)]),
        ]
        usual = statistics.median(small_call() for _ in range(100))
        time.sleep(1)
        usage.append(core_share(lambda: time.sleep(20)))
        time.sleep(1 - time.time() % 1)  # both ranks call at the same moment
        return [*usage, usual, small_call()]


def daemon_with_clients(count):
    with Daemon() as daemon, zmq.Context() as context, ExitStack() as stack:
        for rank in range(count):
            link = stack.enter_context(context.socket(zmq.DEALER))
            link.linger = 0
            link.connect(f"ipc://{daemon.socket}")
            link.send(protocol.pack(protocol.Attach(f"{rank // 8}", "", rank, count, 1, [], [0])))
            link.recv()
        assert sum(len(job.ranks) for job in daemon.jobs()) == count
        process = psutil.Process(daemon.process.pid)
        time.sleep(2)
        return process.cpu_percent(20) / 100, process.memory_info().rss


def training_steps(count):
    """When each DDP step ended."""
    import torch

    import bpcm.torch

    torch.distributed.init_process_group("gloo")
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2000, 2000))
    comm, ends = bpcm.torch.register(ddp).comm, []
    for step in range(count):
        ddp(torch.ones(2000)).sum().backward()
        ends.append(time.time())
        print("running" * (step > 5), flush=True)
    assert comm.has_daemon
    return ends


def kills(cluster, daemons):
    with Ranks(training_steps, cluster.hosts, 80, env=sockets_of(daemons)) as ranks:
        ranks.reached("running")
        time.sleep(3)
        killed_at = time.time()
        for daemon in daemons:
            daemon.process.kill()
            daemon.process.wait()
        time.sleep(1)
        for daemon in daemons:
            daemon.start()
        ends = np.array(ranks.results()[0][5:])
    before, after = (np.diff(ends)[side] for side in (ends[1:] < killed_at, ends[1:] >= killed_at))
    report.heading("DDP steps", "Median", "Longest")
    for name, steps in (("Before", before), ("From `kill -9` of both daemons on", after)):
        report.row(name, float(np.median(steps)), float(steps.max()))


def main():
    shares()
    with (
        Cluster(2, [1000]) as cluster,
        Daemon(cluster.hosts[0]) as a,
        Daemon(cluster.hosts[1]) as b,
    ):
        *usage, usual, first = report.slowest(run(costs, cluster.hosts, env=sockets_of([a, b])))
        kills(cluster, [a, b])
    idle, memory = daemon_with_clients(256)
    report.heading("On one rail of 1 Gbit/s", "")
    for name, part in zip(
        ("An asynchronous transfer", "A blocking one", "An idle rank"), usage, strict=True
    ):
        report.row(name, f"{part:.1%} of a core")
    report.row("An idle daemon with 256 clients", f"{idle:.1%} of a core; {report.size(memory)}")
    report.row(
        "8 B after 20 s of idling", f"{report.duration(first)}; else {report.duration(usual)}"
    )
