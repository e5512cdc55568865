"""The CUDA kernels without a GPU: NVRTC builds them, and a C++ compiler runs their logic."""

import ctypes
import shutil
import subprocess

import pytest
import torch

from bpcm.cuda import kernels
from tests.conftest import require
from tests.test_kernels import CASES, any_bits, apply, bits

PRELUDE = """
#include <cstring>
#define __device__
#define __global__
#define __launch_bounds__(threads)
struct { int x; } blockIdx, threadIdx, gridDim;
template <class To, class From> To as(From x) { To y; std::memcpy(&y, &x, sizeof y); return y; }
float __int_as_float(int x) { return as<float>(x); }
int __float_as_int(float x) { return as<int>(x); }
double __longlong_as_double(long long x) { return as<double>(x); }
float widen(unsigned short x) { return as<_Float16>(x); }
unsigned short narrow(float x) { return as<unsigned short>((_Float16)x); }
typedef long long W;
extern "C" void launch(void (*kernel)(W, W, W, W, W, W, W), W a, W b, W c, W d, W e, W f, W g) {
  gridDim.x = 3;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) kernel(a, b, c, d, e, f, g);
}
"""


def all_kernels():
    renamed = ((kernels.source(*case), "_".join(case)) for case in CASES)
    return "".join(
        f"namespace n_{name} {{ {source.replace('reduce(', name + '(')} }}\n"
        for source, name in renamed
    )


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture):
    code = kernels.build(all_kernels(), architecture)
    assert code.startswith(b"\x7fELF")
    assert all(f".text.{name}_{op}".encode() in code for name, op in CASES)


@pytest.fixture(scope="module")
def on_the_host(tmp_path_factory):
    require(not shutil.which("g++") and "needs g++")
    library = tmp_path_factory.mktemp("kernels") / "kernels.so"
    options = f"-xc++ -std=c++17 -ffp-contract=off -shared -fPIC -DTHREADS={kernels.THREADS} -"
    source = (PRELUDE + all_kernels()).encode()
    subprocess.run(["g++", *options.split(), "-o", library], input=source, check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize(("name", "op"), CASES)
def test_same_bits_as_the_host_kernel(on_the_host, name, op):
    for skip, weights in ((0, (1, 1, 2)), (1, (2, 1, 3)), (0, (3, 2, 7))):
        a, b = any_bits(name, 0)[skip:], any_bits(name, 1)[skip:]
        out = torch.empty_like(a)
        words = (out.data_ptr(), a.data_ptr(), b.data_ptr(), a.nbytes, *weights)
        on_the_host.launch(getattr(on_the_host, f"{name}_{op}"), *map(ctypes.c_int64, words))
        assert torch.equal(bits(out), bits(apply(name, op, a, b, weights)))
