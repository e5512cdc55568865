"""The state of a link-layer rail."""

from enum import IntEnum

from bpcm_transport.native.structs import Array, Struct
from bpcm_transport.network.layout import Rail

#: Frames of one channel that are not yet acknowledged in order.
WINDOW = 1024
#: Numbers wrap at 32 bits on the wire. Starting just below that makes every run cross it.
FIRST_NUMBER = 2**32 - 100
#: With the Ethernet header. The smallest is used until a probe of a larger one is answered.
SMALLEST_FRAME, LARGEST_FRAME = 590, 9230
BUCKETS = 256  # of the hash table of channels
#: The kernel's receive ring consists of blocks, each of a whole number of slots.
BLOCK_BYTES, BLOCKS = 128 * 1024, 16
#: Frames of one system call, and the room for each one's header and any head or bitmap.
BATCH, FRAME_BUFFER_BYTES = 32, 320


class Kind(IntEnum):
    DATA = 0
    ACK = 1  # its body has a bit for each frame after the first that is missing
    PROBE = 2  # it asks for an ACK; its body is padding, to try a frame size
    LAST_DATA = 3  # DATA after which the sender must wait, so it wants an ACK at once


class FrameState(IntEnum):
    QUEUED = 0  # new, or taken for lost
    IN_FLIGHT = 1
    ARRIVED = 2


class Address(Struct):
    """What a peer needs to reach a rail."""

    mac: int
    port: int
    largest_frame: int


class Outgoing(Struct):
    """A message. Its head follows, and then its payload, unless that is borrowed."""

    next: "Outgoing"
    number: int
    head_bytes: int
    nbytes: int  # with the head
    payload: int
    by_reference: int
    #: How much has been cut into frames, and the number after its last frame once all has.
    cut: int
    end: int


class Incoming(Struct):
    """A message that is being put together."""

    start: int
    head_bytes: int
    nbytes: int
    missing: int


class Frame(Struct):
    packet: Outgoing
    offset: int
    nbytes: int
    state: int
    #: Of its latest sending: the place among all of the channel's; the time, if it was the first.
    send_order: int
    sent_at: int


class Channel(Struct):
    rail: "EthernetRail"
    mac: int
    port: int
    next_in_bucket: "Channel"
    is_active: int
    next_active: "Channel"

    #: It rises with each connection, whose stream starts anew.
    epoch: int
    is_open: int
    oldest: Outgoing
    cutting: Outgoing
    newest: Outgoing
    next_packet: int
    frames: Array[Frame]  # by number % WINDOW
    acknowledged: int
    next_number: int
    #: No frame before this one is queued.
    first_queued: int
    in_flight: int
    send_order: int
    #: When to try again, if the interface had no room.
    blocked_until: int
    frame_bytes: int
    largest_frame: int
    size_probes: int
    next_size_probe_at: int

    #: Frames that may be in flight: for the network's sake, and for that of the peer's ring.
    window: int
    credit: int
    slow_start: int
    rtt: int
    #: A round lasts until a window's frames have arrived or been lost.
    round_arrived: int
    round_lost: int
    round_was_full: int
    #: Losses up to this order were caused before the window last shrank.
    recovery_point: int
    waiting_since: int
    timeouts: int

    their_epoch: int
    their_send_order: int
    their_largest: int
    expected: int
    highest: int
    arrived: Array[int]  # by number % WINDOW
    incoming: Array[int]  # by message % WINDOW
    delivered: int
    #: When an acknowledgement is due, or 0; and whether it needs a frame of its own.
    ack_at: int
    needs_own_ack: int
    unacknowledged: int
    counted_in: int


class EthernetRail(Rail):
    socket: int
    mac: int
    port: int
    largest_frame: int
    #: The checksum's, a word for each word of a frame.
    keys: Array[int]
    ring: int
    slots: int
    slot_bytes: int
    slots_in_block: int
    next_slot: int
    #: When the last frame came, if it left a message unfinished.
    mid_packet_at: int
    channels: Array[int]  # by port % BUCKETS
    active: Channel
    next_timer: int
    #: For sendmmsg.
    mmsghdrs: int
    iovecs: int
    frame_buffers: int
    zeros: int
    #: The peers that have sent data in this period of time, and in the one before.
    period: int
    senders: int
    earlier_senders: int
    #: Frames that were dropped as damaged, foreign or nonsensical.
    dropped: int
