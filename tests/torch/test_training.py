"""K-step averaging against one process, and the pipelined optimizer against the plain one."""

import copy
import io
import math
import wave

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import bpcm.torch
from bpcm.torch import Adaptive, KStepAverager
from testbed.ranks import ROOT, clean_environment, run
from tests.cli.test_commands import BPCM, succeed


def replica(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).double()
    model.register_buffer("mask", torch.tensor([0.1, -math.inf], dtype=torch.float32))
    return model


def take_step(model, rank, step):
    x = torch.randn(6, 4, generator=torch.manual_seed(100 * rank + step)).double()
    model.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def in_one_process(lengths, k, overlap):
    models, pending = [replica(0) for _ in lengths], None
    for start in range(0, max(lengths) + 1, k):
        counts = [max(min(length - start, k), 0) for length in lengths]
        for rank, model in enumerate(models):
            for step in range(start, start + counts[rank]):
                take_step(model, rank, step)
        states = [{n: t for n, t in model.state_dict().items() if n != "mask"} for model in models]
        for state, before in zip(states, pending[1], strict=True) if pending else ():
            for name in state:
                state[name] += pending[0][name] - before[name]
        if not sum(counts):
            break
        mean = {
            name: sum(c * s[name] for c, s in zip(counts, states, strict=True)) / sum(counts)
            if value.is_floating_point()
            else max(s[name] for s in states).clone()
            for name, value in states[0].items()
        }
        pending = (mean, copy.deepcopy(states)) if overlap and k in counts else None
        for model in () if pending else models:
            model.load_state_dict(mean, strict=False)
    return models[0].state_dict()


def k_step():
    with bpcm.init() as comm:
        for lengths, k, overlap in [
            ([12] * 3, 4, False),
            ([5, 14, 0], 3, False),
            ([9, 14, 4], 3, True),
        ]:
            model = replica(comm.rank)
            averager = KStepAverager(model, k, overlap=overlap, comm=comm)
            fresh = KStepAverager(restored := replica(9), k, overlap=overlap, comm=comm)
            for step in range(lengths[comm.rank]):
                take_step(model, comm.rank, step)
                averager.step()
                if step == 3:  # in the middle of an averaging, with overlap
                    torch.save((model.state_dict(), averager.state_dict()), saved := io.BytesIO())
                    model, averager = restored, fresh
                    states = torch.load(io.BytesIO(saved.getvalue()))
                    model.load_state_dict(states[0])
                    averager.load_state_dict(states[1])
            averager.finish()
            expected = in_one_process(lengths, k, overlap)
            torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-12)
        with pytest.raises(bpcm.ArgumentError, match="rank 1 and rank 0 differ in k"):
            KStepAverager(model, 2 + comm.rank, comm=comm)

        averager, ks = KStepAverager(model, 1, adaptive=Adaptive(1e-3, 9, 8), comm=comm), []
        for step in range(40):
            take_step(model, comm.rank, step)
            ks += [averager.k] * averager.step()
        return ks, [weight.tolist() for weight in (averager.finish() or model).parameters()]


def test_k_step_averaging_equals_one_process():
    first, *others = run(k_step, 3)
    assert others == [first] * 2
    assert first[0][:5] == [1, 1, 2, 4, 8]


def test_k_follows_the_cost_and_the_batch_grows_where_drift_forbids_that():
    rule = Adaptive(overhead=0.1, drift=0.1, max_k=64, max_batch_scale=2)
    assert rule.next(8, 1, cost_in_steps=1.2, drift=0.01) == (12, 1)
    assert rule.next(8, 1, cost_in_steps=0.01, drift=0.01) == (4, 1)
    assert rule.next(8, 1, cost_in_steps=50, drift=0.12) == (8, 2)
    assert rule.next(8, 2, cost_in_steps=50, drift=0.12) == (5, 2)


def convolutions(make_optimizer, pipelined, device="cpu", **options):
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(4)]
    net = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    outside = nn.Parameter(torch.ones(1, device=device))
    codec = options.pop("codec", None)
    ddp = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.005, **options)
    groups = [
        {"params": net[:1].parameters(), "lr": 0.02},
        {"params": [*net[1:].parameters(), outside]},
    ]
    optimizer = make_optimizer(groups, lr=0.01, weight_decay=0.1)
    bpcm.torch.register(ddp, optimizer if pipelined else None, codec=codec)
    torch.manual_seed(dist.get_rank())

    def backward():
        (ddp(torch.randn(2, 16, 5, 5, device=device)) * outside).square().mean().backward()

    return ddp, optimizer, backward


def pipelined_and_plain(device="cpu"):
    dist.init_process_group("gloo")
    for make, options in [
        (torch.optim.AdamW, {}),
        (lambda *a, **k: torch.optim.Adam(*a, **k, fused=True), {"gradient_as_bucket_view": True}),
        (lambda *a, **k: torch.optim.SGD(*a, **k, momentum=0.9), {"codec": "int8"}),
    ]:
        weights = []
        for pipelined in (False, True):
            ddp, optimizer, backward = convolutions(make, pipelined, device, **options)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
            for _ in range(5):
                optimizer.zero_grad()
                with ddp.no_sync():
                    backward()
                before = ddp.module[0].bias.clone()
                backward()
                assert torch.equal(before, ddp.module[0].bias) != pipelined
                optimizer.step()
                schedule.step()
            weights.append([p for group in optimizer.param_groups for p in group["params"]])
        torch.testing.assert_close(*weights, rtol=0, atol=0)

    for make in (torch.optim.SGD, lambda *a, **k: torch.optim.Adam(*a, **k, fused=True)):
        ddp, optimizer, backward = convolutions(make, True, device)
        scaler = torch.amp.GradScaler(device)
        scaler.scale(torch.ones(1, device=device))
        for meddle in (lambda d=ddp: nn.utils.clip_grad_norm_(d.parameters(), 1), None):
            backward()
            meddle and meddle()
            with pytest.raises(bpcm.ArgumentError, match="to clip or unscale"):
                optimizer.step() if meddle else scaler.step(optimizer)
    backward()
    with pytest.raises(RuntimeError, match="accumulate gradients under no_sync"):
        backward()


def test_the_pipelined_step_gives_the_same_weights():
    run(pipelined_and_plain, "ab")


@pytest.mark.slow
def test_the_speech_example_learns_tones(tmp_path):
    chance = np.random.default_rng(0)
    for digit in range(10):
        for index in range(15):
            tone = 3000 * np.sin(np.arange(2000) * (digit + 1) / 4) + chance.normal(0, 300, 2000)
            with wave.open(str(tmp_path / f"{digit}_made_{index}.wav"), "w") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(tone.astype("<i2").tobytes())
    script = ROOT / "examples/spoken_digits.py"
    env = clean_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    output = succeed(*BPCM, "run", "-n", "2", script, "--data", tmp_path, "--k", "2", env=env)
    assert output.endswith("100.0% of the test set\n")
