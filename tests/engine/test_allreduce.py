"""Values through the public API, on real processes. Letters stand for nodes that talk over UCX."""

import asyncio
import hashlib
import threading
import time

import numpy as np
import psutil
import pytest

import bpcm
from bpcm.buffers import numpy_dtype
from testbed.ranks import run
from tests.conftest import require
from tests.support import check_sum, ramp, ramp_sum

COUNTS = [0, 1, 2, 7, 15, 16, 17, 1000, 16384, 16385, 65537, 300_007, 3_000_001]


def sums_broadcasts_and_barriers():
    with bpcm.init() as comm:
        for count in COUNTS:
            check_sum(comm, count)
            # Ranks need not agree on where their arrays live.
            for shared in (True, comm.rank % 2):
                x = comm.empty(count, "float32") if shared else np.empty(count, np.float32)
                x[:] = ramp(comm.rank, count)
                comm.allreduce(x)
                np.testing.assert_array_equal(x, ramp_sum(comm.size, count))
            root = count % comm.size
            x = ramp(comm.rank, count, np.int16)
            comm.broadcast(x, root)
            np.testing.assert_array_equal(x, ramp(root, count, np.int16))
        time.sleep(0.05 * comm.rank)
        entered = time.monotonic()
        comm.barrier()
        return entered, time.monotonic()


@pytest.mark.parametrize("where", [*range(1, 9), "ab", "abc", "aabb", "abaab"])
@pytest.mark.slow
def test_every_rank_count_and_size(where):
    entered, left = zip(*run(sums_broadcasts_and_barriers, where), strict=True)
    assert max(entered) <= min(left)


def digests_of_inexact_sums(jitter):
    digests = []
    with bpcm.init() as comm:
        for name in ("float16", "bfloat16", "float32"):
            for count in (5, 4000, 700_001):
                parts = np.random.default_rng(count).normal(size=(comm.size, count))
                parts = parts.astype(numpy_dtype(name))
                x = comm.empty(count, name) if jitter else np.empty_like(parts[0])
                x[:] = parts[comm.rank]
                time.sleep(jitter * (comm.size - comm.rank))
                comm.allreduce(x)
                tolerance = 1e-5 if name == "float32" else 0.2
                np.testing.assert_allclose(
                    x.astype(float), parts.astype(float).sum(0), atol=tolerance
                )
                digests.append(hashlib.sha256(x.tobytes()).hexdigest())
    return digests


@pytest.mark.parametrize("where", [5, "aabc"])
@pytest.mark.slow
def test_same_bits_on_every_rank_and_run(where):
    first, *others = run(digests_of_inexact_sums, where, 0) + run(
        digests_of_inexact_sums, where, 0.01
    )
    assert all(other == first for other in others)


def beyond_two_gibibytes():
    count = 2**31 + 2**20 + 3
    with bpcm.init() as comm:
        x = comm.empty(count, "int8") if comm.rank else np.empty(count, np.int8)
        x[:] = comm.rank + 1
        x[-1009:] = ramp(comm.rank, 1009, np.int8)
        comm.allreduce(x)
        assert x[:-1009].min() == x[:-1009].max() == 3
        np.testing.assert_array_equal(x[-1009:], ramp_sum(2, 1009, np.int8))


