"""Singly linked queues of operations or of held messages."""

from typing import Any

from bpcm.engine.layout import Header, Held, HeldQueue
from bpcm_transport.lane import Loan, give_back, keep
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import move_bytes
from bpcm_transport.native.structs import null_like, size_of, view
from bpcm_transport.native.system import free, malloc


@compiled
def append(queue: Any, item: Any) -> None:
    item.next = null_like(item)
    if queue.first:
        queue.last.next = item
    else:
        queue.first = item
    queue.last = item


@compiled
def remove(queue: Any, before: Any, item: Any) -> None:
    """`before` is the item in front of it, or null."""
    if before:
        before.next = item.next
    else:
        queue.first = item.next
    if not item.next:
        queue.last = before


@compiled
def hold(queue: HeldQueue, header: Header, payload: int, nbytes: int, loan: Loan) -> bool:
    """False if there is no memory."""
    held = view(Held, malloc(size_of(Held) + (0 if loan else nbytes)))
    if not held:
        return False
    held.nbytes, held.loan = nbytes, loan
    held.payload = keep(held.address + size_of(Held), payload, nbytes, loan)
    move_bytes(held.header.address, header.address, size_of(Header))
    append(queue, held)
    return True


@compiled
def drop(queue: HeldQueue, before: Held, held: Held) -> None:
    remove(queue, before, held)
    give_back(held.loan)
    free(held.address)


@compiled
def drop_all(queue: HeldQueue) -> None:
    while queue.first:
        drop(queue, view(Held, 0), queue.first)
