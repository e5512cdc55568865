"""Results have the bits of the default floating-point mode, whatever mode a thread is in."""

import ctypes
import hashlib
import math
import platform
import re
from contextlib import contextmanager

import llvmlite.binding
import numpy as np
import pytest
import torch
from llvmlite import ir

import bpcm
from bpcm.kernels.coding import KERNEL_KINDS, codec_kernels
from bpcm.kernels.reductions import kernel
from bpcm.plan.codecs import codecs
from bpcm_transport.native import float_mode
from bpcm_transport.native.jit import entry_point
from testbed.ranks import run
from tests.support import rank

LIBM = ctypes.CDLL("libm.so.6")
ROUNDING = {
    "x86_64": {"down": 0x400, "up": 0x800, "to zero": 0xC00},
    "aarch64": {"down": 0x800000, "up": 0x400000, "to zero": 0xC00000},
}[platform.machine()]
MODES = ["flush", *ROUNDING]


def set_mode(mode):
    assert torch.set_flush_denormal(mode == "flush")
    assert LIBM.fesetround(ROUNDING.get(mode, 0)) == 0


@contextmanager
def thread_in(mode):
    set_mode(mode)
    try:
        yield
    finally:
        set_mode("default")


def observed_mode(tiny=5e-324, one=1.0, ulp=2.0**-52):
    """From what this thread's arithmetic does."""
    if not tiny * one:
        return "flush"
    away = (one + 0.75 * ulp > one, -one - 0.75 * ulp < -one)
    return {(1, 1): "default", (1, 0): "up", (0, 1): "down", (0, 0): "to zero"}[away]


def noise(seed, dtype, count=1003):
    """Half are denormal or nearly so, and the others need rounding."""
    values = torch.randn(count, dtype=torch.float64, generator=torch.manual_seed(seed))
    values[::2] *= torch.finfo(getattr(torch, dtype)).tiny
    return values.to(getattr(torch, dtype))


def bits(x):
    return x.view(torch.uint8).numpy().tobytes()


def require_same_bits_in_every_mode(address, operands, *arguments):
    """`operands` are what the kernel gets first. It may write to them."""
    results = {}
    for mode in ("default", *MODES):
        copies = [x.clone() for x in operands]
        with thread_in(mode):
            words = *(x.data_ptr() for x in copies), *arguments
            ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(address)(*words)
            assert observed_mode() == mode
        results[mode] = [bits(x) for x in copies]
    assert [mode for mode in MODES if results[mode] != results["default"]] == []


@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        *(("float32", op) for op in ("sum", "avg", "min", "max", "prod")),
        *((dtype, "avg") for dtype in ("float16", "bfloat16", "float64")),
        ("complex64", "prod"),
    ],
)
def test_reductions(dtype, op):
    operands = [noise(seed, dtype.replace("complex64", "float32")) for seed in range(3)]
    require_same_bits_in_every_mode(kernel(dtype, op), operands, operands[0].nbytes, 2, 1, 3)


def test_arithmetic_on_the_weights_stays_inside_the_switch():
    """So many ranks that float32 has to round the divisor."""
    operands, n = [noise(seed, "float32") for seed in range(3)], 2**25 + 3
    address = kernel("float32", "avg")
    require_same_bits_in_every_mode(address, operands, operands[0].nbytes, n - 1, 1, n)


@pytest.mark.parametrize("name", ["bf16", "fp16", "int8"])
def test_codecs(name):
    codec = codecs()[name]
    kernels = codec_kernels(name, codec.body, codec.values)
    for job in KERNEL_KINDS:
        operands = [noise(seed, "float32") for seed in range(3)]
        require_same_bits_in_every_mode(kernels[job], operands, operands[0].nbytes, 0, 0, 0)


ONE, TWO, TEN = 1.0, 2.0, 10.0


def folded():
    """LLVM has the C library work this out, while it compiles."""
    return np.float64(math.sqrt(TWO)).view(np.int64)