@pytest.mark.parametrize("where", [2, "ab"])
@pytest.mark.slow
def test_beyond_two_gibibytes(where):
    require(psutil.virtual_memory().available < 6 * 2**30 and "needs 6 GiB of free memory")
    run(beyond_two_gibibytes, where)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def kinds_of_array():
    import torch

    with bpcm.init() as comm:
        for make in (np.ones, torch.ones):
            for asynchronous in (False, True):
                x = make((50_000, 2))
                work = comm.allreduce(x[:, 0], async_op=asynchronous)
                assert work.wait() is None if asynchronous else work is None
                assert (x[:, 0] == 2).all()
                assert (x[:, 1] == 1).all()
            scalar, transposed = make(()), make((3, 4)).cumsum(0).T
            comm.allreduce(scalar)
            comm.allreduce(transposed)
            assert scalar == 2
            assert transposed.tolist() == [[2, 4, 6]] * 4

        # The same values in different memory orders.
        grid = np.arange(12.0).reshape(3, 4)
        x = np.array(grid, order="CF"[comm.rank])
        comm.allreduce(x)
        np.testing.assert_array_equal(x, 2 * grid)

        conjugate = torch.tensor([1 + 2j]).conj() if comm.rank else torch.tensor([1 + 5j])
        comm.allreduce(conjugate)
        assert conjugate.item() == 2 + 3j

        weight = torch.nn.Parameter(torch.ones(3, 3).bfloat16())
        comm.allreduce(weight)
        comm.allreduce(weight[:, 1])
        assert weight[0].tolist() == [2, 4, 2]

        unaligned = np.frombuffer(bytearray(8 * 5000 + 1), np.float64, 5000, 1)
        unaligned += 1
        comm.allreduce(OnlyDlpack(x))
        comm.allreduce(unaligned)
        np.testing.assert_array_equal(x, 4 * grid)
        assert (unaligned == 2).all()

        tensor = comm.empty((300, 200), torch.bfloat16).fill_(1.5)
        assert not comm.would_copy(tensor)
        comm.allreduce(tensor)
    assert (tensor == 3).all()


def test_kinds_of_array():
    run(kinds_of_array, 2)


def operations_in_flight():
    with bpcm.init() as comm:
        counts = np.random.default_rng(0).choice([0, 3, 900, 20_000, 400_000, 2_500_000], 60)
        arrays = [ramp(comm.rank, count) for count in counts]
        works = [comm.allreduce(x, async_op=True) for x in arrays]
        check_sum(comm, 100_000)
        for work, x in zip(works[::-1], arrays[::-1], strict=True):
            work.wait()
            np.testing.assert_array_equal(x, ramp_sum(comm.size, len(x)))

        # Operations on one array take turns, and dropping a handle cancels nothing.
        x = np.ones(500_000)
        for _ in range(4):
            comm.allreduce(x, async_op=True)
        comm.allreduce(x)
        assert (x == comm.size**5).all()

        async def both(a, b):
            await asyncio.gather(comm.allreduce(a, async_op=True), comm.allreduce(b, async_op=True))

        a, b = np.ones(10), np.ones(1_000_000)
        asyncio.run(both(a, b))
        assert a[-1] == b[-1] == comm.size

        called = threading.Event()
        comm.allreduce(b, async_op=True).add_done_callback(lambda _: called.set())
        assert called.wait(60)
        assert b[-1] == comm.size**2


@pytest.mark.parametrize("where", [3, "aab"])
def test_operations_in_flight(where):
    run(operations_in_flight, where)


def progress_without_the_gil():
    import ctypes

    with bpcm.init() as comm:
        x = ramp(comm.rank, 4_000_000)
        check_sum(comm, len(x))
        work = comm.allreduce(x, async_op=True)
        ctypes.PyDLL(None).sleep(3)  # holds the GIL throughout
        assert work.operation.state == 1
        np.testing.assert_array_equal(x, ramp_sum(comm.size, len(x)))


@pytest.mark.slow
def test_transfers_need_no_gil():
    run(progress_without_the_gil, "aab")


def root_runs_ahead():
    with bpcm.init() as comm:
        for i in range(5000):
            x = np.full(1 + i % 3 * 700, i if comm.rank == 0 else -1)
            if i % 2000 == 1 and comm.rank == 2:
                time.sleep(0.3)
            comm.broadcast(x)
            assert x[-1] == i


@pytest.mark.parametrize("where", [3, "abc"])
def test_a_rank_may_run_far_ahead(where):
    run(root_runs_ahead, where)
