"""Pairs sends with receives, in constant time for each. Here a message is one whole send, which the
receiver holds as a `Transfer`.

An operation's `key`, and a transfer's `match_key`, stand for the communicator and the tag. For each
key in use, `world.matching` has a mailbox for each sender, and one for wildcard receives. (It also
holds the transfers, by their numbers.) A mailbox has two queues, of which one is always empty:
receives that are posted, and unexpected messages, which came before their receive.

An arriving message goes to the older of the two mailboxes' first receives. An unexpected one is in
both mailboxes. A named receive can take it from the middle of the wildcard list, so that one is
doubly linked.
"""

from bpcm.engine.queues import append, drop_all, remove
from bpcm.engine.schedule import Role
from bpcm.engine.state import Entry, Mailbox, Operation, Transfer, WorldState
from bpcm.engine.table import delete, find, insert
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD
from bpcm_transport.native.structs import size_of, view
from bpcm_transport.native.system import free

#: The owner of a wildcard mailbox. It must be 0, the address of a wildcard's null `sequence.peer`.
ANY = 0


@compiled
def post_receive(world: WorldState, op: Operation) -> bool:
    """Queue a receive that has found no message. Returns False if there is no memory."""
    mailbox = _open(world, op.sequence.peer.address, op.key)
    if mailbox:
        op.posted_as = world.receives_posted = world.receives_posted + 1
        append(mailbox.posted, op)
        _count_posted(world, op, 1)
    return bool(mailbox)


@compiled
def take_receive(world: WorldState, transfer: Transfer) -> Operation:
    """Remove and return the oldest posted receive that fits. It is null if there is none."""
    mailbox = view(Mailbox, find(world.matching, transfer.peer.address, transfer.match_key))
    wild = view(
        Mailbox, find(world.matching, ANY, transfer.match_key) if world.unmatched_wildcards else 0
    )
    op = mailbox.posted.first if mailbox else view(Operation, 0)
    rival = wild.posted.first if wild else view(Operation, 0)
    if rival and (not op or rival.posted_as < op.posted_as):
        mailbox, op = wild, rival
    if op:
        remove(mailbox.posted, view(Operation, 0), op)
        _count_posted(world, op, -1)
        _close_if_empty(world, mailbox)
    return op


@compiled
def keep_unexpected(world: WorldState, transfer: Transfer) -> bool:
    """Queue a message that has found no receive. Returns False if there is no memory."""
    own = _open(world, transfer.peer.address, transfer.match_key)
    wild = _open(world, ANY, transfer.match_key)
    if not (own and wild):
        return False
    if own.first:
        own.last.next_of_sender = transfer
    else:
        own.first = transfer
    if wild.first:
        wild.last.later, transfer.earlier = transfer, wild.last
    else:
        wild.first = transfer
    own.last = wild.last = transfer
    return True


@compiled
def take_unexpected(world: WorldState, op: Operation) -> Transfer:
    """Remove and return the oldest unexpected message that fits. It is null if there is none."""
    mailbox = view(Mailbox, find(world.matching, op.sequence.peer.address, op.key))
    transfer = mailbox.first if mailbox else view(Transfer, 0)
    if not transfer:
        return transfer
    own = view(Mailbox, find(world.matching, transfer.peer.address, op.key))
    wild = view(Mailbox, find(world.matching, ANY, op.key))
    own.first = transfer.next_of_sender
    if transfer.earlier:
        transfer.earlier.later = transfer.later
    else:
        wild.first = transfer.later
    if transfer.later:
        transfer.later.earlier = transfer.earlier
    else:
        wild.last = transfer.earlier
    _close_if_empty(world, own)
    _close_if_empty(world, wild)
    return transfer


@compiled
def clear_table(world: WorldState) -> None:
    """Free all mailboxes and transfers."""
    table = world.matching
    for bucket in range(table.bucket_count):
        while table.buckets[bucket]:
            entry = view(Entry, table.buckets[bucket])
            if entry.owner % WORD == Role.RECEIVE:  # a receiving transfer; see `Transfer.owner`
                drop_all(view(Transfer, entry.address).buffered)
            delete(table, entry.address)
    if table.bucket_count:
        free(table.buckets.address)
    table.bucket_count = 0


@compiled
def _open(world: WorldState, sender: int, key: int) -> Mailbox:
    known = find(world.matching, sender, key)
    return view(Mailbox, known or insert(world.matching, sender, key, size_of(Mailbox)))


@compiled
def _close_if_empty(world: WorldState, mailbox: Mailbox) -> None:
    if not (mailbox.first or mailbox.posted.first):
        delete(world.matching, mailbox.address)


@compiled
def _count_posted(world: WorldState, op: Operation, change: int) -> None:
    """`flow.may_buffer_early` reads these counts, to avoid a deadlock."""
    if op.sequence.peer:
        op.sequence.peer.unmatched_receives += change
    else:
        world.unmatched_wildcards += change
