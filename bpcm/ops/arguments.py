"""Refuses arguments that do not fit together, before anything is sent."""

import numbers
from typing import Any

from bpcm import parse
from bpcm.buffers import Buffer, as_buffer
from bpcm.errors import ArgumentError
from bpcm.kernels.dtypes import DTYPES


def checked_timeout(timeout: object) -> float | None:
    """Seconds, or text as in a config file. None and 0 leave the configured timeout in force."""
    if timeout is None or (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        return float(timeout) if timeout else None
    try:
        return parse.positive_seconds(timeout)
    except ValueError as error:
        raise ArgumentError(f"timeout={timeout!r}: {error}") from None


def require_writable(name: str, buffer: Buffer) -> None:
    if not buffer.writable:
        raise ArgumentError(f"{name} writes its result to the array, but that is read-only")


def require_alike(name: str, source: Buffer, target: Buffer, inputs: int, outputs: int) -> None:
    if source.dtype != target.dtype:
        raise ArgumentError(
            f"{name} has an input of {source.dtype} and an output of {target.dtype}"
        )
    if source.ordinal != target.ordinal:
        raise ArgumentError(f"{name} has its input and its output on different devices")
    itemsize = DTYPES[source.dtype].itemsize
    if source.nbytes % (inputs * itemsize) or source.nbytes * outputs != target.nbytes * inputs:
        raise ArgumentError(
            f"{name} has an input of {source.nbytes // itemsize} elements and an output of "
            f"{target.nbytes // itemsize}, which are not {inputs} and {outputs} equal blocks"
        )


def checked_residual(given: Any, x: Buffer) -> Buffer:
    residual = as_buffer(given)
    require_alike("allreduce", residual, x, 1, 1)
    if residual.temporary or not residual.writable or abs(residual.address - x.address) < x.nbytes:
        raise ArgumentError("a residual must be contiguous and writable, and apart from the array")
    return residual
