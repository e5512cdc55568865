"""What lies in a rank's shared memory, and the private state of each end of a lane.

Every rank owns two memfds, which its local peers map: an outbox, with a ring for each peer, which
they only read, and an arena for arrays.
"""

from bpcm_transport.lane import HEADER_BYTES, Lane, Transport
from bpcm_transport.native.structs import Array, Atomic, Struct

PAGE = 4096
SLOTS = 128
SLOT_BYTES = 128
DATA_BYTES = 512 * 1024
#: A ring is a page for its `Receipts`, the slots, and the data area.
RING_BYTES = PAGE + SLOTS * SLOT_BYTES + DATA_BYTES


class Status(Struct):
    """The first page of an outbox."""

    #: Odd while the owner sleeps or is about to; it changes with every sleep.
    sleep_count: Atomic
    #: The owner has failed, so its program may be changing arrays that messages point to.
    aborted: Atomic


class ReadCursor(Struct):
    """How far the owner of this ring has read the peer's."""

    slots: Atomic
    data: Atomic


class Slot(Struct):
    """One message. The header follows, and after it a payload that fits."""

    sequence: Atomic  # 1 + the message's number; written last
    nbytes: int
    #: From 0 up, a position in the stream of the data area; below 0, ~offset in the arena.
    position: int


INLINE_OFFSET = Slot.SIZE + HEADER_BYTES
INLINE_BYTES = SLOT_BYTES - INLINE_OFFSET


class ShmLane(Lane):
    our_ring: int
    their_ring: int
    their_status: Status
    their_doorbell: int
    our_arena: int
    our_arena_bytes: int
    their_arena: int
    their_arena_bytes: int
    sent_slots: int
    sent_data: int
    #: With `released`, the peer's `Receipts` as last read.
    released_data: int
    #: The lane was full or has lent a payload, so the peer's `Receipts` are of interest.
    awaits_release: int
    last_ticket: int
    last_wakeup: int
    refused: int


class ShmTransport(Transport):
    status: Status
    lanes: Array[ShmLane]
    lane_count: int
