"""Memory beyond the user's arrays is bounded, and all of it is given back."""

import ctypes
import gc
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bpcm
from bpcm_transport.shm import memory
from testbed.ranks import run
from tests.support import check_sum, resources

MIB = 2**20


def status(name):
    line = next(s for s in Path("/proc/self/status").read_text().splitlines() if s.startswith(name))
    return int(line.split()[1]) * 1024


def peak_growth_by_size():
    large = np.ones(512 * MIB // 4, np.float32)
    with bpcm.init() as comm:
        comm.allreduce(large[:16])
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = status("VmRSS")
        comm.allreduce(large)
        for work in [comm.allreduce(part, async_op=True) for part in np.split(large, 16)]:
            work.wait()
        assert large[-1] == comm.size**2
        return status("VmHWM") - before


@pytest.mark.parametrize("where", [4, "ab", "aabb"])
@pytest.mark.slow
def test_large_arrays_need_under_64_mib(where):
    assert max(run(peak_growth_by_size, where, fresh=True)) < 64 * MIB


def growth_over_many_calls():
    with bpcm.init() as comm:
        arrays = [np.zeros(count, np.float32) for count in (1, 300, 5000, 20_000)]

        def calls(count):
            for i in range(count):
                work = comm.allreduce(arrays[i % 4], async_op=i % 5 == 0)
                if work and i % 2:
                    work.wait()
            return status("VmRSS")

        before = calls(10_000)
        return calls(100_000) - before


@pytest.mark.parametrize("where", [2, "ab"])
@pytest.mark.slow
def test_no_growth_over_100_000_calls(where):
    assert max(run(growth_over_many_calls, where, fresh=True)) < MIB


def open_and_close_repeatedly():
    def once():
        with bpcm.init() as comm:
            check_sum(comm, 100_000)
            comm.allreduce(comm.empty(100_000), async_op=True)
        del comm
        gc.collect()
        return resources()

    first = once()  # libraries keep a few things from their first use
    assert first["shared memory"] == []
    assert first["threads"] == ["MainThread"]
    for _ in range(3):
        assert once() == first


@pytest.mark.parametrize("where", [2, "aab"])
@pytest.mark.slow
def test_closing_gives_everything_back(where):
    run(open_and_close_repeatedly, where)


@given(st.lists(st.tuples(st.integers(0, 40_000), st.integers(0, 50) | st.none()), max_size=50))
def test_arena_blocks_never_overlap_and_are_returned(steps):
    descriptor = memory.create("test", 4 * MIB)
    arena, blocks = memory.Arena(descriptor), []
    for mark, (nbytes, drop) in enumerate(steps):
        blocks.append((mark, arena.allocate(nbytes)))
        blocks[-1][1][:] = mark
        if drop is not None:
            del blocks[drop % len(blocks)]
    assert all((block == mark).all() for mark, block in blocks)
    blocks.clear()
    assert os.fstat(descriptor).st_blocks == 0
    assert len(arena.allocate(4 * MIB)) == 4 * MIB
    os.close(descriptor)


def test_a_view_keeps_its_arena_block():
    descriptor = memory.create("test", MIB)
    arena = memory.Arena(descriptor)
    os.close(descriptor)
    view = arena.allocate(MIB).view(np.float32).reshape(-1, 4)[5:, 1]
    view[:] = 7
    with pytest.raises(MemoryError, match="no room"):
        arena.allocate(1)
    assert (view == 7).all()


def with_a_small_dev_shm():
    import torch

    import bpcm.torch

    libc = ctypes.CDLL(None)
    assert libc.mount(b"small", b"/dev/shm", b"tmpfs", 0, b"size=64m") == 0  # in the host's view
    torch.distributed.init_process_group("bpcm")
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5000, 5000, bias=False))
    comm = bpcm.torch.register(ddp).comm
    ddp(torch.ones(5000)).sum().backward()
    comm.allreduce(shared := comm.empty(100 * MIB, torch.uint8).fill_(1))
    return ddp.module.weight.grad.min().item(), shared.min().item(), os.listdir("/dev/shm")


def test_a_small_dev_shm_does_not_matter(cluster):
    assert run(with_a_small_dev_shm, cluster(1, []).hosts * 2) == [[1, 2, []]] * 2


def idle_and_then_called():
    with bpcm.init() as comm:
        check_sum(comm, 1_000_000)
        time.sleep(0.5)
        [progress] = (t for t in threading.enumerate() if t.name == "bpcm-progress")
        schedule = Path(f"/proc/self/task/{progress.native_id}/schedstat")
        turns = int(schedule.read_text().split()[2])
        time.sleep(1)
        turns = int(schedule.read_text().split()[2]) - turns
        time.sleep(0.5)
        check_sum(comm, 1_000_000)
        return turns


def test_an_idle_engine_does_not_run():
    assert max(run(idle_and_then_called, "aab")) <= 2


def growth_over_many_groups(interface):
    import torch
    import torch.distributed as dist

    def with_torch(_):
        dist.all_reduce(x := torch.ones(2), group=(group := dist.new_group([0, 1])))
        dist.send(x, 1, group) if dist.get_rank() == 0 else dist.recv(x, 0, group)
        dist.destroy_process_group(group)
        # torch itself keeps an empty list for each group, on any backend.
        dist.distributed_c10d._world.tags_to_pg.pop(f"ptd:{group.group_name}", None)

    def with_numpy(number):
        with comm.split(0) as group:
            check_sum(group, 300_000 if number % 20 == 0 else 2)  # the large one is tuned
            if number % 10 == 0:
                group.alltoallv(np.empty((2, 1)), np.ones((2, 1)))

    comm = bpcm.init() if interface == "numpy" else dist.init_process_group("bpcm")
    sizes = []
    for count in (1500, 4500):
        for number in range(count):
            with_numpy(number) if comm else with_torch(number)
        gc.collect()
        (comm or dist.group.WORLD.comm)._world.sequences.live()  # as the watchdog's tick does
        gc.collect()
        sys._clear_type_cache()
        sizes.append(sys.getallocatedblocks())
    (comm or dist).barrier()  # a rank that has left costs rank 0 its goodbye, which is no growth
    return sizes[1] - sizes[0]


@pytest.mark.parametrize("interface", ["numpy", "torch"])
@pytest.mark.slow
def test_no_growth_over_6000_groups(interface):
    assert max(run(growth_over_many_groups, 2, interface)) < 1000  # of Python's objects


def group_is_made_again():
    with bpcm.init(timeout=10) as comm:
        kept = comm.rank and comm.subgroup([0, 1], "again")
        gc.freeze()  # so that collecting is quick
        for _ in range(40):
            check_sum(kept or comm.subgroup([0, 1], "again"), 300_000)
            gc.collect()


def test_a_group_that_is_made_again_goes_on_where_it_was():
    run(group_is_made_again, 2)
