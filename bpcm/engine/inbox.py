"""Brings each message from a lane to its slice, or holds it until its operation starts."""

from bpcm.engine.layout import (
    GRANT_SHIFT,
    NONE,
    OPERATIONS_IN_FLIGHT,
    ROLE_SHIFT,
    Call,
    Cause,
    Header,
    Held,
    HeldQueue,
    Kind,
    Operation,
    Peer,
    Way,
)
from bpcm.engine.queues import drop, hold
from bpcm.engine.slices import receive
from bpcm.engine.steps import fail, note_progress
from bpcm_transport.lane import Loan
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke
from bpcm_transport.native.structs import view

#: A peer that has run this far ahead with small messages must wait, unless we are waiting for it.
EARLY_BYTES = 4 * 1024 * 1024
#: What a held message counts for beyond its payload.
HELD_OVERHEAD = 256


@compiled
def deliver_to_collective(
    peer: Peer, header: Header, payload: int, nbytes: int, loan: Loan
) -> bool:
    may_hold = peer.engine.impatient or not peer.lane.waits_in_place
    op = peer.engine.active.first
    while op and (op.number != header.number or op.stream.id != header.stream):
        if op.stream.id == header.stream and header.number < op.stream.oldest:
            fail(peer.engine, Cause.MISMATCH, peer.rank, header)  # we finished that one without it
        op = op.next
    if op:
        return accept(op, peer, header, payload, nbytes, loan, may_hold != 0)
    if not (may_hold and may_keep(peer)):
        return False
    hold_early(peer, peer.early, header, payload, nbytes, loan)
    return True


@compiled
def hold_early(
    peer: Peer, queue: HeldQueue, header: Header, payload: int, nbytes: int, loan: Loan
) -> None:
    peer.early_bytes += nbytes + HELD_OVERHEAD
    if not hold(queue, header, payload, nbytes, loan):
        fail(peer.engine, Cause.MEMORY, NONE, view(Header, 0))


@compiled
def may_keep(peer: Peer) -> bool:
    """Whether there is room for an early message, or an operation waits for one behind it."""
    if peer.early_bytes < EARLY_BYTES or peer.posted or peer.ungranted or peer.engine.wildcards:
        return True
    op = peer.engine.active.first
    while op:
        call, link = op.call, _link_to(op.call, peer.rank)
        for index in range(op.retired, op.opened if link != NONE else 0):
            cursor = op.slices[index % call.window].cursors[link]
            wants_data = cursor.receiving != NONE and not cursor.held.first
            wants_leave = not call.eager and (
                cursor.sending != NONE or index >= op.grants[link].received
            )
            if wants_data or wants_leave or call.links[link].way == Way.IPC:
                return True
        op = op.next
    return False


@compiled
def collect_early(op: Operation, peer: Peer) -> None:
    """Give a starting operation the messages that came for it."""
    before, held = view(Held, 0), peer.early.first
    while held:
        following, header = held.next, held.header
        ours = header.stream == op.stream.id
        if ours and header.number >= op.number + OPERATIONS_IN_FLIGHT:
            return  # the peer had finished this operation when it sent that
        if ours and header.number < op.stream.oldest:
            fail(peer.engine, Cause.MISMATCH, peer.rank, header)
        if ours and header.number == op.number:
            accept(op, peer, header, held.payload, held.nbytes, held.loan, True)
            peer.early_bytes -= held.nbytes + HELD_OVERHEAD
            drop(peer.early, before, held)
        else:
            before = held
        held = following


@compiled
def accept(
    op: Operation, peer: Peer, header: Header, payload: int, nbytes: int, loan: Loan, may_hold: bool
) -> bool:
    use, lent = peer.engine.use_message, loan.address
    return (
        invoke(use, op.address, peer.address, header.address, payload, nbytes, lent, may_hold) != 0
    )


def use_message(
    op_at: int, peer_at: int, header_at: int, payload: int, nbytes: int, loan_at: int, may_hold: int
) -> int:
    """Whether the operation has taken it. Only `accept` calls this."""
    op, peer = view(Operation, op_at), view(Peer, peer_at)
    header, loan = view(Header, header_at), view(Loan, loan_at)
    call, link = op.call, _link_to(op.call, peer.rank)
    ours, theirs = call.signature, header.signature
    if peer.engine.failure.cause:
        return True
    about_a_slice = header.kind != Kind.NOTICE
    if (
        link == NONE
        or ours.fingerprint != theirs.fingerprint
        or ours.nbytes != theirs.nbytes
        or (about_a_slice and not op.retired <= header.slice < op.opened)
    ):
        failure = peer.engine.failure
        failure.stream = op.stream.id
        failure.ours.fingerprint, failure.ours.nbytes = ours.fingerprint, ours.nbytes
        fail(peer.engine, Cause.MISMATCH, peer.rank, header)
        return True
    op.manners |= header.standing % (1 << ROLE_SHIFT)
    op.grants[link].received = max(op.grants[link].received, header.standing >> GRANT_SHIFT)
    part = op.slices[header.slice % call.window]
    cursor = part.cursors[link]
    if header.kind == Kind.RECEIPT:
        cursor.receipted = header.value
    elif about_a_slice and (
        cursor.held.first or not receive(op, part, link, header, payload, nbytes, loan)
    ):
        if not may_hold:
            return False
        if not hold(cursor.held, header, payload, nbytes, loan):
            fail(peer.engine, Cause.MEMORY, NONE, view(Header, 0))
    note_progress(op)
    return True


@compiled
def _link_to(call: Call, rank: int) -> int:
    low, high = 0, call.link_count
    while low < high:
        middle = (low + high) // 2
        if call.links[middle].rank < rank:
            low = middle + 1
        else:
            high = middle
    return low if low < call.link_count and call.links[low].rank == rank else NONE
