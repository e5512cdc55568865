"""Runs the steps of one slice, as their dependencies, the peers and the lanes allow."""

from bpcm.engine.coding import has_room, on_the_wire, round_if_finished
from bpcm.engine.layout import (
    NONE,
    WRITTEN_BACK,
    Cause,
    Cursor,
    Grants,
    Header,
    Held,
    Kind,
    Operation,
    SlabRange,
    Slice,
    Step,
)
from bpcm.engine.queues import drop
from bpcm.engine.staging import has_run, send_staged, stage_is_free
from bpcm.engine.steps import (
    address_of,
    compute,
    fail,
    is_ready,
    length_of,
    mark,
    may_send,
    post,
    stream_bytes,
    tell,
    weight_of,
)
from bpcm_transport.lane import FULL, GRAIN, Loan
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD, move_bytes, zero_bytes
from bpcm_transport.native.structs import items, size_of, view, words
from bpcm_transport.native.system import malloc

#: Small enough for its sum to be still in the cache when that is copied.
WRITE_BACK_BLOCK = 32 * 1024


@compiled
def open_operation(op: Operation) -> None:
    """Give it its memory, and open its first slices. Without memory the engine fails."""
    call = op.call
    cursors, marks = call.link_count * size_of(Cursor), call.step_count * WORD
    grants, slices = call.link_count * size_of(Grants), call.window * size_of(Slice)
    scratch = GRAIN + (0 if call.device else call.scratch_bytes)
    memory = malloc(slices + grants + marks + call.window * (cursors + marks + scratch))
    if not memory:
        fail(op.stream.engine, Cause.MEMORY, NONE, view(Header, 0))
        return
    op.slices, op.grants = items(Slice, memory), items(Grants, memory + slices)
    op.weights = words(memory + slices + grants)
    zero_bytes(op.grants.address, grants)
    memory += slices + grants + marks
    for index in range(call.window):
        part = op.slices[index]
        part.cursors, part.marks = items(Cursor, memory), words(memory + cursors)
        memory += cursors + marks
        part.scratch = memory + -memory % GRAIN
        memory += scratch
        open_slice(op, part, index)
    op.opened, op.retired = call.window, 0


@compiled
def open_slice(op: Operation, part: Slice, index: int) -> None:
    call = op.call
    part.input = op.input + op.input_shift + index * call.segment
    part.output = op.output + op.output_shift + index * call.segment
    part.index, part.steps_left, part.next_local = index, call.step_count, call.first_local
    part.last_command = 0
    zero_bytes(part.cursors.address, call.link_count * size_of(Cursor))
    for i in range(call.link_count):
        part.cursors[i].sending = call.links[i].first_send
        part.cursors[i].receiving = call.links[i].first_receive
    for i in range(call.step_count):
        part.marks[i] = NONE


@compiled
def advance_slice(op: Operation, part: Slice) -> bool:
    """Whether anything moved."""
    call, moved = op.call, False
    for link in range(call.link_count):
        queue = part.cursors[link].held
        while queue.first:
            held = queue.first
            if not receive(op, part, link, held.header, held.payload, held.nbytes, held.loan):
                break
            drop(queue, view(Held, 0), held)
            moved = True
    # Sends go first, so that peers have something to do during the local steps.
    moved |= _send_all(op, part)
    first_local = part.next_local
    while part.next_local != NONE and _run_local(op, part):
        moved = True
    if part.next_local != first_local:
        _send_all(op, part)
    return moved


@compiled
def _send_all(op: Operation, part: Slice) -> bool:
    call, moved = op.call, False
    for link in range(call.link_count):
        cursor = part.cursors[link]
        while cursor.sending != NONE and (
            send_staged(op, part, link)
            if call.device or call.links[link].coded
            else _send(op, part, link)
        ):
            moved = True
        due = cursor.receipt_due and has_run(call, cursor.using)
        if due and tell(op, link, Kind.RECEIPT, part.index, cursor.receipt_due):
            cursor.receipt_due, moved = 0, True
    return moved


@compiled
def is_finished(op: Operation, part: Slice) -> bool:
    idle = not part.steps_left and has_run(op.call, part.last_command)
    return idle and blocking_link(op, part) == NONE


@compiled
def blocking_link(op: Operation, part: Slice) -> int:
    """A link on which the slice is unfinished, or NONE."""
    waiting = NONE
    for link in range(op.call.link_count):
        cursor = part.cursors[link]
        if cursor.receiving != NONE and not cursor.held.first:
            return link
        sent = cursor.sending == NONE and stage_is_free(op.call.links[link], cursor)
        if not sent or cursor.receipt_due or not _is_granted(op, part, link):
            waiting = link
    return waiting


@compiled
def _is_granted(op: Operation, part: Slice, link: int) -> bool:
    """A head start spares neither end the grant, or a sender could run ahead without bound."""
    ends, grants = op.call.links[link], op.grants[link]
    received = ends.first_send == NONE or part.index < grants.received
    return op.call.eager != 0 or (received and (not ends.receives or part.index < grants.given))


