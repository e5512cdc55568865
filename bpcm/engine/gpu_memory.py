"""Gets an operation on GPU arrays its memory, and holds its steps until its arrays are ready.

A large operation runs its steps on the GPU, with scratch and staging buffers from the slabs. A
small one is copied to a host **bounce buffer**, runs there like any host operation, and is copied
back. That takes two GPU commands, where running on the GPU takes several for each step.
"""

from bpcm.engine.device import Device, allocate, deallocate
from bpcm.engine.state import Operation
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke


@compiled
def begin_on_gpu(op: Operation) -> bool:
    """Returns whether the operation has its memory, and its arrays have been produced."""
    schedule, device, window = op.schedule, op.schedule.gpu.device, op.schedule.flow.window
    if not op.slab_memory and not device.is_exhausted:
        op.slab_memory = allocate(device.slab, window * schedule.scratch_bytes)
    if op.slab_memory and not op.pinned_memory and not device.is_exhausted:
        op.pinned_memory = allocate(device.pinned, window * schedule.gpu.pinned_bytes)
    device.is_exhausted |= not op.pinned_memory
    if not op.pinned_memory or not invoke(device.has_passed, device.address, op.event):
        return False
    for index in range(window):
        op.slices[index].scratch = op.slab_memory + index * schedule.scratch_bytes
        op.slices[index].pinned = op.pinned_memory + index * schedule.gpu.pinned_bytes
    op.event = 0
    return True


@compiled
def fill_bounce_buffer(op: Operation) -> bool:
    """Returns whether the input is in host memory now, and the slices point there."""
    bounce, device = op.schedule.bounce, op.schedule.bounce.device
    # The output follows the input in the buffer, unless the operation is in place.
    output_at = 0 if op.input == op.output else bounce.input_bytes + -bounce.input_bytes % GRAIN
    if not op.pinned_memory and not device.is_exhausted:
        nbytes = max(output_at + bounce.output_bytes, bounce.input_bytes)
        op.pinned_memory = allocate(device.pinned, nbytes)
    device.is_exhausted |= not op.pinned_memory
    is_due = op.pinned_memory and not op.bounce_command
    if is_due and invoke(device.has_passed, device.address, op.event):
        op.bounce_command = _copy(device, op.pinned_memory, op.input, bounce.input_bytes)
    if not op.bounce_command or device.completed < op.bounce_command:
        return False
    op.device_output, op.input, op.output = (
        op.output,
        op.pinned_memory,
        op.pinned_memory + output_at,
    )
    for index in range(op.opened):
        op.slices[index].input = op.input + index * op.schedule.segment
        op.slices[index].output = op.output + index * op.schedule.segment
    op.event = op.bounce_command = 0
    return True


@compiled
def empty_bounce_buffer(op: Operation) -> bool:
    """Returns whether the output is on the GPU now."""
    bounce = op.schedule.bounce
    if not bounce.writes_output:
        return True
    if not op.bounce_command:
        op.bounce_command = _copy(bounce.device, op.device_output, op.output, bounce.output_bytes)
    return 0 < op.bounce_command <= bounce.device.completed


@compiled
def free_gpu_memory(op: Operation) -> None:
    deallocate(op.world.device.slab, op.slab_memory)
    deallocate(op.world.device.pinned, op.pinned_memory)


@compiled
def _copy(device: Device, to: int, source: int, nbytes: int) -> int:
    return invoke(device.command, device.address, 0, to, 0, source, nbytes, 0, 0, 0, 0)
