"""Refuses arguments that do not fit together, before anything is sent."""

import numbers
from typing import Any

from bpcm import parse
from bpcm.buffers import Buffer, as_buffer
from bpcm.errors import ArgumentError
from bpcm.kernels.dtypes import DTYPES


def checked_timeout(timeout: object) -> float | None:
    """Seconds, or text as in a config file. None and 0 leave the job's own in force."""
    if timeout is None or (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        return float(timeout) if timeout else None
    try:
        return parse.positive_seconds(timeout)
    except ValueError as error:
        raise ArgumentError(f"timeout={timeout!r}: {error}") from None


def require_writable(name: str, writable: bool) -> None:
    if not writable:
        raise ArgumentError(f"{name} writes its result to the array, but that is read-only")


def require_alike(name: str, source: Buffer, target: Buffer, inputs: int, outputs: int) -> None:
    if source[2] != target[2]:
        raise ArgumentError(f"{name} has an input of {source[2]} and an output of {target[2]}")
    if (source[6] and source[6][0]) != (target[6] and target[6][0]):
        raise ArgumentError(f"{name} has its input and its output on different devices")
    itemsize = DTYPES[source[2]].itemsize
    if source[1] % (inputs * itemsize) or source[1] * outputs != target[1] * inputs:
        raise ArgumentError(
            f"{name} has an input of {source[1] // itemsize} elements and an output of "
            f"{target[1] // itemsize}, which are not {inputs} and {outputs} equal blocks"
        )


def checked_residual(given: Any, x: Buffer) -> Buffer:
    residual = as_buffer(given)
    require_alike("allreduce", residual, x, 1, 1)
    if residual[5] or not residual[3] or abs(residual[0] - x[0]) < x[1]:
        raise ArgumentError("a residual must be contiguous and writable, and apart from the array")
    return residual
