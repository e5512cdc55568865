"""Turns a codec's two functions on one block into kernels for whole segments.

All are called like a reduction: (out, residual or 0, source, bytes of plain values, ...).
"""

import ctypes
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from bpcm.errors import ConfigError
from bpcm.kernels.elements import accessors
from bpcm.kernels.reductions import compile_loop
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.float_mode import default_float_mode
from bpcm_transport.native.jit import inlined
from bpcm_transport.native.primitives import move_bytes, stack_page, stack_words, zero_bytes

#: "round" writes what decoding would give, so that a sum's owner has the same bits as all others.
JOBS = ("encode", "decode", "round")
load, store = accessors("float32")


@functools.cache
@default_float_mode()  # `body` may compute constants, and all ranks must judge stability alike
def codec_kernels(name: str, body: Callable[..., Any], values: int) -> dict[str, int]:
    encode, decode = map(inlined, body(accessors))
    loops = _coding(values, encode, decode, False), _decoding(values, decode)
    kernels = {
        job: compile_loop(loop, f"{job}_{zlib.crc32(name.encode())}_{values}", False)
        for job, loop in zip(JOBS, (*loops, _coding(values, encode, decode, True)), strict=True)
    }
    _require_stable(name, kernels, values)
    return kernels


def _require_stable(name: str, kernels: dict[str, int], values: int) -> None:
    """A rounded sum is encoded anew by each rank that passes it on, and must not change."""
    chance = np.random.default_rng(0)
    scales = np.exp(chance.uniform(-30, 30, (256, 1)))
    once = (chance.normal(size=(256, values)) * scales).astype(np.float32)
    twice = np.empty_like(once)
    round_ = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(kernels["round"])
    for out in (once, twice):
        round_(out.ctypes.data, 0, once.ctypes.data, once.nbytes, 0, 0, 0)
    if once.tobytes() != twice.tobytes():
        raise ConfigError(
            f"codec {name!r} changes values that it has decoded itself, so ranks would differ"
        )


def _coding(values: int, encode: Any, decode: Any, rounds: bool) -> Callable[..., None]:
    size = 4 * values

    def loop(out: int, residual: int, source: int, nbytes: int, _: int, __: int, n: int) -> None:
        wanted, got, spare = stack_page(), stack_page(), stack_words()
        for index in range((nbytes + size - 1) // size):
            start = index * size
            length, plain = min(nbytes - start, size), source + start
            if residual or length < size:
                zero_bytes(wanted, size)
                move_bytes(wanted, plain, length)
                for i in range(length // 4 if residual else 0):
                    store(wanted, i, load(wanted, i) + load(residual + start, i))
                plain = wanted
            block = spare if rounds else out + index * GRAIN
            encode(plain, block)
            if rounds or residual:
                decode(block, got)
            for i in range(length // 4 if residual else 0):
                lost = load(wanted, i) - load(got, i)
                store(residual + start, i, lost if math.isfinite(lost) else np.float32(0))
            if rounds:
                move_bytes(out + start, got, length)

    return loop


def _decoding(values: int, decode: Any) -> Callable[..., None]:
    size = 4 * values

    def loop(out: int, _: int, source: int, nbytes: int, __: int, ___: int, n: int) -> None:
        whole, last = nbytes // size, stack_page()
        for index in range(whole):
            decode(source + index * GRAIN, out + index * size)
        if nbytes > whole * size:
            decode(source + whole * GRAIN, last)
            move_bytes(out + whole * size, last, nbytes - whole * size)

    return loop