@compiled
def receive(
    op: Operation, part: Slice, link: int, header: Header, payload: int, nbytes: int, loan: Loan
) -> bool:
    """Use a message for the link's next receive, if that step is ready."""
    call, cursor, peer = op.call, part.cursors[link], op.call.links[link].peer
    index, done = cursor.receiving, cursor.received_bytes
    on_device = bool(loan) and loan.on_device != 0
    if header.kind == Kind.IN_SLAB:
        place = view(SlabRange, payload)
        payload, nbytes, on_device = peer.slab + place.offset, place.nbytes, True
    if header.kind == Kind.RETURNED and index != NONE:
        payload = address_of(part, call.steps[index].out)
        nbytes = length_of(op, part, call.steps[index])
    step = call.steps[index]
    length = 0 if index == NONE else on_the_wire(call, call.links[link], length_of(op, part, step))
    if index == NONE or done + nbytes > length:
        fail(op.stream.engine, Cause.MISMATCH, peer.rank, header)
        return True
    if (not done and not is_ready(op, part, step)) or not has_room(call):
        return False
    if call.device and nbytes:
        call.device.from_host = 0 if on_device else nbytes
        call.device.loan = loan if on_device else view(Loan, 0)
    weight = header.value & 0xFFFFFFFF
    if _can_write_back(op, step, header, payload):
        _write_back(op, part, index, payload, nbytes, weight)
    elif call.links[link].coded:
        if not _combine_coded(op, part, index, done, payload, nbytes, weight):
            return False
    elif not _combine(op, part, index, done, payload, nbytes, weight):
        return False
    cursor.received_bytes += nbytes
    if cursor.received_bytes == length:
        round_if_finished(op, part, index)
        cursor.receiving, cursor.received_bytes = step.next, 0
        mark(part, index, 0)
        if header.kind == Kind.IN_SLAB:
            cursor.receipt_due, cursor.using = step.ordinal + 1, part.last_command
        elif not call.eager and step.ordinal + call.credit < call.links[link].receives:
            cursor.receipt_due = step.ordinal + 1
    return True


@compiled
def _can_write_back(op: Operation, step: Step, header: Header, payload: int) -> bool:
    """Whether the sum can go straight into the local peer's array, while that is in the cache."""
    if header.kind != Kind.RETURNABLE or step.answer == NONE:
        return False
    lane = op.call.links[step.link].peer.lane
    in_their_array = 0 <= payload - lane.their_arena < lane.their_arena_bytes
    return in_their_array and op.call.steps[step.answer].ordinal == header.value >> 32


@compiled
def _write_back(
    op: Operation, part: Slice, index: int, payload: int, nbytes: int, weight: int
) -> None:
    step = op.call.steps[index]
    for start in range(0, nbytes, WRITE_BACK_BLOCK):
        length = min(nbytes - start, WRITE_BACK_BLOCK)
        _combine(op, part, index, start, payload + start, length, weight)
        move_bytes(payload + start, address_of(part, step.out) + start, length)
    part.marks[step.answer] = WRITTEN_BACK


@compiled
def _run_local(op: Operation, part: Slice) -> bool:
    index = part.next_local
    step = op.call.steps[index]
    if not (is_ready(op, part, step) and has_room(op.call)):
        return False
    right, weight = address_of(part, step.right), weight_of(op, step.right)
    if not _combine(op, part, index, 0, right, length_of(op, part, step), weight):
        return False
    round_if_finished(op, part, index)
    part.next_local = step.next
    mark(part, index, 0)
    return True


@compiled
def _combine(
    op: Operation, part: Slice, index: int, offset: int, right: int, nbytes: int, weight: int
) -> bool:
    call, step = op.call, op.call.steps[index]
    out, kernel, left, ours = address_of(part, step.out) + offset, 0, 0, 0
    if step.left.buffer != NONE:
        kernel, left = call.kernel, address_of(part, step.left) + offset
        ours = weight_of(op, step.left)
    op.weights[index] = ours + weight
    if not nbytes or (not kernel and out == right):
        return True
    if step.streams:
        stream_bytes(out, right, nbytes)
        return True
    return compute(call, part, kernel, out, left, right, nbytes, ours, weight)


@compiled
def _combine_coded(
    op: Operation, part: Slice, index: int, done: int, payload: int, nbytes: int, weight: int
) -> bool:
    call, step = op.call, op.call.steps[index]
    offset = done // GRAIN * call.coding.plain_bytes
    nbytes = min(nbytes // GRAIN * call.coding.plain_bytes, length_of(op, part, step) - offset)
    decoded = address_of(part, call.coding.decoded)
    if step.left.buffer == NONE:
        decoded = address_of(part, step.out) + offset
    if not compute(call, part, call.coding.decode, decoded, 0, payload, nbytes, 0, 0):
        return False
    return _combine(op, part, index, offset, decoded, nbytes, weight)


@compiled
def _send(op: Operation, part: Slice, link: int) -> bool:
    call, cursor = op.call, part.cursors[link]
    index, done = cursor.sending, cursor.sent_bytes
    step = call.steps[index]
    if not done and not (may_send(op, part, link, step) and is_ready(op, part, step)):
        return False
    left = length_of(op, part, step) - done
    payload, weight = address_of(part, step.right) + done, weight_of(op, step.right)
    kind = Kind.DATA
    if part.marks[index] == WRITTEN_BACK:
        kind, left = Kind.RETURNED, 0
    elif step.answer != NONE:
        kind, weight = Kind.RETURNABLE, weight | call.steps[step.answer].ordinal << 32
    taken = post(op, link, kind, part.index, weight, payload, left, False)
    if taken == FULL:
        return False
    ticket = call.links[link].peer.lane.ticket
    cursor.ticket = max(cursor.ticket, ticket)
    cursor.sent_bytes += taken
    if taken == left:
        cursor.sending, cursor.sent_bytes = step.next, 0
        mark(part, index, cursor.ticket if done else ticket)
    return True
