"""Whole DDP steps, with models of about 20 M weights and small batches, on 4 x 500 Mbit/s."""

import statistics
import time

from benchmarks import report
from benchmarks.rails import gloo_interfaces
from testbed.hosts import Cluster
from testbed.ranks import run

RAILS = [500] * 4
#: DDP's default; and small ones, which let Gloo spread a step over its interfaces.
BUCKETS_MIB = (25, 4)


def build(name):
    import torch
    from torch import nn

    from examples.language_model import LanguageModel

    if name == "LSTM language model":
        return LanguageModel(16_000, 512, 2), torch.randint(16_000, (2, 9))
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(20))), torch.randn(8, 1024)


def step_seconds(name, hooked, bucket_mib):
    import torch
    import torch.distributed as dist

    import bpcm.torch

    dist.init_process_group("gloo")
    model, batch = build(name)
    options = {"bucket_cap_mb": bucket_mib, "gradient_as_bucket_view": True}
    ddp = torch.nn.parallel.DistributedDataParallel(model, **options)
    if hooked:
        bpcm.torch.register(ddp)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1e-3)
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        optimizer.zero_grad()
        ddp(batch).mean().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    dist.destroy_process_group()
    return statistics.median(seconds[3:])


def main():
    columns = ("Buckets", "Line rate", "Gloo, one rail", "Gloo, all rails", "BPCM", "Speed-up")
    report.heading("DDP step, 4 x 500 Mbit/s", *columns)
    with Cluster(2, RAILS) as cluster:
        for name in ("LSTM language model", "20 equal linear layers"):
            weights = sum(weight.numel() for weight in build(name)[0].parameters())
            for bucket in BUCKETS_MIB:
                gloo = [
                    max(run(step_seconds, cluster.hosts, name, False, bucket, env=env))
                    for env in gloo_interfaces(cluster)
                ]
                ours = max(run(step_seconds, cluster.hosts, name, True, bucket))
                line = weights * 32 / (sum(RAILS) * 1e6)
                cells = (f"{name}, {weights / 1e6:.1f} M", f"{bucket} MiB", line, *gloo, ours)
                report.row(*cells, f"{min(gloo) / ours:.2f}x")
