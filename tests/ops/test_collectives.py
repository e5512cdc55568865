"""Every operation, dtype, op and algorithm against NumPy. Letters stand for nodes."""

import threading
import time

import numpy as np
import pytest

import bpcm
from bpcm.kernels.dtypes import DTYPES
from bpcm.ops.schedules import NON_TEMPORAL_BETWEEN_NODES_FROM
from bpcm.plan.collectives import COLLECTIVES
from bpcm.plan.registry import algorithms
from testbed.ranks import Ranks, run
from tests.support import check_collectives, check_sum, eventually, ramp, ramp_sum

LAYOUTS = [1, 2, "aab", 4, "ababc", "aaabbb", 7, "aabbccdd", "aaaabbbcd"]


def in_shared_memory(comm):
    def put(values):
        x = comm.empty(values.shape, values.dtype)
        x[...] = values
        return x

    return put


def every_algorithm():
    for name in sorted({name for collective in COLLECTIVES for name in algorithms(collective)}):
        having = [
            c for c in COLLECTIVES if name in algorithms(c) and c not in ("barrier", "message")
        ]
        # Small segments, so that small arrays take many slices.
        with bpcm.init(rule={"algorithm": name, "segment": "8KiB", "window": 3}) as comm:
            for count in (0, 1, comm.size + 1, 777, 5003, 70_001) if having else ():
                check_collectives(comm, count, only=having)
                check_collectives(comm, count, "float64", "avg", in_shared_memory(comm), having)


@pytest.mark.parametrize("where", LAYOUTS)
@pytest.mark.slow
def test_every_algorithm(where):
    run(every_algorithm, where)


def every_dtype_and_op():
    with bpcm.init() as comm:
        for name, _, ops in (d for d in DTYPES.values() if d.name != "complex32"):
            for op in ops:
                check_collectives(
                    comm, 35, name, op, only=["allreduce", "reduce", "reduce_scatter"]
                )
            moving = ["broadcast", "allgather", "alltoall", "gather", "scatter"]
            check_collectives(comm, 35, name, only=None if ops else moving)
        for name in ("bool", "bfloat16", "complex128", "float32"):
            check_collectives(comm, 150_001, name)


@pytest.mark.parametrize("where", LAYOUTS)
@pytest.mark.slow
def test_every_dtype_and_op(where):
    run(every_dtype_and_op, where)


def overlapping_and_strided():
    with bpcm.init() as comm:
        n, me, count = comm.size, comm.rank, 100_003
        blocks = np.zeros((n, count), np.float32)
        blocks[me] = ramp(me, count)
        comm.allgather(blocks, blocks[me])
        np.testing.assert_array_equal(blocks, [ramp(r, count) for r in range(n)])
        blocks *= me + 1
        comm.alltoall(blocks, blocks)
        np.testing.assert_array_equal(blocks, [ramp(me, count) * (r + 1) for r in range(n)])
        comm.reduce_scatter(blocks[0], blocks, async_op=True).wait()
        np.testing.assert_array_equal(blocks[0], ramp_sum(n, count) * (me + 1))

        blocks[:] = [ramp(me * n + r, count) for r in range(n)]
        comm.alltoallv(blocks[::-1], blocks)
        comm.alltoallv(blocks, blocks[::-1], async_op=True).wait()
        np.testing.assert_array_equal(blocks, [ramp(me * n + r, count) for r in range(n)])

        columns = np.zeros((n, 2))
        comm.allgather(columns[:, 1], np.full((1, 2), me + 1.0)[:, 0])
        assert columns.tolist() == [[0, r + 1] for r in range(n)]
        comm.gather(blocks if me == 0 else None, ramp(me, count))
        comm.scatter(x := np.empty(count, np.float32), blocks if me == 0 else None)
        np.testing.assert_array_equal(x, ramp(me, count))

        for call, cause in [
            (lambda: comm.allgather(np.ones(n + 1), np.ones(1)), "equal blocks"),
            (lambda: comm.reduce_scatter(np.ones(0), np.ones(n - 1)), "equal blocks"),
            (lambda: comm.allgather(np.ones(n), np.ones(1, int)), "input of int64"),
            (lambda: comm.alltoallv([x], [x]), f"needs {n} arrays"),
            (lambda: comm.send(x, me, tag="a"), "tag=.a. is not a whole number"),
            (lambda: comm.recv(x, n), f"src={n}"),
            (lambda: comm.subgroup([(me + 1) % n]), f"must name rank {me}"),
        ]:
            with pytest.raises(bpcm.ArgumentError, match=cause):
                call()


def test_overlapping_and_strided_arrays():
    run(overlapping_and_strided, "aab")


def large_and_misaligned():
    def put(values):
        shifted = np.empty(values.nbytes + 3, np.uint8)[3:].reshape(values.shape)
        shifted[...] = values
        return shifted

    with bpcm.init() as comm:
        check_collectives(
            comm,
            NON_TEMPORAL_BETWEEN_NODES_FROM // 3 + 37,
            np.uint8,
            put=put,
            only=["allgather", "alltoall", "scatter"],
        )


def test_copies_past_the_cache():
    run(large_and_misaligned, "aab")


