"""DDP through the hook against DDP over Gloo."""

import copy
import io
import subprocess
import sys

import pytest

from testbed.ranks import ROOT, clean_environment, run


def train(hooked, **options):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    import bpcm.torch
    from examples.language_model import LanguageModel

    torch.manual_seed(0)
    ddp = DistributedDataParallel(LanguageModel(3000, 128, 2), bucket_cap_mb=0.5, **options)
    state = bpcm.torch.register(ddp) if hooked else None
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.5, momentum=0.9)
    sampler = torch.Generator().manual_seed(torch.distributed.get_rank())
    for _ in range(6):
        optimizer.zero_grad()
        ddp(torch.randint(3000, (4, 9), generator=sampler)).backward()
        optimizer.step()
    return ddp, state


def weights(ddp):
    import torch

    return torch.nn.utils.parameters_to_vector(ddp.parameters()).detach()


def compare_with_gloo():
    import hashlib

    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    tolerance = 0 if dist.get_world_size() == 2 else 1e-6
    expected = weights(train(hooked=False)[0])
    for views in (False, True):
        ddp, state = train(hooked=True, gradient_as_bucket_view=views)
        torch.testing.assert_close(weights(ddp), expected, rtol=0, atol=tolerance)
    movable = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in torch 2.11
    assert not (movable and any(state.comm.would_copy(w.grad) for w in ddp.parameters()))
    torch.save(ddp, io.BytesIO())
    assert torch.equal(weights(copy.deepcopy(ddp)), weights(ddp))
    dist.destroy_process_group()
    sent = sum(path.bytes_sent for path in state.comm.paths())
    return hashlib.sha256(weights(ddp).numpy()).hexdigest(), sent


def test_one_node():
    first, second = run(compare_with_gloo, 2)
    assert first == second


@pytest.mark.parametrize("per_host", [1, 2])
def test_two_hosts(cluster, per_host, tmp_path):
    (config := tmp_path / "c.toml").write_text("skip_zeros = false")  # so that bytes can be counted
    hosts = cluster(2, [None, None]).hosts
    digests, sent = zip(
        *run(
            compare_with_gloo, sorted(hosts * per_host, key=str), env={"BPCM_CONFIG": str(config)}
        ),
        strict=True,
    )
    assert len(set(digests)) == 1
    assert sum(sent) > 2 * 12 * 4_000_000  # both ways, in every step


def hook_on_subgroups():
    import torch
    import torch.distributed as dist

    import bpcm.torch

    dist.init_process_group("gloo")
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][dist.get_rank() % 2]
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    ddp.register_comm_hook(bpcm.torch.HookState(group), bpcm.torch.allreduce_hook)
    ddp(torch.tensor([float(dist.get_rank())])).backward()
    with bpcm.init() as everyone:  # next to torch's own use of MASTER_PORT
        everyone.barrier()
    dist.destroy_process_group()
    return ddp.module.weight.grad.item()


def test_the_hook_follows_the_models_process_group():
    assert run(hook_on_subgroups, 4) == [1, 2, 1, 2]


def peer_stops_training():
    import torch
    import torch.distributed as dist

    from tests.support import failure_of

    dist.init_process_group("gloo")
    ddp, state = train(hooked=True)
    if dist.get_rank():
        return state.comm.close()
    return failure_of(lambda: ddp(torch.zeros(1, 3, dtype=torch.long)).backward())


def test_a_failure_comes_out_of_backward():
    failure = run(peer_stops_training, 2)[0]
    assert failure["type"] == "RankAbsentError"
    assert failure["text"].startswith("rank 1 ")


@pytest.mark.slow
def test_the_demo_trains_through_a_daemon(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 50)
    environment = clean_environment()
    environment["PATH"] = f"{sys.prefix}/bin:{environment['PATH']}"
    command = [ROOT / "examples/demo.sh", "--text", tmp_path / "text", "--steps", "30"]
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    gloo, bpcm = (line.split("│")[1:4] for line in output.stdout.splitlines() if "│" in line)
    assert bpcm[0].strip() == "BPCM (daemon)"
    assert bpcm[1:] == gloo[1:]
    assert float(bpcm[2]) < float(bpcm[1]) / 2
