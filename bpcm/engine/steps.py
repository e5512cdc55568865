"""What host and device slices share: a step's readiness and operands, and messages to peers."""

from bpcm.engine.layout import (
    GRANT_SHIFT,
    NONE,
    ROLE_SHIFT,
    Call,
    Cause,
    Engine,
    Header,
    Operand,
    Operation,
    Slice,
    Step,
)
from bpcm_transport.lane import FULL, Loan
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import (
    CACHE_LINE,
    compare_and_swap,
    fence,
    invoke,
    move_bytes,
    stack_words,
    stream_line,
)
from bpcm_transport.native.structs import size_of, view, words
from bpcm_transport.native.system import free

_RESERVE = Engine.FIELDS["reserve"].offset


@compiled
def is_ready(op: Operation, part: Slice, step: Step) -> bool:
    call = op.call
    for need in range(step.first_need, step.end_need):
        index = call.needs[need]
        ticket = part.marks[index]
        if ticket < 0:
            return False
        if ticket and call.links[call.steps[index].link].peer.lane.released < ticket:
            return False
    return not op.after


@compiled
def mark(part: Slice, index: int, ticket: int) -> None:
    part.marks[index] = ticket
    part.steps_left -= 1


@compiled
def length_of(op: Operation, part: Slice, step: Step) -> int:
    return max(min(step.nbytes - part.index * op.call.segment, op.call.segment), 0)


@compiled
def address_of(part: Slice, operand: Operand) -> int:
    return words(part.address)[operand.buffer] + operand.offset


@compiled
def weight_of(op: Operation, operand: Operand) -> int:
    return 1 if operand.writer == NONE else op.weights[operand.writer]


@compiled
def compute(
    call: Call,
    part: Slice,
    kernel: int,
    out: int,
    left: int,
    right: int,
    nbytes: int,
    ours: int,
    theirs: int,
) -> bool:
    """With no kernel it copies. A device only queues it, if it has room, ahead of later steps."""
    if call.device:
        device, n = call.device, call.ranks
        ticket = invoke(
            device.command, device.address, kernel, out, left, right, nbytes, ours, theirs, n
        )
        device.from_host, device.loan = 0, view(Loan, 0)
        part.last_command = max(part.last_command, ticket)
        return ticket != 0
    if kernel:
        invoke(kernel, out, left, right, nbytes, ours, theirs, call.ranks)
    else:
        move_bytes(out, right, nbytes)
    return True


@compiled
def stream_bytes(to: int, source: int, nbytes: int) -> None:
    """A copy that neither reads its target from memory nor pushes anything out of the cache."""
    first = min(-to % CACHE_LINE, nbytes)
    end = nbytes - (nbytes - first) % CACHE_LINE
    move_bytes(to, source, first)
    for offset in range(first, end, CACHE_LINE):
        stream_line(to + offset, source + offset)
    move_bytes(to + end, source + end, nbytes - end)
    fence()


@compiled
def may_send(op: Operation, part: Slice, link: int, step: Step) -> bool:
    """Whether the receiver is sure to have room."""
    if op.call.eager:
        return True
    # Only a rank's oldest operation runs ahead, so a receiver holds one segment of it at most.
    is_oldest = op.address == op.stream.engine.active.first.address
    if op.call.head_start and is_oldest and part.index == step.ordinal == 0:
        return True
    granted = part.index < op.grants[link].received
    return granted and step.ordinal < part.cursors[link].receipted + op.call.credit


@compiled
def tell(op: Operation, link: int, kind: int, slice_index: int, value: int) -> bool:
    """Send a message without a payload."""
    return post(op, link, kind, slice_index, value, 0, 0, False) != FULL


@compiled
def post(
    op: Operation,
    link: int,
    kind: int,
    slice_index: int,
    value: int,
    payload: int,
    nbytes: int,
    from_device: bool,
) -> int:
    header, lane = view(Header, stack_words()), op.call.links[link].peer.lane
    header.stream, header.number = op.key, op.number
    header.signature.fingerprint = op.call.signature.fingerprint
    header.signature.nbytes = op.call.signature.nbytes
    header.slice, header.kind, header.value = slice_index, kind, value
    header.standing = op.manners | op.call.role << ROLE_SHIFT | op.opened << GRANT_SHIFT
    lane.from_device, lane.shunned_rails = from_device, op.call.shunned_rails
    lane.hurried = op.call.slice_count == 1
    taken = invoke(lane.send, lane.address, header.address, payload, nbytes)
    if taken != FULL and op.opened:  # a large send is announced before it has slices
        op.grants[link].given, op.has_sent = op.opened, True
    return taken


@compiled
def note_progress(op: Operation) -> None:
    """For the watchdog. Messages to one peer queue behind each other, so they share a count."""
    if op.stream.peer:
        op.stream.peer.moves += 1
    else:
        op.stream.moves += 1


@compiled
def fail(engine: Engine, cause: int, peer: int, header: Header) -> None:
    failure = engine.failure
    if not failure.cause:
        failure.peer = peer
        if header:
            move_bytes(failure.theirs.address, header.address, size_of(Header))
        if cause == Cause.MEMORY:
            free_reserve(engine)
        failure.cause = cause


@compiled
def free_reserve(engine: Engine) -> None:
    reserve = engine.reserve
    if compare_and_swap(engine.address + _RESERVE, reserve, 0):
        free(reserve)
