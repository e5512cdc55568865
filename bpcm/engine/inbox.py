"""Brings each message from a lane to its slice, or holds it until its operation starts."""

from bpcm.engine.layout import (
    NONE,
    OPERATIONS_IN_FLIGHT,
    Call,
    Cause,
    Header,
    Held,
    Kind,
    Operation,
    Peer,
)
from bpcm.engine.queues import hold, payload_of, remove
from bpcm.engine.slices import fail, receive
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.structs import view
from bpcm_transport.native.system import free

#: A peer that has run this far ahead with small messages must wait.
EARLY_BYTES = 4 * 1024 * 1024
#: What a held message counts for beyond its payload.
HELD_OVERHEAD = 256


def deliver(receiver: int, header_address: int, payload: int, nbytes: int) -> int:
    peer, header = view(Peer, receiver), view(Header, header_address)
    may_hold = peer.engine.impatient or not peer.lane.waits_in_place
    op = peer.engine.active.first
    while op and (op.number != header.number or op.stream.id != header.stream):
        op = op.next
    if op:
        return _accept(op, peer, header, payload, nbytes, may_hold != 0)
    if not may_hold or peer.early_bytes >= EARLY_BYTES:
        return False
    hold(peer.early, header, payload, nbytes)
    peer.early_bytes += nbytes + HELD_OVERHEAD
    return True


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
            _accept(op, peer, header, payload_of(held), held.nbytes, True)
            remove(peer.early, before, held)
            peer.early_bytes -= held.nbytes + HELD_OVERHEAD
            free(held.address)
        else:
            before = held
        held = following


@compiled
def _accept(
    op: Operation, peer: Peer, header: Header, payload: int, nbytes: int, may_hold: bool
) -> bool:
    call, link = op.call, _link_to(op.call, peer.rank)
    ours, theirs = call.signature, header.signature
    if peer.engine.failure.cause:
        return True
    if (
        link == NONE
        or ours.fingerprint != theirs.fingerprint
        or ours.nbytes != theirs.nbytes
        or (header.kind != Kind.GRANT and not op.retired <= header.slice < op.opened)
    ):
        fail(peer.engine, Cause.MISMATCH, peer.rank, header)
        return True
    part = op.slices[header.slice % call.window]
    cursor = part.cursors[link]
    if header.kind == Kind.GRANT:
        op.grants[link].received = header.value
    elif header.kind == Kind.RECEIPT:
        cursor.receipted = header.value
    elif cursor.held.first or not receive(op, part, link, header, payload, nbytes):
        if not may_hold:
            return False
        hold(cursor.held, header, payload, nbytes)
    op.stream.moves += 1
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
