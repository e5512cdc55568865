"""Barriers follow earlier operations, and operations on the same bytes take turns."""

import time

import numpy as np
import pytest

import bpcm
from testbed.ranks import run
from tests.support import ramp, ramp_sum


def reads_after_a_barrier():
    with bpcm.init() as comm:
        n, count = comm.size, 10_000_000
        for turn, step in enumerate([1, 1, 2, 2]):
            x = ramp(comm.rank, count).repeat(step)[::step]
            comm.allreduce(x, async_op=True)
            comm.barrier(async_op=True).wait() if turn % 2 else comm.barrier()
            assert x[-1] == ramp_sum(n, count)[-1]
            np.testing.assert_array_equal(x, ramp_sum(n, count))

        # A rank may call its alltoallv after a barrier that another rank calls first.
        outs = np.zeros((n, count // n), np.float32)
        if comm.rank == 0:
            comm.barrier()
        work = comm.alltoallv(outs, np.full_like(outs, comm.rank + 1), async_op=True)
        comm.barrier() if comm.rank else work.wait()
        assert outs[:, -1].tolist() == [*range(1, n + 1)]


@pytest.mark.parametrize("where", [2, "aab"])
def test_a_barrier_follows_earlier_collectives(where):
    run(reads_after_a_barrier, where)


def reads_after_torchs_barrier():
    import torch
    import torch.distributed as dist

    dist.init_process_group("bpcm")
    me = dist.get_rank()
    for count in (1000, 10_000_000):
        dist.all_reduce(x := torch.ones(count), async_op=True)
        dist.all_gather(parts := [*torch.zeros(2, count)], x * 0 + me, async_op=True)
        dist.gather(
            torch.ones(count), rows := None if me else [*torch.zeros(2, count)], 0, async_op=True
        )
        dist.barrier()
        assert (x[-1], parts[1][-1], me or rows[1][-1]) == (2, 1, 1)


def test_torchs_barrier_follows_earlier_collectives():
    run(reads_after_torchs_barrier, 2)


def through_temporaries():
    with bpcm.init(timeout=20) as comm:
        me, n, other = comm.rank, comm.size, comm.subgroup(range(comm.size), "other")
        for turn, count in enumerate([5, 30_000, 400_000] * 4):
            x = np.stack([ramp(me, count) + block for block in range(n)])
            comm.reduce_scatter(x[me], x, async_op=True)
            comm.allgather(x, x[me], async_op=True)
            other.allreduce(x[:, ::2], async_op=True)
            comm.send(x[0], (me + 1) % n, async_op=True)
            last = comm.recv(y := np.empty_like(x[0]), None, async_op=turn % 2)
            last.wait() if turn % 2 else None
            comm.broadcast(x)
            expected = np.stack([ramp_sum(n, count) + n * block for block in range(n)])
            expected[:, ::2] *= n
            np.testing.assert_array_equal(x, expected)
            np.testing.assert_array_equal(y, expected[0])


@pytest.mark.parametrize("where", [2, "aab"])
def test_operations_on_the_same_bytes_take_turns(where):
    run(through_temporaries, where)


def halo_exchange():
    with bpcm.init(timeout=10) as comm:
        grid = np.full((20_000, 4), comm.rank)
        receiving = comm.recv(grid[:, 0], 1 - comm.rank, async_op=True)
        comm.send(grid[:, 1], 1 - comm.rank)
        receiving.wait()
        return grid[-1].tolist()


def test_arrays_that_interleave_do_not_wait_for_each_other():
    assert run(halo_exchange, 2) == [[1, 0, 0, 0], [0, 1, 1, 1]]


def long_chain(waits):
    x = np.ones(4, np.uint64)
    with bpcm.init() as comm:
        time.sleep(comm.rank)  # so that rank 0 has called them all before the first can finish
        works = [comm.allreduce(x[::2], async_op=True) for _ in range(3000)]
        works[-1].wait() if waits else None
    return x.tolist()


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.slow
def test_a_long_chain_of_operations_on_one_array(waits):
    wrapped = pow(3, 3000, 2**64)
    assert run(long_chain, 3, waits) == [[wrapped, 1, wrapped, 1]] * 3
