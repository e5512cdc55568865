"""Pairs sends with receives, in constant time for each.

A message's key stands for its communicator and tag. For each key in use there is a mailbox for each
sender, and one for wildcard receives. A mailbox has two queues, of which one is always empty:
receives that are posted, and unexpected messages, which came before their receive.

An unexpected message is in both its sender's mailbox and the wildcard one. An arriving message goes
to the older of the two mailboxes' first receives.
"""

from bpcm.engine.layout import Engine, Entry, Mailbox, Operation, Role, Transfer
from bpcm.engine.queues import append, drop_all, remove
from bpcm.engine.table import delete, find, insert
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD
from bpcm_transport.native.structs import size_of, view
from bpcm_transport.native.system import free

#: In place of a peer's address.
ANY = 0


@compiled
def post_receive(engine: Engine, op: Operation) -> bool:
    """False if there is no memory."""
    mailbox = _open(engine, op.stream.peer.address, op.key)
    if mailbox:
        op.posted_as = engine.posts = engine.posts + 1
        append(mailbox.posted, op)
        _count_posted(engine, op, 1)
    return bool(mailbox)


@compiled
def take_receive(engine: Engine, transfer: Transfer) -> Operation:
    """The oldest posted receive that fits, or null."""
    mailbox = view(Mailbox, find(engine.entries, transfer.peer.address, transfer.match_key))
    wild = view(Mailbox, find(engine.entries, ANY, transfer.match_key) if engine.wildcards else 0)
    op = mailbox.posted.first if mailbox else view(Operation, 0)
    rival = wild.posted.first if wild else view(Operation, 0)
    if rival and (not op or rival.posted_as < op.posted_as):
        mailbox, op = wild, rival
    if op:
        remove(mailbox.posted, view(Operation, 0), op)
        _count_posted(engine, op, -1)
        _close_if_empty(engine, mailbox)
    return op


@compiled
def keep_unexpected(engine: Engine, transfer: Transfer) -> bool:
    """False if there is no memory."""
    own = _open(engine, transfer.peer.address, transfer.match_key)
    wild = _open(engine, ANY, transfer.match_key)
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
def take_unexpected(engine: Engine, op: Operation) -> Transfer:
    """The oldest unexpected message that fits, or null."""
    mailbox = view(Mailbox, find(engine.entries, op.stream.peer.address, op.key))
    transfer = mailbox.first if mailbox else view(Transfer, 0)
    if not transfer:
        return transfer
    # The oldest of all senders' is also the oldest of its own sender's.
    own = view(Mailbox, find(engine.entries, transfer.peer.address, op.key))
    wild = view(Mailbox, find(engine.entries, ANY, op.key))
    own.first = transfer.next_of_sender
    if transfer.earlier:
        transfer.earlier.later = transfer.later
    else:
        wild.first = transfer.later
    if transfer.later:
        transfer.later.earlier = transfer.earlier
    else:
        wild.last = transfer.earlier
    _close_if_empty(engine, own)
    _close_if_empty(engine, wild)
    return transfer


@compiled
def clear_table(engine: Engine) -> None:
    """Free all mailboxes and transfers."""
    table = engine.entries
    for bucket in range(table.bucket_count):
        while table.buckets[bucket]:
            entry = view(Entry, table.buckets[bucket])
            if entry.owner % WORD == Role.RECEIVE:
                drop_all(view(Transfer, entry.address).held)
            delete(table, entry.address)
    if table.bucket_count:
        free(table.buckets.address)
    table.bucket_count = 0


@compiled
def _open(engine: Engine, sender: int, key: int) -> Mailbox:
    known = find(engine.entries, sender, key)
    return view(Mailbox, known or insert(engine.entries, sender, key, size_of(Mailbox)))


@compiled
def _close_if_empty(engine: Engine, mailbox: Mailbox) -> None:
    if not (mailbox.first or mailbox.posted.first):
        delete(engine.entries, mailbox.address)


@compiled
def _count_posted(engine: Engine, op: Operation, change: int) -> None:
    if op.stream.peer:
        op.stream.peer.posted += change
    else:
        engine.wildcards += change
