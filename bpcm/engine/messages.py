"""The protocol of sends and receives.

A sender numbers its messages to each peer, and announces them in that order. The announcement is
the first thing that it sends under a number: the data of a small message, or a bare header. The
receiver matches it (`matching`), and from then on both ends run the plan of the collective
"message" under that number. A large send starts only when its receiver has granted it.

An operation that waits for its match is not on the engine's active list and holds no buffers, so
any number of them can wait. A wildcard receive is a probe: it finishes with a message that is set
aside for it, and Python then submits an ordinary receive for that message.
"""

from bpcm.engine.inbox import HELD_OVERHEAD, accept, hold_early, may_keep
from bpcm.engine.layout import (
    NONE,
    OPERATIONS_IN_FLIGHT,
    Cause,
    Engine,
    Header,
    Held,
    Kind,
    Operation,
    Peer,
    Role,
    Transfer,
)
from bpcm.engine.matching import keep_unexpected, post_receive, take_receive, take_unexpected
from bpcm.engine.queues import append, drop, remove
from bpcm.engine.slices import open_operation
from bpcm.engine.steps import fail, tell
from bpcm.engine.table import delete, find, insert
from bpcm_transport.lane import Loan
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.structs import size_of, view

#: Small sends to one peer that may be waiting for their acknowledgement.
EAGER_SENDS = 64
#: Copying this much costs less than making the lane wait for the receive.
CHEAP_BYTES = 1024


@compiled
def accept_message(op: Operation) -> None:
    """Take a send, a receive or a probe that has been submitted."""
    engine, peer = op.stream.engine, op.stream.peer
    op.earlier_message, op.later_message = engine.last_message, view(Operation, 0)
    if engine.last_message:
        engine.last_message.later_message = op
    engine.last_message = op
    if engine.failure.cause:
        return
    if op.call.role == Role.SEND:
        op.transfer = _new_transfer(peer, Role.SEND, op.number)
        if op.transfer:
            op.transfer.op = op
            peer.ungranted += not op.call.eager
            append(peer.sends, op)
            _start_next_send(peer)
        return
    transfer = op.transfer or take_unexpected(engine, op)
    if transfer:
        _match(op, transfer)
    elif not post_receive(engine, op):
        fail(engine, Cause.MEMORY, NONE, view(Header, 0))


@compiled
def announce(op: Operation) -> bool:
    """Whether the receiver has been told of this send, so that the next may follow."""
    if not (op.has_sent or tell(op, 0, Kind.NOTICE, 0, 0)):
        return False
    op.announcing = op.stream.peer.announcing = False
    _start_next_send(op.stream.peer)
    return True


@compiled
def deliver_to_sender(peer: Peer, header: Header, payload: int, nbytes: int, loan: Loan) -> bool:
    transfer = view(Transfer, find(peer.engine.entries, peer.address + Role.SEND, header.number))
    if not transfer:
        fail(peer.engine, Cause.MISMATCH, peer.rank, header)
        return True
    op = transfer.op
    if not op.matched:
        op.matched = True
        peer.ungranted -= not op.call.eager
        peer.granted += not op.call.eager
    if not op.is_active:
        _activate(op)
        open_operation(op)
    return accept(op, peer, header, payload, nbytes, loan, True)


@compiled
def deliver_to_receiver(peer: Peer, header: Header, payload: int, nbytes: int, loan: Loan) -> bool:
    engine = peer.engine
    may_hold = engine.impatient or not peer.lane.waits_in_place or nbytes <= CHEAP_BYTES
    if header.number == peer.arrived:
        if not may_keep(peer):
            return False
        transfer = _arrive(peer, header)
    else:
        transfer = view(Transfer, find(engine.entries, peer.address + Role.RECEIVE, header.number))
    if not transfer:  # unless memory has run out, which is then the failure
        fail(engine, Cause.MISMATCH, peer.rank, header)
        return True
    if transfer.op and transfer.op.is_active:
        return accept(transfer.op, peer, header, payload, nbytes, loan, may_hold != 0)
    if may_hold:
        hold_early(peer, transfer.held, header, payload, nbytes, loan)
    return may_hold != 0


@compiled
def finish_message(op: Operation) -> None:
    engine, peer = op.stream.engine, op.stream.peer
    if op.earlier_message:
        op.earlier_message.later_message = op.later_message
    if op.later_message:
        op.later_message.earlier_message = op.earlier_message
    else:
        engine.last_message = op.earlier_message
    op.stream.oldest += 1
    if engine.failure.cause or op.call.role == Role.PROBE:
        return
    delete(engine.entries, op.transfer.address)
    if op.call.role == Role.SEND:
        peer.eager_sends -= op.call.eager
        _start_next_send(peer)
    else:
        peer.active_receives -= 1
        _start_next_receive(peer)


@compiled
def activate_all_messages(engine: Engine) -> None:
    """After a failure, so that they finish too. The table and the peers' queues are then stale."""
    op = engine.last_message
    while op:
        if not op.is_active:
            _activate(op)
        op = op.earlier_message


@compiled
def _arrive(peer: Peer, header: Header) -> Transfer:
    engine, transfer = peer.engine, _new_transfer(peer, Role.RECEIVE, header.number)
    if transfer:
        transfer.match_key = header.stream
        op = take_receive(engine, transfer)
        if op:
            _match(op, transfer)
        elif not keep_unexpected(engine, transfer):
            fail(engine, Cause.MEMORY, NONE, view(Header, 0))
        # Last, or the watchdog could see a message that has arrived and a receive that lacks it.
        peer.arrived += 1
        peer.moves += 1
    return transfer


@compiled
def _match(op: Operation, transfer: Transfer) -> None:
    op.transfer, op.number, op.matched = transfer, transfer.key, True
    if op.call.role == Role.PROBE:
        op.retired = op.call.slice_count
        _activate(op)
        return
    transfer.op = op
    transfer.peer.matched += not op.call.eager
    append(transfer.peer.receives, op)
    _start_next_receive(transfer.peer)


@compiled
def _start_next_send(peer: Peer) -> None:
    op = peer.sends.first
    if not op or peer.announcing or (op.call.eager and peer.eager_sends == EAGER_SENDS):
        return
    remove(peer.sends, view(Operation, 0), op)
    op.announcing = peer.announcing = True
    peer.eager_sends += op.call.eager
    # A large send that has the engine to itself saves a round trip: its first segment announces it.
    if op.call.eager or (op.call.head_start and not peer.engine.active.first):
        open_operation(op)
    _activate(op)


@compiled
def _start_next_receive(peer: Peer) -> None:
    op = peer.receives.first
    if not op or peer.active_receives == OPERATIONS_IN_FLIGHT:
        return
    remove(peer.receives, view(Operation, 0), op)
    peer.active_receives += 1
    _activate(op)
    open_operation(op)
    queue = op.transfer.held
    while queue.first:
        held = queue.first
        accept(op, peer, held.header, held.payload, held.nbytes, held.loan, True)
        peer.early_bytes -= held.nbytes + HELD_OVERHEAD
        drop(queue, view(Held, 0), held)


@compiled
def _activate(op: Operation) -> None:
    op.is_active = True
    append(op.stream.engine.active, op)


@compiled
def _new_transfer(peer: Peer, role: Role, number: int) -> Transfer:
    table = peer.engine.entries
    transfer = view(Transfer, insert(table, peer.address + role, number, size_of(Transfer)))
    if transfer:
        transfer.peer = peer
    else:
        fail(peer.engine, Cause.MEMORY, NONE, view(Header, 0))
    return transfer
