"""One way of timing an allreduce, for BPCM and for each peer. These functions run as ranks."""

import json
import statistics
import sys
import time

import numpy as np


def median_seconds(allreduce, barrier, x, rank, size):
    """The array is rewritten before each call, and the result is checked."""
    seconds = []
    began = time.perf_counter()
    while True:
        for _ in range(5 if len(x) > 2**18 else 100):
            x[:] = rank + 1
            barrier()
            start = time.perf_counter()
            allreduce(x)
            seconds.append(time.perf_counter() - start)
            barrier()
        assert (x == size * (size + 1) / 2).all()
        x[:] = time.perf_counter() - began < 0.5
        allreduce(x)  # all ranks stop together
        if x[0] < size and len(seconds) >= 15:
            return statistics.median(seconds[3:])


def bpcm_times(sizes, shared=False):
    import bpcm

    with bpcm.init() as comm:
        make = comm.empty if shared else np.empty
        arrays = (make(nbytes // 4, np.float32) for nbytes in sizes)
        return [
            median_seconds(comm.allreduce, comm.barrier, x, comm.rank, comm.size) for x in arrays
        ]


def torch_times(sizes, backend):
    import torch
    import torch.distributed as dist

    dist.init_process_group(backend)
    place = dist.get_rank(), dist.get_world_size()
    times = [
        median_seconds(dist.all_reduce, dist.barrier, torch.empty(n // 4), *place) for n in sizes
    ]
    dist.destroy_process_group()
    return times


def mpi_times(sizes):
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def allreduce(x):
        world.Allreduce(MPI.IN_PLACE, x)

    arrays = (np.empty(nbytes // 4, np.float32) for nbytes in sizes)
    times = [median_seconds(allreduce, world.Barrier, x, world.rank, world.size) for x in arrays]
    return world.gather(times)


if __name__ == "__main__" and (times := mpi_times(json.loads(sys.argv[1]))):
    print(json.dumps(times))
