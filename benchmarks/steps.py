"""Whole training steps: over Gloo, with the hook over Gloo, and over the backend."""

import statistics
import time

from benchmarks import peers, report
from testbed.gpus import own_gpu
from testbed.hosts import Cluster
from testbed.ranks import Ranks

WAYS = ("gloo", "hook", "bpcm")
SHARDED = "GPT-2-sized, FSDP2"
THE_USUAL = ["LSTM", "ResNet-50", "GPT-2-sized", SHARDED]


def trainer(name, way, groups, device, batch_scale):
    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    import bpcm.torch
    from benchmarks.models import MODELS

    torch.manual_seed(torch.distributed.get_rank())
    model, batch = (each.to(device) for each in MODELS[name.removesuffix(", FSDP2")](batch_scale))
    group = groups["bpcm" if way == "bpcm" else "gloo"]
    if name == SHARDED:
        for part in (*model.blocks, model):
            fully_shard(part, mesh=DeviceMesh.from_group(group, batch.device.type))
    else:
        options = {"process_group": group, "gradient_as_bucket_view": True}
        model = torch.nn.parallel.DistributedDataParallel(model, **options)
    if way == "hook":
        bpcm.torch.register(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        groups["gloo"].barrier().wait()
        began = time.perf_counter()
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        assert loss.isfinite().item()
        return time.perf_counter() - began

    return step


def step_seconds(name, ways, steps=7, on_gpu=False, batch_scale=1):
    """The ways take turns, step by step."""
    import torch.distributed as dist

    from bpcm import _torch_entry

    _torch_entry.register()  # a checkout that is not installed has no entry point
    dist.init_process_group("gloo")
    groups = {b: dist.new_group(backend=b) for b in ("gloo", "bpcm")}
    device = own_gpu() if on_gpu else "cpu"
    ways = [way for way in ways if (name, way) != (SHARDED, "hook")]
    trainers = [trainer(name, way, groups, device, batch_scale) for way in ways]
    seconds = [[step() for step in trainers] for _ in range(steps)]
    return dict(zip(ways, map(statistics.median, zip(*seconds[2:], strict=True)), strict=True))


def compare(setting, name, where, gloo_settings=({},), *options):
    found = {}
    for number, env in enumerate(gloo_settings[::-1]):
        with Ranks(
            step_seconds, where, name, WAYS[: 1 if number else 3], *options, env=env
        ) as ranks:
            by_rank = ranks.results(timeout=900)
        for way in by_rank[0]:
            found[way] = min(found.get(way, 1e9), max(each[way] for each in by_rank))
    cells = (
        f"{report.duration(found[way])}, {found['gloo'] / found[way]:.2f}x" if way in found else ""
        for way in WAYS[1:]
    )
    report.row(setting, name, found["gloo"], *cells)


def heading():
    report.heading("Training step", "Model", "Gloo", "BPCM's hook", "BPCM's backend")


def main():
    heading()
    for name in THE_USUAL:
        compare("One node, 2 ranks", name, 2)
    compare("One node, 2 ranks, batches of 16", "ResNet-50", 2, [{}], 7, False, 8)
    for name in THE_USUAL[:2]:
        compare("One node, 8 ranks", name, 8)
    for rails, names in (
        ([500] * 4, ["LSTM", "ResNet-50", "20 equal linear layers"]),
        ([2000, 1000, 500, 500], THE_USUAL),
    ):
        with Cluster(2, rails) as cluster:
            for name in names:
                setting = f"2 hosts, {' + '.join(map(str, rails))}"
                compare(setting, name, cluster.hosts, peers.gloo_interfaces(cluster), 5)
