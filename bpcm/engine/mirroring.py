"""Runs a small operation on GPU arrays as one on host memory, between a copy out and a copy back.

That takes two commands and no kernel, where the paths between GPUs take several for each step.
"""

from bpcm.engine.layout import Device, Operation
from bpcm.engine.staging import borrow
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke


@compiled
def fill_mirror(op: Operation) -> bool:
    """Whether its input is in host memory now, and its slices point there."""
    call, device = op.call, op.call.mirror
    # The output's mirror follows the input's, unless they are one.
    gap = 0 if op.input == op.output else call.input_bytes + -call.input_bytes % GRAIN
    if not op.pinned_memory and not device.starved:
        op.pinned_memory = borrow(device.pinned, max(gap + call.output_bytes, call.input_bytes))
    device.starved |= not op.pinned_memory
    if op.pinned_memory and not op.copy and invoke(device.has_passed, device.address, op.after):
        op.copy = _copy(device, op.pinned_memory, op.input, call.input_bytes)
    if not op.copy or device.released < op.copy:
        return False
    op.input_shift = op.pinned_memory - op.input
    op.output_shift = op.pinned_memory + gap - op.output
    for index in range(call.window):
        op.slices[index].input += op.input_shift
        op.slices[index].output += op.output_shift
    op.after = op.copy = 0
    return True


@compiled
def empty_mirror(op: Operation) -> bool:
    """Whether its output is on the GPU now."""
    call, device = op.call, op.call.mirror
    if not call.writes_output:
        return True
    if not op.copy:
        op.copy = _copy(device, op.output, op.output + op.output_shift, call.output_bytes)
    return 0 < op.copy <= device.released


@compiled
def _copy(device: Device, to: int, source: int, nbytes: int) -> int:
    return invoke(device.command, device.address, 0, to, 0, source, nbytes, 0, 0, 0)
