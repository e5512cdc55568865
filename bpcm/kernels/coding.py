"""Builds CPU kernels for whole segments from a codec's `encode` and `decode`, which do one block.

The engine calls them by address, through `compute` in `bpcm/engine/steps.py`, with the signature of
a reduction: (out, residual, source, nbytes, three unused). `nbytes` counts the float32 side.

- "encode" packs each `values` floats of `source` into one block of GRAIN (64) bytes at `out`.
- "decode" is the inverse.
- "round" does both, so that the rank that computed a sum has the same bits as its receivers.

Unless `residual` is 0, "encode" and "round" add it to the input, and store the new error in it.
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

KERNEL_KINDS = ("encode", "decode", "round")
load, store = accessors("float32")


@functools.cache
@default_float_mode()  # so that `body`'s constants and the check below are the same on all ranks
def codec_kernels(name: str, body: Callable[..., Any], values: int) -> dict[str, int]:
    """Returns the address of each of the three kernels."""
    encode, decode = map(inlined, body(accessors))
    loops = {
        "encode": _encoding_loop(values, encode, decode, rounds=False),
        "decode": _decoding_loop(values, decode),
        "round": _encoding_loop(values, encode, decode, rounds=True),
    }
    suffix = f"{zlib.crc32(name.encode())}_{values}"
    kernels = {kind: compile_loop(loop, f"{kind}_{suffix}", False) for kind, loop in loops.items()}
    _require_idempotent(name, kernels, values)
    return kernels


def _require_idempotent(name: str, kernels: dict[str, int], values: int) -> None:
    """Each rank that forwards a rounded sum encodes it again, which must not change its bits."""
    rng = np.random.default_rng(0)
    scales = np.exp(rng.uniform(-30, 30, (256, 1)))
    once = (rng.normal(size=(256, values)) * scales).astype(np.float32)
    twice = np.empty_like(once)
    round_ = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(kernels["round"])
    for out in (once, twice):
        round_(out.ctypes.data, 0, once.ctypes.data, once.nbytes, 0, 0, 0)
    if once.tobytes() != twice.tobytes():
        raise ConfigError(
            f"codec {name!r} changes values that it has decoded itself, so ranks would differ"
        )


def _encoding_loop(values: int, encode: Any, decode: Any, rounds: bool) -> Callable[..., None]:
    size = 4 * values

    def loop(out: int, residual: int, source: int, nbytes: int, _: int, __: int, n: int) -> None:
        # Stack buffers for one block: its input values, their decoded form, and its encoded form.
        exact, decoded, spare = stack_page(), stack_page(), stack_words()
        for index in range((nbytes + size - 1) // size):
            start = index * size
            length, plain = min(nbytes - start, size), source + start
            if residual or length < size:  # use a copy, to add the residual or to pad with zeros
                zero_bytes(exact, size)
                move_bytes(exact, plain, length)
                for i in range(length // 4 if residual else 0):
                    store(exact, i, load(exact, i) + load(residual + start, i))
                plain = exact
            block = spare if rounds else out + index * GRAIN
            encode(plain, block)
            if rounds or residual:
                decode(block, decoded)
            for i in range(length // 4 if residual else 0):
                error = load(exact, i) - load(decoded, i)
                # An infinity or NaN in the residual would spoil every later step.
                store(residual + start, i, error if math.isfinite(error) else np.float32(0))
            if rounds:
                move_bytes(out + start, decoded, length)

    return loop


def _decoding_loop(values: int, decode: Any) -> Callable[..., None]:
    size = 4 * values

    def loop(out: int, _: int, source: int, nbytes: int, __: int, ___: int, n: int) -> None:
        whole, last = nbytes // size, stack_page()
        for index in range(whole):
            decode(source + index * GRAIN, out + index * size)
        if nbytes > whole * size:  # decoding a partial block in place would overrun `out`
            decode(source + whole * GRAIN, last)
            move_bytes(out + whole * size, last, nbytes - whole * size)

    return loop
