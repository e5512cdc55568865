"""The CUDA kernels without a GPU: NVRTC builds them, and a C++ compiler runs their logic."""

import ctypes
import shutil
import subprocess

import pytest
import torch

from bpcm.cuda import kernels
from bpcm.kernels.coding import KERNEL_KINDS, codec_kernels
from bpcm.plan.codecs import codecs
from tests.conftest import require
from tests.kernels.test_kernels import CASES, any_bits, apply, bits

PRELUDE = """
#include <algorithm>
#include <cmath>
#include <cstring>
using std::max, std::min;
#define __shared__
#define __syncthreads()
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
    for (threadIdx.x = 0; threadIdx.x < LAUNCHED; threadIdx.x++) kernel(a, b, c, d, e, f, g);
}
"""


def all_kernels():
    renamed = ((kernels.source(*case), "_".join(case)) for case in CASES)
    return "".join(
        f"namespace n_{name} {{ {source.replace('reduce(', name + '(')} }}\n"
        for source, name in renamed
    )


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow
def test_every_kernel_compiles(architecture):
    code = kernels.build(all_kernels(), architecture)
    assert code.startswith(b"\x7fELF")
    assert all(f".text.{name}_{op}".encode() in code for name, op in CASES)


def built_for_the_host(source, threads, folder):
    require(not shutil.which("g++") and "needs g++")
    options = f"-xc++ -std=c++17 -ffp-contract=off -shared -fPIC -DLAUNCHED={threads} -"
    command = ["g++", *options.split(), "-o", folder / "kernels.so"]
    subprocess.run(command, input=(PRELUDE + source).encode(), check=True)
    return ctypes.CDLL(str(folder / "kernels.so"))


@pytest.fixture(scope="module")
def on_the_host(tmp_path_factory):
    return built_for_the_host(all_kernels(), kernels.THREADS, tmp_path_factory.mktemp("kernels"))


@pytest.mark.parametrize(("name", "op"), CASES)
def test_same_bits_as_the_host_kernel(on_the_host, name, op):
    for skip, weights in ((0, (1, 1, 2)), (1, (2, 1, 3)), (0, (3, 2, 7))):
        a, b = any_bits(name, 0)[skip:], any_bits(name, 1)[skip:]
        out = torch.empty_like(a)
        words = (out.data_ptr(), a.data_ptr(), b.data_ptr(), a.nbytes, *weights)
        on_the_host.launch(getattr(on_the_host, f"{name}_{op}"), *map(ctypes.c_int64, words))
        assert torch.equal(bits(out), bits(apply(name, op, a, b, weights)))


@pytest.mark.parametrize("name", ["bf16", "fp16", "int8"])
@pytest.mark.slow
def test_a_codec_gives_the_host_kernels_bits(name, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "THREADS", 1)  # which need not wait for each other
    codec, source = codecs()[name], ""
    for job in KERNEL_KINDS:
        code = kernels.codec_source(codec.cuda, codec.values, job).replace("reduce(", f"do_{job}(")
        source += f"namespace n_{job} {{ {code} }}\n"
    library = built_for_the_host(source, 1, tmp_path)
    host = codec_kernels(name, codec.body, codec.values)
    values = torch.randn(20_001, generator=torch.manual_seed(0)).mul(5).exp()
    values[:600] = any_bits("float32", 0)[:600]

    def results(launch):
        wire, (decoded, rounded, residual) = torch.zeros(20_001), torch.zeros(3, 20_001)
        for job, *arrays in [
            ("encode", wire, residual, values),
            ("decode", decoded, residual, wire),
            ("round", rounded, residual, values),
        ]:
            launch(
                job,
                *(
                    ctypes.c_int64(w)
                    for w in (*map(torch.Tensor.data_ptr, arrays), values.nbytes, 0, 0, 0)
                ),
            )
        return bits(torch.cat([wire, decoded, rounded, residual]))

    expected = results(
        lambda job, *words: ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(host[job])(*words)
    )
    assert torch.equal(
        results(lambda job, *w: library.launch(getattr(library, f"do_{job}"), *w)), expected
    )
