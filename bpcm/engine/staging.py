"""Sends from GPU memory, or encoded. Each link of a slice has a stage of one segment, which is
filled while the other slices' stages are on their way.

Users' memory is never given to a peer or a NIC: some of torch's allocations cannot be shared, and
the slab needs registering only once.
"""

from bpcm.engine.coding import encode, on_the_wire
from bpcm.engine.layout import (
    NONE,
    SLAB_PAGE,
    Call,
    Cursor,
    Kind,
    Link,
    Operation,
    Slab,
    SlabRange,
    Slice,
    Way,
)
from bpcm.engine.steps import (
    address_of,
    compute,
    is_ready,
    length_of,
    mark,
    may_send,
    post,
    weight_of,
)
from bpcm_transport.lane import FULL
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke, stack_words
from bpcm_transport.native.structs import size_of, view


@compiled
def begin_on_device(op: Operation) -> bool:
    """Whether it has its memory, and the work that produces its arrays has run."""
    call, device = op.call, op.call.device
    if not op.slab_memory and not device.starved:
        op.slab_memory = borrow(device.slab, call.window * call.scratch_bytes)
    if op.slab_memory and not op.pinned_memory and not device.starved:
        op.pinned_memory = borrow(device.pinned, call.window * call.pinned_bytes)
    device.starved |= not op.pinned_memory
    if not op.pinned_memory or not invoke(device.has_passed, device.address, op.after):
        return False
    for index in range(call.window):
        op.slices[index].scratch = op.slab_memory + index * call.scratch_bytes
        op.slices[index].pinned = op.pinned_memory + index * call.pinned_bytes
    op.after = 0
    return True


@compiled
def end_on_device(op: Operation) -> None:
    _hand_back(op.stream.engine.device.slab, op.slab_memory)
    _hand_back(op.stream.engine.device.pinned, op.pinned_memory)


@compiled
def send_staged(op: Operation, part: Slice, index: int) -> bool:
    link, cursor = op.call.links[index], part.cursors[index]
    step = op.call.steps[cursor.sending]
    stage = address_of(part, link.stage)
    length = on_the_wire(op.call, link, length_of(op, part, step))
    if part.marks[cursor.sending] == NONE:
        if not (is_ready(op, part, step) and stage_is_free(link, cursor)):
            return False
        if not (
            encode(op, part, step, stage)
            if link.coded
            else compute(op.call, part, 0, stage, 0, address_of(part, step.right), length, 0, 0)
        ):
            return False
        cursor.staging = part.last_command
        mark(part, cursor.sending, 0)  # what overwrites the source queues behind the copy
        return True
    if not (has_run(op.call, cursor.staging) and may_send(op, part, index, step)):
        return False

    weight, left = weight_of(op, step.right), length - cursor.sent_bytes
    if link.way == Way.IPC:
        place = view(SlabRange, stack_words())
        place.offset, place.nbytes = stage - op.call.device.slab.start, length
        taken = post(
            op, index, Kind.IN_SLAB, part.index, weight, place.address, size_of(SlabRange), False
        )
        taken = FULL if taken == FULL else left
    else:
        payload, direct = stage + cursor.sent_bytes, link.way == Way.DIRECT and left > 0
        taken = post(op, index, Kind.DATA, part.index, weight, payload, left, direct)
    if taken == FULL:
        return False
    cursor.ticket = max(cursor.ticket, link.peer.lane.ticket)
    cursor.sent_bytes += taken
    if taken == left:
        cursor.sending, cursor.sent_bytes, cursor.sends = step.next, 0, cursor.sends + 1
    return True


@compiled
def stage_is_free(link: Link, cursor: Cursor) -> bool:
    """Whether the lane, and the peer's kernels, are done with all that was sent."""
    read_by_peer = link.way != Way.IPC or cursor.receipted == cursor.sends
    return read_by_peer and link.peer.lane.released >= cursor.ticket


@compiled
def has_run(call: Call, command: int) -> bool:
    return not command or call.device.released >= command


@compiled
def borrow(slab: Slab, nbytes: int) -> int:
    """0 if there is no room."""
    if not nbytes:
        return NONE
    wanted, first, page = (nbytes + SLAB_PAGE - 1) // SLAB_PAGE, 0, 0
    while page < slab.pages:
        if slab.lent[page]:
            first = page = page + slab.lent[page]
        elif page - first + 1 == wanted:
            slab.lent[first] = wanted
            return slab.start + first * SLAB_PAGE
        else:
            page += 1
    return 0


@compiled
def _hand_back(slab: Slab, address: int) -> None:
    if address > 0:
        slab.lent[(address - slab.start) // SLAB_PAGE] = 0
