"""Kernels against torch's own element-wise operations, bit for bit."""

import ctypes

import numpy as np
import pytest
import torch

from bpcm.kernels.dtypes import DTYPES
from bpcm.kernels.reductions import kernel

TORCH_OPS = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
CASES = [(d.name, op) for d in DTYPES.values() for op in d.ops]
COUNT = 70_001


def apply(name, op, a, b, weights=(1, 1, 2), out=None):
    out = torch.empty_like(a) if out is None else out
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(kernel(name, op))
    call(out.data_ptr(), a.data_ptr(), b.data_ptr(), a.nbytes, *weights)
    return out


def any_bits(name, seed):
    """With NaNs, infinities, subnormals and both zeros among them."""
    noise = np.random.default_rng(seed).integers(0, 256, COUNT * DTYPES[name].itemsize, np.uint8)
    x = torch.from_numpy(noise % 2 if name == "bool" else noise).view(getattr(torch, name))
    if x.is_floating_point():
        special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1.0])
        x[:36] = special.repeat(6) if seed % 2 else special.repeat_interleave(6)
    return x


def bits(x):
    return x.view(torch.uint8)


def reference(name, op, a, b):
    if name in ("uint16", "uint32", "uint64"):  # torch stores these but has no arithmetic for them
        ufunc = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
        return torch.from_numpy(
            getattr(np, ufunc.get(op) or f"bitwise_{op[1:]}")(a.numpy(), b.numpy())
        )
    return TORCH_OPS[op](a, b)


@pytest.mark.parametrize(
    ("name", "op"), [c for c in CASES if c[1] != "avg" and "complex" not in c[0]]
)
def test_matches_torch(name, op):
    a, b = any_bits(name, 0), any_bits(name, 1)
    got, expected = apply(name, op, a, b), reference(name, op, a, b)
    if got.is_floating_point():
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert torch.equal(bits(got), bits(expected))


@pytest.mark.parametrize(("name", "op"), CASES)
@pytest.mark.slow
def test_same_bits_in_either_order_and_in_place(name, op):
    a, b = any_bits(name, 2), any_bits(name, 3)
    forward = apply(name, op, a, b)
    assert torch.equal(bits(forward), bits(apply(name, op, b, a)))
    assert torch.equal(bits(forward), bits(apply(name, op, a, b, out=a)))


@pytest.mark.parametrize("name", ["complex32", "complex64", "complex128"])
@pytest.mark.parametrize("op", ["sum", "prod", "avg"])
def test_complex(name, op):
    a, b = torch.randint(-9, 9, (2, 1001, 2), generator=torch.manual_seed(0)).double()
    a, b, dtype = torch.view_as_complex(a), torch.view_as_complex(b), getattr(torch, name)
    expected = (a + b) / 2 if op == "avg" else TORCH_OPS[op](a, b)
    assert torch.equal(apply(name, op, a.to(dtype), b.to(dtype)).to(a.dtype), expected)


@pytest.mark.parametrize("ranks", [2, 3, 5, 8])
@pytest.mark.parametrize("name", ["float32", "float64", "int32", "uint8"])
def test_average_is_the_sum_divided(name, ranks):
    seed, dtype = torch.manual_seed(ranks), getattr(torch, name)
    parts = torch.randn(ranks, 1001, generator=seed) * 5
    parts = (parts.abs() if name == "uint8" else parts).to(dtype)
    average = total = parts[0]
    for k in range(1, ranks):
        average, total = apply(name, "avg", average, parts[k], (k, 1, ranks)), total + parts[k]
    rounding = None if dtype.is_floating_point else "trunc"
    assert torch.equal(
        average, torch.div(total, torch.full_like(total, ranks), rounding_mode=rounding)
    )


def test_float16_average_does_not_overflow():
    large = average = torch.full((100,), 49152.0, dtype=torch.float16)
    for k in range(1, 6):
        average = apply("float16", "avg", average, large, (k, 1, 6))
    assert torch.equal(average, large)
