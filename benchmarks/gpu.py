"""The reduce kernel beside a plain copy; allreduce and training steps beside Gloo and NCCL."""

from benchmarks import report, steps, timing
from testbed.gpus import has_gpu, own_gpu
from testbed.ranks import run

SIZES = [8, 64 * 2**10, 2**20, 25 * 2**20, 256 * 2**20]


def kernel_bandwidths(dtypes):
    """Bytes read and written a second: of a copy, then of the kernel on each dtype."""
    import cupy
    import numpy as np
    from cupyx.profiler import benchmark

    from bpcm.cuda import commands, kernels

    nbytes = 2**30
    a, b = cupy.zeros(nbytes, np.uint8), cupy.ones(nbytes, np.uint8)

    def rate(passes, call, *arguments):
        return passes * nbytes / float(np.median(benchmark(call, arguments, n_repeat=20).gpu_times))

    rates = [rate(2, a.data.copy_from_device_async, b.data, nbytes)]
    for dtype in dtypes:
        kernel = cupy.RawKernel(kernels.source(dtype, "avg"), "reduce", kernels.OPTIONS)
        arguments = (a, a, b, *np.array([nbytes, 1, 1, 2], np.int64))
        rates.append(rate(3, kernel, (commands.MOST_BLOCKS,), (kernels.THREADS,), arguments))
    return rates


def allreduce_times(backend):
    import torch
    import torch.distributed as dist

    from bpcm import _torch_entry

    _torch_entry.register()
    device = own_gpu()
    dist.init_process_group(backend)

    def allreduce(x):
        dist.all_reduce(x)
        torch.cuda.synchronize()

    def barrier():
        torch.cuda.synchronize()
        dist.barrier()

    place = dist.get_rank(), dist.get_world_size()
    arrays = (torch.empty(nbytes // 4, device=device) for nbytes in SIZES)
    return [timing.allreduce_seconds(allreduce, barrier, x, *place) for x in arrays]


def main():
    if not has_gpu():
        return print("\nNot run: gpu; there is none.")
    dtypes = ["float32", "bfloat16", "float16"]
    [[copy, *rates]] = run(kernel_bandwidths, 1, dtypes)
    report.heading("Copy", *(f"Averaging {dtype}" for dtype in dtypes))
    report.row(f"{copy / 1e9:.0f} GB/s", *(f"{rate / copy:.0%}" for rate in rates))
    report.heading("CUDA tensors, 2 ranks, fp32", *map(report.size, SIZES))
    for backend in ("gloo", "nccl", "bpcm"):
        try:
            times = run(allreduce_times, 2, backend, env={"NCCL_MULTI_RANK_GPU_ENABLE": "1"})
            report.row(backend, *report.slowest(times))
        except AssertionError:
            if backend != "nccl":
                raise
            report.row("nccl: did not run; before 2.30 it needs a GPU for each rank")
    steps.heading()
    for name in ("ResNet-50", "GPT-2-sized"):
        steps.compare("2 ranks", name, 2, [{}], 15, True, 32)
    return None
