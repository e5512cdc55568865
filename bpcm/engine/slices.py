"""Runs the steps of one slice, as their dependencies, the peers and the lanes allow."""

from bpcm.engine.layout import (
    NONE,
    Cause,
    Cursor,
    Engine,
    Header,
    Held,
    Kind,
    Link,
    Operand,
    Operation,
    Slice,
    Step,
)
from bpcm.engine.queues import payload_of, remove
from bpcm_transport.lane import FULL
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke, move_bytes, stack_words, zero_bytes
from bpcm_transport.native.structs import size_of, view, words
from bpcm_transport.native.system import free


@compiled
def open_slice(op: Operation, part: Slice, index: int) -> None:
    call = op.call
    part.input, part.output = op.input + index * call.segment, op.output + index * call.segment
    part.index, part.steps_left, part.next_local = index, call.step_count, call.first_local
    zero_bytes(part.cursors.address, call.link_count * size_of(Cursor))
    for i in range(call.link_count):
        part.cursors[i].sending = call.links[i].first_send
        part.cursors[i].receiving = call.links[i].first_receive
    for i in range(call.step_count):
        part.marks[i] = NONE


@compiled
def advance_slice(op: Operation, part: Slice) -> bool:
    """Whether anything moved."""
    moved = False
    for link in range(op.call.link_count):
        cursor = part.cursors[link]
        while cursor.held.first:
            held = cursor.held.first
            if not receive(op, part, link, held.header, payload_of(held), held.nbytes):
                break
            remove(cursor.held, view(Held, 0), held)
            free(held.address)
            moved = True
    while part.next_local != NONE and _is_ready(op, part, op.call.steps[part.next_local]):
        _run_local(op, part)
        moved = True
    for link in range(op.call.link_count):
        cursor = part.cursors[link]
        while cursor.sending != NONE and _send(op, part, link):
            moved = True
        if cursor.receipt_due and tell(op, link, Kind.RECEIPT, part.index, cursor.receipt_due):
            cursor.receipt_due, moved = 0, True
    return moved


@compiled
def blocking_link(op: Operation, part: Slice) -> int:
    """A link on which the slice is unfinished, or NONE."""
    waiting = NONE
    for link in range(op.call.link_count):
        cursor = part.cursors[link]
        if cursor.receiving != NONE and not cursor.held.first:
            return link
        if cursor.sending != NONE or op.call.links[link].peer.lane.released < cursor.ticket:
            waiting = link
    return waiting


@compiled
def receive(
    op: Operation, part: Slice, link: int, header: Header, payload: int, nbytes: int
) -> bool:
    """Use a message for the link's next receive, if that step is ready."""
    call, cursor = op.call, part.cursors[link]
    index, done = cursor.receiving, cursor.received_bytes
    if index == NONE or done + nbytes > _length(op, part, call.steps[index]):
        fail(op.stream.engine, Cause.MISMATCH, call.links[link].rank, header)
        return True
    step = call.steps[index]
    if not done and not _is_ready(op, part, step):
        return False
    _combine(op, part, index, done, payload, nbytes, header.value)
    cursor.received_bytes += nbytes
    if cursor.received_bytes == _length(op, part, step):
        cursor.receiving, cursor.received_bytes = step.next, 0
        _mark(part, index, 0)
        if not call.eager and step.ordinal + call.credit < call.links[link].receives:
            cursor.receipt_due = step.ordinal + 1
    return True


@compiled
def _run_local(op: Operation, part: Slice) -> None:
    index = part.next_local
    step = op.call.steps[index]
    right, weight = _address(part, step.right), _weight(op, step.right)
    _combine(op, part, index, 0, right, _length(op, part, step), weight)
    part.next_local = step.next
    _mark(part, index, 0)


@compiled
def _combine(
    op: Operation, part: Slice, index: int, offset: int, right: int, nbytes: int, weight: int
) -> None:
    call = op.call
    step = call.steps[index]
    out = _address(part, step.out) + offset
    if step.left.buffer == NONE:
        op.weights[index] = weight
        if out != right:
            move_bytes(out, right, nbytes)
    else:
        left, left_weight = _address(part, step.left) + offset, _weight(op, step.left)
        op.weights[index] = left_weight + weight
        if nbytes:
            invoke(call.kernel, out, left, right, nbytes, left_weight, weight, call.ranks)


@compiled
def _send(op: Operation, part: Slice, link: int) -> bool:
    call, cursor = op.call, part.cursors[link]
    index, done = cursor.sending, cursor.sent_bytes
    step = call.steps[index]
    if not done:
        granted = part.index < op.grants[link].received
        if not (call.eager or (granted and step.ordinal < cursor.receipted + call.credit)):
            return False
        if not _is_ready(op, part, step):
            return False
    left = _length(op, part, step) - done
    payload, weight = _address(part, step.right) + done, _weight(op, step.right)
    taken = _post(op, call.links[link], Kind.DATA, part.index, weight, payload, left)
    if taken == FULL:
        return False
    ticket = call.links[link].peer.lane.ticket
    cursor.ticket = max(cursor.ticket, ticket)
    cursor.sent_bytes += taken
    if taken == left:
        cursor.sending, cursor.sent_bytes = step.next, 0
        _mark(part, index, cursor.ticket if done else ticket)
    return True


@compiled
def tell(op: Operation, link: int, kind: int, slice_index: int, value: int) -> bool:
    """Send a message without a payload."""
    return _post(op, op.call.links[link], kind, slice_index, value, 0, 0) != FULL


@compiled
def _post(
    op: Operation, link: Link, kind: int, slice_index: int, value: int, payload: int, nbytes: int
) -> int:
    header, lane = view(Header, stack_words()), link.peer.lane
    header.stream, header.number = op.stream.id, op.number
    header.signature.fingerprint = op.call.signature.fingerprint
    header.signature.nbytes = op.call.signature.nbytes
    header.slice, header.kind, header.value = slice_index, kind, value
    return invoke(lane.send, lane.address, header.address, payload, nbytes)


@compiled
def fail(engine: Engine, cause: int, peer: int, header: Header) -> None:
    failure = engine.failure
    if not failure.cause:
        failure.peer = peer
        if header:
            move_bytes(failure.theirs.address, header.address, size_of(Header))
        failure.cause = cause


@compiled
def _is_ready(op: Operation, part: Slice, step: Step) -> bool:
    call = op.call
    for need in range(step.first_need, step.end_need):
        index = call.needs[need]
        ticket = part.marks[index]
        if ticket == NONE:
            return False
        if ticket and call.links[call.steps[index].link].peer.lane.released < ticket:
            return False
    return True


@compiled
def _mark(part: Slice, index: int, ticket: int) -> None:
    part.marks[index] = ticket
    part.steps_left -= 1


@compiled
def _length(op: Operation, part: Slice, step: Step) -> int:
    return max(min(step.nbytes - part.index * op.call.segment, op.call.segment), 0)


@compiled
def _address(part: Slice, operand: Operand) -> int:
    return words(part.address)[operand.buffer] + operand.offset


@compiled
def _weight(op: Operation, operand: Operand) -> int:
    return 1 if operand.writer == NONE else op.weights[operand.writer]
