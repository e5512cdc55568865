"""Which job a process group belongs to, and which devices it serves."""

import os
from datetime import timedelta
from unittest import mock

import pytest

from testbed.ranks import run


def file_store(name, size):
    import torch.distributed as dist

    return dist.FileStore(f"{os.environ['FOLDER']}/{name}", size)


def own_group(name, rank, size, ranks=()):
    """As RL trainers make the group that carries weights to their inference engines."""
    from torch.distributed import distributed_c10d as c10d

    group, _ = c10d._new_process_group_helper(
        size, rank, list(ranks), "bpcm", file_store(name, size), name, timeout=timedelta(seconds=20)
    )
    c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
    return group


def gathered(group=None):
    """The members' places in the launch, by their ranks in the group."""
    import torch
    import torch.distributed as dist

    group = group or dist.group.WORLD
    places = [torch.zeros(1, dtype=torch.long) for _ in range(group.size())]
    group.allgather([places], [torch.tensor([int(os.environ["RANK"])])]).wait()
    return [place.item() for place in places]


def control_threads():
    """Each job has its own, whereas all of a process's jobs share the progress thread."""
    import threading

    return sum(thread.name == "bpcm-control" for thread in threading.enumerate())


def two_jobs_make_a_group(second_backend):
    import torch
    import torch.distributed as dist

    import bpcm.torch

    me = int(os.environ["RANK"])
    if me < 2:
        dist.init_process_group("bpcm", store=file_store("first", 2), rank=me, world_size=2)
    elif second_backend:
        dist.init_process_group(second_backend, store=dist.HashStore(), rank=0, world_size=1)
    everyone = own_group("everyone", me, 3)
    assert gathered(everyone) == [0, 1, 2]
    if me:  # as large as the first job
        assert gathered(own_group("pair", me - 1, 2)) == [1, 2]
    if me < 2:  # with the first job's own ranks, in the other order
        assert gathered(own_group("twin", 1 - me, 2, ranks=[0, 1])) == [1, 0]

    model = torch.nn.Linear(1, 1, bias=False)
    averager = bpcm.torch.KStepAverager(model, k=1, process_group=everyone)
    model.weight.data.fill_(me)
    averager.step()
    assert model.weight.item() == 1
    assert bpcm.torch.HookState(everyone).comm.size == 3
    if second_backend:  # DDP itself needs a default group
        ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=everyone)
        bpcm.torch.register(ddp)
        ddp(torch.tensor([3.0 * me])).backward()
        assert model.weight.grad.item() == 3

    dist.destroy_process_group(everyone)
    assert averager.comm.closed
    if me < 2:
        assert gathered() == [0, 1]
        dist.destroy_process_group()


@pytest.mark.parametrize("second_backend", ["bpcm", "gloo", None])
def test_a_group_with_its_own_store_is_its_own_job(second_backend, tmp_path):
    run(two_jobs_make_a_group, 3, second_backend, env={"FOLDER": str(tmp_path)})


def one_job_is_aborted():
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("bpcm")
    me, one_job = dist.get_rank(), control_threads()
    mesh = init_device_mesh("cpu", (2, 1))
    subgroups = dist.new_group(), dist.new_group(use_local_synchronization=True), mesh.get_group(0)
    assert [gathered(group) for group in subgroups] == [[0, 1]] * 3
    assert control_threads() == one_job > 0
    first, second = own_group("first", me, 2), own_group("second", me, 2)
    assert control_threads() == 3 * one_job
    dist.barrier()
    first.abort()
    assert gathered() == gathered(second) == [0, 1]
    dist.barrier()
    dist.group.WORLD.abort()
    assert gathered(second) == [0, 1]


def test_only_subgroups_share_the_default_groups_job(tmp_path):
    run(one_job_is_aborted, 2, env={"FOLDER": str(tmp_path)})


def served_by(group, device):
    import torch

    return group._get_backend(torch.device(device)).name()


def mix_backends():
    import torch
    import torch.distributed as dist

    from tests.torch.torch_programs import ddp, fit

    me, weights = int(os.environ["RANK"]), []
    strings = "cpu:gloo,cuda:bpcm", "cuda:bpcm,cpu:gloo", "cpu:bpcm,cuda:gloo", "cuda:gloo,cpu:bpcm"
    for number, string in enumerate((*strings, "cpu:bpcm,cuda:bpcm", "cpu:bpcm")):
        named = dict(pair.split(":") for pair in string.split(","))
        dist.init_process_group(string, store=file_store(number, 2), rank=me, world_size=2)
        for group in (dist.group.WORLD, dist.new_group(), dist.new_group().split_group([0, 1])):
            assert {each.type: served_by(group, each) for each in group._device_types} == named
            with torch.profiler.profile() as profile:
                dist.all_reduce(x := torch.ones(1), group=group)
                group.reduce(x, 0).wait()
                dist.barrier(group)
                (group.recv([x], 0, 0) if me else group.send([x], 1, 0)).wait()
            assert x.item() == 4
            ran = {event.name.split(":")[0] for event in profile.events()} & {"gloo", "bpcm"}
            assert ran == {named["cpu"]}, string
        weights.append(fit(ddp(), steps=2))
        torch.testing.assert_close(weights[-1], weights[0], rtol=0, atol=0)
        dist.barrier()
        dist.destroy_process_group()


def test_each_device_gets_the_backend_that_was_named(tmp_path):
    run(mix_backends, 2, env={"FOLDER": str(tmp_path)})


def name_some_devices():
    import torch
    import torch.distributed as dist

    from bpcm.errors import ArgumentError, ConfigError

    def init(string):
        dist.init_process_group(string, store=dist.HashStore(), rank=0, world_size=1)

    init("cuda:bpcm")
    with pytest.raises(ArgumentError, match=r'no backend for cpu tensors.*write "bpcm"'):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
    with mock.patch("torch.cuda.is_available", return_value=True):
        init("cpu:bpcm")
    options = dist.BarrierOptions()
    options.device = torch.device("cuda")
    with pytest.raises(ArgumentError, match="no backend for cuda tensors"):
        dist.group.WORLD.barrier(options)
    dist.destroy_process_group()
    with pytest.raises(ConfigError, match="name another backend for xpu"):
        init("cpu:bpcm,xpu:bpcm")


def test_a_device_that_was_not_named_is_not_taken():
    run(name_some_devices, 1)


def bind_a_device():
    import torch
    import torch.distributed as dist

    gpu = torch.device("cuda:0")
    with (
        mock.patch("torch.accelerator.is_available", return_value=True),
        mock.patch("torch.accelerator.device_count", return_value=1),
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
    ):
        dist.init_process_group("bpcm", device_id=gpu)
        me, one_job = dist.get_rank(), control_threads()
        # With a bound device, this is how torch makes the groups of a device mesh.
        split, some = dist.split_group(split_ranks=[[0, 2], [1]]), dist.new_group([0, 1])
    assert dist.group.WORLD.bound_device_id == split.bound_device_id == gpu
    assert gathered(split) == dist.get_process_group_ranks(split) == [[0, 2], [1]][me % 2]
    assert me == 2 or gathered(some) == [0, 1]
    assert control_threads() == one_job
    dist.destroy_process_group()


def test_a_group_keeps_its_bound_device_and_splits():
    run(bind_a_device, 3)
