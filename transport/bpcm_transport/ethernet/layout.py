"""The state of a raw Ethernet rail."""

from enum import IntEnum

from bpcm_transport.native.structs import Array, Struct
from bpcm_transport.network.layout import Rail

#: The most frames that a channel may have beyond its cumulative acknowledgement.
WINDOW = 1024
#: Numbers wrap at 32 bits on the wire. Starting just below that makes every run cross it.
FIRST_NUMBER = 2**32 - 100
#: Sizes include the Ethernet header. The smallest is used until a larger probe is answered.
SMALLEST_FRAME, LARGEST_FRAME = 590, 9230
BUCKETS = 256  # of the hash table of channels
#: The kernel's receive ring consists of blocks, each of a whole number of slots.
BLOCK_BYTES, BLOCKS = 128 * 1024, 16
#: The frames in one `sendmmsg`, and each one's buffer for its header and a packet head or bitmap.
BATCH, FRAME_BUFFER_BYTES = 32, 320


class Kind(IntEnum):
    DATA = 0
    ACK = 1  # its body is a selective acknowledgement: a bitmap, from the first missing frame on
    PROBE = 2  # it asks for an ACK; its body is padding, to try a frame size
    LAST_DATA = 3  # DATA after which the sender must wait, so it wants an ACK at once


class FrameState(IntEnum):
    QUEUED = 0  # not yet sent, or considered lost
    IN_FLIGHT = 1
    ARRIVED = 2


class Address(Struct):
    """What a peer needs to reach a rail."""

    mac: int
    port: int
    largest_frame: int


class Outgoing(Struct):
    """A packet to send. Its head follows, and then its payload, unless that goes by reference."""

    next: "Outgoing"
    number: int
    head_bytes: int
    nbytes: int  # with the head
    payload: int
    by_reference: int
    #: The bytes that were cut into frames; and, once all were, the number after its last frame.
    cut: int
    end: int


class Incoming(Struct):
    """A packet that is being reassembled."""

    start: int
    head_bytes: int
    nbytes: int
    missing: int


class Frame(Struct):
    packet: Outgoing
    offset: int
    nbytes: int
    state: int
    send_order: int  # `Channel.send_order` at its latest transmission
    sent_at: int  # 0 after a retransmission, whose round trip would be ambiguous (Karn's rule)


class Channel(Struct):
    rail: "EthernetRail"
    mac: int
    port: int
    next_in_bucket: "Channel"
    is_active: int
    next_active: "Channel"

    # Sending. Each `connect` starts a new epoch, in which numbering starts again.
    epoch: int
    #: The list of unacknowledged packets. `cutting` is the first that is not all cut into frames.
    oldest: Outgoing
    cutting: Outgoing
    newest: Outgoing
    next_packet: int
    frames: Array[Frame]  # by number % WINDOW
    acknowledged: int  # all frames before this number have arrived
    next_number: int
    first_queued: int  # no frame before this one is queued
    in_flight: int
    send_order: int  # counts every transmission, including repeats and control frames
    blocked_until: int  # when to try again, if the interface had no room
    frame_bytes: int  # the largest size that is known to get through
    largest_frame: int  # the smaller of the two interfaces' limits
    size_probes: int
    next_size_probe_at: int

    # Congestion control and flow control. Both limits count frames in flight.
    congestion_window: int
    credit: int  # our share of the peer's receive ring
    slow_start: int
    rtt: int
    #: A round lasts until a window of frames has arrived or been lost.
    round_arrived: int
    round_lost: int
    round_was_full: int
    recovery_point: int  # `send_order` when the window last shrank; earlier losses do not count
    waiting_since: int  # the start of the retransmission timeout
    timeouts: int

    # Receiving.
    their_epoch: int
    heard_at: int
    their_send_order: int  # the highest seen, which we echo
    their_largest: int  # the largest frame seen, which we echo
    expected: int  # the first missing frame
    highest: int  # 1 + the highest frame that has arrived
    arrived: Array[int]  # by frame number % WINDOW
    incoming: Array[int]  # an `Incoming` or 0, by packet number % WINDOW
    delivered: int  # the number of the next packet to deliver
    ack_at: int  # when an acknowledgement is due, or 0
    needs_own_ack: int  # a probe, a gap or a duplicate needs an ACK frame; a data frame will not do
    frames_since_ack: int
    counted_in: int  # the last credit period in which the peer counted as a sender


class EthernetRail(Rail):
    socket: int
    mac: int
    port: int
    largest_frame: int
    keys: Array[int]  # the checksum's key, a word for each word of a frame
    ring: int
    slots: int
    slot_bytes: int
    slots_in_block: int
    next_slot: int
    mid_packet_at: int  # when the last frame came, if it left a packet incomplete; otherwise 0
    channels: Array[int]  # by port % BUCKETS
    active: Channel  # the list of channels that have timers running or work to do
    next_timer: int
    #: For sendmmsg.
    mmsghdrs: int
    iovecs: int
    frame_buffers: int
    zeros: int
    #: The current credit period, and how many peers sent data in it and in the one before.
    period: int
    senders: int
    earlier_senders: int
    dropped: int  # frames that `receive` has dropped