def tenths(element):
    """Its scale is computed by Python, and its `decode` is not exact."""
    (load, store), (load_short, store_short) = element("float32"), element("int16")
    step = np.float32(ONE / TEN)

    def encode(values, block):
        for i in range(32):
            store_short(block, i, np.int16(np.rint(min(max(load(values, i) / step, -999), 999))))

    def decode(block, values):
        for i in range(32):
            store(values, i, np.float32(load_short(block, i)) * step)

    return encode, decode


def compiles_in(modes):
    x, mode = noise(0, "float32"), modes[rank()]
    with thread_in(mode):
        constant, address = entry_point(folded)(), codec_kernels("tenths", tenths, 32)["round"]
        assert observed_mode() == mode
    ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(address)(
        x.data_ptr(), 0, x.data_ptr(), x.nbytes, 0, 0, 0
    )
    return constant, bits(x).hex()


def test_compiling_in_another_mode(tmp_path):
    modes = ["default", "flush", "down"]
    env = [{"BPCM_CACHE_DIR": str(tmp_path / mode)} for mode in modes]
    first, *others = run(compiles_in, len(modes), modes, env=env)
    assert others == [first] * len(others)


def sums_in(modes, when):
    cases = [(count, codec) for count in (1003, 300_003) for codec in (None, "int8")]
    arrays = [noise(rank(), "float32", count).numpy() for count, _ in cases * 2]
    if when == "before init":  # the progress thread inherits it
        set_mode(modes[rank()])
    with bpcm.init() as comm:
        set_mode(modes[rank()])
        for x, (_, codec) in zip(arrays, cases, strict=False):
            comm.allreduce(x, "avg", codec=codec)
        for x, (_, codec) in zip(arrays[len(cases) :], cases, strict=True):
            work = comm.allreduce(x, codec=codec, async_op=True)
            while not work.done():  # waiting would take the work from the progress thread
                pass
    assert observed_mode() == modes[rank()]
    return [hashlib.sha256(x).hexdigest() for x in arrays]


@pytest.mark.parametrize("when", ["before init", "after init"])
@pytest.mark.slow
def test_ranks_in_different_modes_get_the_default_bits(when):
    expected = run(sums_in, "aab", ["default"] * 3, when)[0]
    assert run(sums_in, "aab", ["flush", "default", "up"], when) == [expected] * 3


@pytest.mark.parametrize("mode", MODES)
def test_the_context_manager(mode):
    seen = []

    def fail_inside():
        with float_mode.default_float_mode():
            seen.append(observed_mode())
            raise KeyError

    with thread_in(mode):
        with pytest.raises(KeyError):
            fail_inside()
        seen.append(observed_mode())
    assert seen == ["default", mode]


@pytest.mark.parametrize(
    ("architecture", "read", "write", "convert"),
    [("x86_64", "stmxcsr", "ldmxcsr", "cvtsi2s"), ("aarch64", r"mrs.*FPCR", r"msr\sFPCR", "scvtf")],
)
def test_the_switch_on_each_architecture(architecture, read, write, convert):
    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    module, word, real = ir.Module(), ir.IntType(64), ir.FloatType()
    module.triple = f"{architecture}-unknown-linux-gnu"
    kind = ir.FunctionType(ir.VoidType(), [word, real.as_pointer()])
    function = ir.Function(module, kind, "convert")
    builder = ir.IRBuilder(function.append_basic_block())
    mode = float_mode.enter_default_mode.emit(builder, (), [])
    number = float_mode.pin.emit(builder, (), [function.args[0]])
    builder.store(builder.sitofp(number, real), function.args[1])
    float_mode.restore_mode.emit(builder, (), [mode])
    builder.ret_void()
    try:
        target = llvmlite.binding.Target.from_triple(module.triple)
    except RuntimeError:
        pytest.skip(f"this llvmlite has no code generator for {architecture}")
    machine = target.create_target_machine(opt=0)  # which keeps the blocks in their order
    assembly = machine.emit_assembly(llvmlite.binding.parse_assembly(str(module)))
    assert re.search("(?s:.*)".join([read, write, convert, write]), assembly), assembly
