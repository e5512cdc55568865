"""Singly linked queues of operations or of buffered messages.

An item has one `next`, so it is in one queue at a time. `last` is stale while `first` is null.
"""

from typing import Any

from bpcm.engine.faults import fail_out_of_memory
from bpcm.engine.state import Buffered, BufferedQueue, WorldState
from bpcm_transport.lane import ReceiveDescriptor, retain, retained_bytes, unref
from bpcm_transport.native.jit import compiled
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
def buffer_message(world: WorldState, queue: BufferedQueue, message: ReceiveDescriptor) -> None:
    """Keep the message beyond its delivery. Without memory, this fails the world."""
    buffered = view(Buffered, malloc(size_of(Buffered) + retained_bytes(message)))
    if buffered:
        retain(buffered.message, message, buffered.address + size_of(Buffered))
        append(queue, buffered)
    else:
        fail_out_of_memory(world)


@compiled
def drop(queue: BufferedQueue, before: Buffered, buffered: Buffered) -> None:
    remove(queue, before, buffered)
    unref(buffered.message.ref)
    free(buffered.address)


@compiled
def drop_all(queue: BufferedQueue) -> None:
    while queue.first:
        drop(queue, view(Buffered, 0), queue.first)
