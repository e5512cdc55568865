"""K-step averaging on spoken digits, and the pipelined optimizer on a large language model."""

import os
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks import report
from testbed.hosts import Cluster
from testbed.ranks import Ranks, run

METHODS = {"ddp": "DDP", "kstep": "K = 8", "overlap": "K = 8, overlapped", "adaptive": "Adaptive K"}
SEEDS, EPOCHS, SLOW_RAIL = range(3), 8, 100


def curves(folder):
    import torch.distributed as dist

    from examples import spoken_digits

    dist.init_process_group("gloo")
    data = spoken_digits.load(Path(folder))
    return {m: [spoken_digits.train(data, m, 8, EPOCHS, seed) for seed in SEEDS] for m in METHODS}


def spoken_digits(folder):
    with Cluster(4, [SLOW_RAIL]) as cluster, Ranks(curves, cluster.hosts, folder) as ranks:
        found = {name: np.array(runs) for name, runs in ranks.results(timeout=1800)[0].items()}
    report.heading(
        f"Spoken digits, 4 hosts on {SLOW_RAIL} Mbit/s", "Test accuracy", "Mean", "Time", "of DDP's"
    )
    figure, axes = report.plot("Seconds of training", "Test accuracy, %")
    for colour, (method, runs) in enumerate(found.items()):
        seconds, accuracy = runs[:, -1].mean(axis=0).tolist()
        each = ", ".join(f"{a:.1%}" for a in runs[:, -1, 1])
        share = seconds / found["ddp"][:, -1, 0].mean()
        report.row(METHODS[method], each, f"{accuracy:.1%}", seconds, f"{share:.0%}")
        for seed, curve in enumerate(runs):
            label = None if seed else METHODS[method]
            axes.plot(curve[:, 0], 100 * curve[:, 1], f"C{colour}.-", label=label, linewidth=1)
    axes.set_ylim(top=100)
    axes.legend()
    report.save(figure, "spoken-digits")


def step_seconds(fused):
    import torch

    import bpcm.torch
    from examples.language_model import LanguageModel

    torch.distributed.init_process_group("gloo")
    trainers, words = [], torch.randint(16_000, (2, 9))
    for pipelined in (False, True):
        model = LanguageModel(16_000, 1024, 2)
        ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = torch.optim.Adam(ddp.parameters(), fused=fused)
        bpcm.torch.register(ddp, optimizer if pipelined else None)
        trainers.append((ddp, optimizer, []))
    for ddp, optimizer, seconds in trainers * 10:
        torch.distributed.barrier()
        began = time.perf_counter()
        optimizer.zero_grad()
        ddp(words).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    return [statistics.median(seconds[3:]) for *_, seconds in trainers]


def main():
    report.heading("LSTM of 50 M weights, 2 hosts on 2 x 1000 Mbit/s", "Plain", "Pipelined", "Gain")
    with Cluster(2, [1000] * 2) as cluster:
        for name, fused in (("Adam", False), ("Fused Adam", True)):
            plain, pipelined = report.slowest(run(step_seconds, cluster.hosts, fused))
            report.row(name, plain, pipelined, f"{plain / pipelined:.2f}x")
    if folder := os.environ.get("DIGITS"):
        spoken_digits(folder)
    else:
        print("\nNot run: spoken digits; set DIGITS to the folder of the recordings.")
