"""Where a lossy codec comes into a slice's steps.

Sums are worked out in float32. A partial sum is rounded only as it goes to another node. A finished
one is rounded where it is made, so that its maker has the same bits as all who are sent it.
"""

from bpcm.engine.layout import COMMANDS_IN_FLIGHT, Call, Link, Operand, Operation, Slice, Step
from bpcm.engine.steps import address_of, compute, length_of, weight_of
from bpcm.plan.program import OUTPUT
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.jit import compiled


@compiled
def on_the_wire(call: Call, link: Link, nbytes: int) -> int:
    block = call.coding.plain_bytes
    return (nbytes + block - 1) // block * GRAIN if link.coded else nbytes


@compiled
def has_room(call: Call) -> bool:
    """A step cannot be taken again once it has added, so its decoding and rounding must fit too."""
    if not (call.device and call.coding.plain_bytes):
        return True
    return call.device.issued - call.device.released <= COMMANDS_IN_FLIGHT - 3


@compiled
def encode(op: Operation, part: Slice, step: Step, stage: int) -> bool:
    call, source = op.call, address_of(part, step.right)
    residual = _residual(call, part, step.right) if weight_of(op, step.right) < call.ranks else 0
    nbytes = length_of(op, part, step)
    return compute(call, part, call.coding.encode, stage, residual, source, nbytes, 0, 0)


@compiled
def round_if_finished(op: Operation, part: Slice, index: int) -> None:
    call, step = op.call, op.call.steps[index]
    if call.coding.plain_bytes and step.left.buffer >= 0 and op.weights[index] == call.ranks:
        out, residual = address_of(part, step.out), _residual(call, part, step.out)
        compute(call, part, call.coding.round, out, residual, out, length_of(op, part, step), 0, 0)


@compiled
def _residual(call: Call, part: Slice, place: Operand) -> int:
    return part.input + place.offset if call.coding.feeds_back and place.buffer == OUTPUT else 0
