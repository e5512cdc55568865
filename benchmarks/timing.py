"""One way of timing a collective, for BPCM and for each peer. These functions run as ranks.

Open MPI's Python runs this file too, so it imports nothing but NumPy up here.
"""

import functools
import json
import socket
import statistics
import sys
import time

import numpy as np

#: Whether the input and the output have a block for each rank; None where they are one array.
SHAPES = {
    "allreduce": (None, False),
    "broadcast": (None, False),
    "reduce": (None, False),
    "allgather": (False, True),
    "reduce_scatter": (True, False),
    "alltoall": (True, True),
    "gather": (False, True),
    "scatter": (True, False),
    "send": (None, False),
    "barrier": (None, False),
    # Forms that only torch has.
    "allgather list": (False, True),
    "alltoall uneven": (True, True),
    "DDP backward": (None, False),
}


def median_seconds(call, barrier, rewrite, check, goes_on):
    """`goes_on(wish)` must give all ranks one answer."""
    seconds, began, batch = [], time.perf_counter(), 3
    while True:
        for _ in range(batch):
            rewrite()
            barrier()
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
            barrier()
        check()
        elapsed = time.perf_counter() - began
        if not goes_on(elapsed < 0.05 or (len(seconds) < 12 and elapsed < 0.7)):
            return statistics.median(seconds[1 + len(seconds) // 5 :])
        batch = len(seconds)


def allreduce_seconds(allreduce, barrier, x, rank, size):
    """For any kind of array."""

    def check():
        assert (x == size * (size + 1) / 2).all()

    def goes_on(wish):
        x[:] = float(wish)
        allreduce(x)
        return bool(x[0])

    def rewrite():
        x[:] = rank + 1

    return median_seconds(lambda: allreduce(x), barrier, rewrite, check, goes_on)


def case_seconds(contender, name, nbytes, dtype, rest=0):
    """`nbytes` is that of the larger buffer, and `rest` the idle seconds before each call."""
    me, n = contender.rank, contender.size
    stored = np.uint16 if dtype == "bfloat16" else np.float32  # NumPy itself has no bfloat16
    blocks = [n if each else 1 for each in SHAPES[name]]
    count = max(nbytes // np.dtype(stored).itemsize // max(blocks), 1)
    x, out = (contender.empty((each, count), stored) for each in blocks)
    x = out if SHAPES[name][0] is None else x

    def value(numbers):
        bits = np.array(numbers, np.float32).reshape(-1, 1)
        return (bits.view(np.uint32) >> 16).astype(stored) if dtype == "bfloat16" else bits

    ranks, mine = np.arange(1, n + 1), value(me + 1)
    expected = {"broadcast": 1, "scatter": 1, "barrier": me + 1, "send": 1 if me < 2 else me + 1}
    expected["DDP backward"] = ranks.mean()
    expected = value(expected.get(name, ranks.sum() if "reduce" in name else ranks))

    def rewrite():
        x[:] = mine
        if rest:
            time.sleep(rest)

    def check():
        if name == "DDP backward":  # DDP divides before it adds
            assert np.allclose(call().numpy(), expected), name
        else:
            assert (name in ("reduce", "gather") and me) or (out == expected).all(), name
            out[:] = 0

    call = contender.prepare(name, out, x, dtype)
    return median_seconds(call, contender.barrier, rewrite, check, contender.any)


class Bpcm:
    def __init__(self, comm, shared=False):
        self.comm, self.rank, self.size, self.barrier = comm, comm.rank, comm.size, comm.barrier
        self.empty = comm.empty if shared else np.empty

    def any(self, wish):
        self.comm.allreduce(wishes := np.array([wish]), "max")
        return wishes[0]

    def prepare(self, name, out, x, dtype):
        from bpcm.buffers import numpy_dtype

        out, x = out.view(numpy_dtype(dtype)), x.view(numpy_dtype(dtype))
        if name == "send":
            ends = [
                functools.partial(self.comm.send, x, 1),
                functools.partial(self.comm.recv, x, 0),
            ]
            return ends[self.rank] if self.rank < 2 else int
        arrays = [] if name == "barrier" else [x] if SHAPES[name][0] is None else [out, x]
        return functools.partial(getattr(self.comm, name), *arrays)


class Torch:
    empty = staticmethod(np.empty)

    def __init__(self, group):
        import torch.distributed as dist

        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.barrier = functools.partial(dist.barrier, group)

    def any(self, wish):
        import torch

        torch.distributed.all_reduce(wishes := torch.tensor([int(wish)]), group=self.group)
        return wishes.item()

    def prepare(self, name, out, x, dtype):
        import torch
        import torch.distributed as dist

        out, x = (torch.from_numpy(each).view(getattr(torch, dtype)) for each in (out, x))
        if name == "DDP backward":
            return self._ddp(x)
        at_root, rows = self.rank == 0, [1] * self.size
        function, *arguments = {
            "allreduce": (dist.all_reduce, x),
            "broadcast": (dist.broadcast, x, 0),
            "reduce": (dist.reduce, x, 0),
            "allgather": (dist.all_gather_into_tensor, out, x),
            "reduce_scatter": (dist.reduce_scatter_tensor, out, x),
            "alltoall": (dist.all_to_all_single, out, x),
            "gather": (dist.gather, x[0], list(out) if at_root else None, 0),
            "scatter": (dist.scatter, out[0], list(x) if at_root else None, 0),
            "send": (dist.send, x, 1) if at_root else (dist.recv, x, 0),
            "barrier": (dist.barrier,),
            "allgather list": (dist.all_gather, list(out), x[0]),
            "alltoall uneven": (dist.all_to_all_single, out, x, rows, rows),
        }[name]
        idle = name == "send" and self.rank > 1
        return int if idle else functools.partial(function, *arguments, group=self.group)

    def _ddp(self, x):
        """A model of one parameter, whose gradient is `x`. BPCM's has the hook."""
        import torch

        import bpcm.torch

        class Gradient(torch.autograd.Function):  # it allocates nothing, which would take longest
            forward = staticmethod(lambda _, weight: torch.zeros(()))
            backward = staticmethod(lambda *_: x)

        model = torch.nn.Linear(x.numel(), 1, bias=False)
        model.forward = lambda _: Gradient.apply(model.weight)
        options = {"process_group": self.group, "gradient_as_bucket_view": True}
        ddp = torch.nn.parallel.DistributedDataParallel(model, **options)
        if self.group.name() == "bpcm":
            bpcm.torch.register(ddp)

        def step():
            model.zero_grad(set_to_none=False)
            ddp(x).backward()
            return model.weight.grad

        return step


class Mpi:
    empty = staticmethod(np.empty)

    def __init__(self):
        from mpi4py import MPI

        self.mpi, self.world = MPI, MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.Barrier

    def any(self, wish):
        return self.world.allreduce(wish)

    def prepare(self, name, out, x, dtype):
        world, in_place, at_root = self.world, self.mpi.IN_PLACE, self.rank == 0
        function, *arguments = {
            "allreduce": (world.Allreduce, in_place, x),
            "broadcast": (world.Bcast, x),
            "reduce": (world.Reduce, *((in_place, x) if at_root else (x, None))),
            "allgather": (world.Allgather, x, out),
            "reduce_scatter": (world.Reduce_scatter_block, x, out),
            "alltoall": (world.Alltoall, x, out),
            "gather": (world.Gather, x, out),
            "scatter": (world.Scatter, x, out),
            "send": (world.Send, x, 1) if at_root else (world.Recv, x, 0),
            "barrier": (world.Barrier,),
        }[name]
        return int if name == "send" and self.rank > 1 else functools.partial(function, *arguments)


def contender_named(name):
    if name == "mpi":
        return Mpi()
    if name in ("numpy", "shared"):
        import bpcm

        return Bpcm(bpcm.init(), shared=name == "shared")
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return Torch(dist.new_group(backend=name))


def serve(path, names):
    """Times the cases that `turns.job` asks for."""
    contenders = {name: contender_named(name) for name in names}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        for line in connection.makefile():
            name, case = json.loads(line)
            connection.sendall(b"%r\n" % case_seconds(contenders[name], *case))


def allreduce_times(sizes):
    contender = contender_named("numpy")
    return [case_seconds(contender, "allreduce", nbytes, "float32") for nbytes in sizes]


if __name__ == "__main__":
    serve(sys.argv[1], ["mpi"])