def with_a_head_start():
    with bpcm.init() as comm:
        x = ramp(comm.rank, 25_000)  # one segment
        comm.barrier()
        if comm.rank == 0:
            works = [comm.send(x, 1, tag, async_op=True) for tag in range(3)]
            with pytest.raises(TimeoutError):
                works[0].wait(0.3)
            if comm.paths():  # the first has gone ahead, and no other
                assert eventually(lambda: comm.paths()[0].bytes_sent // x.nbytes) == 1
        comm.barrier()
        for tag in (2, 1, 0) * comm.rank:
            comm.recv(x, 0, tag)
            assert (x == ramp(0, len(x))).all()
            x[:] = 0


@pytest.mark.parametrize("where", [2, "ab"])
def test_a_sender_with_a_head_start_still_waits_for_its_receiver(where):
    run(with_a_head_start, where)


def uneven_all_to_all():
    with bpcm.init() as comm:
        for seed in range(4):
            sizes = np.random.default_rng(seed).choice([0, 1, 900, 200_000], (comm.size, comm.size))
            xs = [ramp(comm.rank * 9 + r, n) for r, n in enumerate(sizes[comm.rank])]
            outs = [np.empty(n, np.float32) for n in sizes[:, comm.rank]]
            comm.alltoallv(outs, xs, async_op=True).wait() if seed % 2 else comm.alltoallv(outs, xs)
            for r, out in enumerate(outs):
                np.testing.assert_array_equal(out, ramp(r * 9 + comm.rank, len(out)))


@pytest.mark.parametrize("where", [1, "aabcc"])
def test_uneven_all_to_all(where):
    run(uneven_all_to_all, where)


def messages():
    with bpcm.init() as comm:
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        # Tags are received in another order than sent, and around a collective.
        counts = dict(enumerate([0, 5, 3000, 400_000, 7, 90_000]))
        sending = [
            comm.send(ramp(t + comm.rank, n), after, t, async_op=True) for t, n in counts.items()
        ]
        check_sum(comm, 100_000)
        for tag, count in reversed(counts.items()):
            comm.recv(x := np.empty(count, np.float32), before, tag)
            np.testing.assert_array_equal(x, ramp(tag + before, count))
        for work in sending:
            work.wait()

        # More small messages than a rank holds unasked, ahead of what it is waiting for.
        sending = [comm.send(np.full(8000, i), after, async_op=True) for i in range(200)]
        comm.barrier()
        for i, work in enumerate(sending):
            comm.recv(x := np.empty(8000, int), before)
            work.wait()
            assert x[-1] == i

        # One tag keeps its order, and tags may be as many as steps.
        for tag in [7] * 40 + [*range(600)] * 2:
            for i in range(2):
                comm.send(np.array([tag, i]), after, tag)
            for i in range(2):
                comm.recv(x := np.empty(2, int), before, tag)
                assert x.tolist() == [tag, i]

        for count in (2, 100_000):
            if comm.rank:
                comm.send(np.full(count, comm.rank), 0, tag=count)
                continue
            arrays = np.empty((comm.size - 1, count), int)
            works = [comm.recv(x, None, count, async_op=True) for x in arrays[1:]]
            senders = [comm.recv(arrays[0], None, count), *(work.wait() for work in works)]
            assert senders == arrays[:, -1].tolist()
            assert sorted(senders) == [*range(1, comm.size)]


@pytest.mark.parametrize("where", [2, "aabc"])
def test_messages(where):
    run(messages, where)


def send_and_exit(count):
    comm = bpcm.init()
    if comm.rank == 0:
        comm.send(ramp(0, count), 1, async_op=True)
        return
    time.sleep(1)
    comm.recv(x := np.empty(count, np.float32), 0)
    np.testing.assert_array_equal(x, ramp(0, count))


@pytest.mark.parametrize(("where", "count"), [(2, 3), (2, 2_000_000), ("ab", 3), ("ab", 2_000_000)])
@pytest.mark.slow
def test_a_dropped_send_arrives_after_its_rank_exits(where, count):
    run(send_and_exit, where, count, fresh=True)


def subgroups():
    import psutil

    with bpcm.init() as comm:
        check_collectives(comm, 10)
        descriptors = psutil.Process().num_fds()
        row, column = comm.split(comm.rank // 3), comm.split(comm.rank % 3, key=-comm.rank)
        assert (row.rank, row.size, column.rank, column.size) == (
            comm.rank % 3,
            3,
            1 - comm.rank // 3,
            2,
        )
        some = comm.split(None if comm.rank == 4 else 0)
        assert (some is None) == (comm.rank == 4)
        if some:
            with some.split(some.rank % 2) as nested:
                check_collectives(nested, 30_000)

        # Groups are independent, so threads may use them in any order.
        problems = []

        def use(group):
            try:
                for count in (1, 9000, 300_000) * 2:
                    check_collectives(group, count)
            except Exception as error:
                problems.append(error)

        threads = [threading.Thread(target=use, args=(group,)) for group in (row, column, comm)]
        for thread in threads[:: 1 if comm.rank % 2 else -1]:
            thread.start()
        for thread in threads:
            thread.join()
        assert not problems
        for _ in range(50):
            check_sum(comm.split(comm.rank % 2), 10)
        assert psutil.Process().num_fds() == descriptors
        comm.barrier()


@pytest.mark.slow
def test_subgroups_are_independent_and_open_nothing():
    run(subgroups, "aabbbc")


def rank_zero_leaves_early():
    with bpcm.init() as comm:
        if comm.rank:
            time.sleep(1)
            check_collectives(comm.subgroup([1, 2]), 100_000)


def test_ranks_carry_on_and_connect_after_rank_zero_has_left():
    run(rank_zero_leaves_early, "abc")


def large_job():
    with bpcm.init() as comm:
        for count in (1, 5000, 1_000_003):
            check_sum(comm, count)
        return len({path.peer for path in comm.paths()})


def test_32_ranks_on_16_hosts(cluster):
    hosts = cluster(16, [None, None]).hosts
    with Ranks(large_job, [host for host in hosts for _ in range(2)]) as ranks:
        assert max(ranks.results(timeout=240)) < 12  # it connects only where a plan needs it
