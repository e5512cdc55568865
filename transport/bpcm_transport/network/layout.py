"""The state of striped lanes, their packets, and what they need of a rail.

A **path** joins one of our rails to one of the peer's. A **fragment** is the part of a message that
is given to one path. Fragments are numbered along the lane, whichever path takes them, so the
receiver can put them in order and drop repeats.
"""

from enum import IntEnum

from bpcm_transport.lane import HEADER_BYTES, Lane, Transport
from bpcm_transport.native.structs import Array, Atomic, Inline, Struct

#: A lane has at most this many fragments, and this many bytes, that are not yet delivered.
WINDOW_FRAGMENTS = 512
WINDOW_BYTES = 8 * 1024 * 1024
#: What every rail can carry, at least.
LARGEST_FRAGMENT = 256 * 1024
#: In place of a size: the head of a packet came, but its payload could not be fetched.
LOST = -1
#: In place of a size: the rail cannot accept the packet before it has an endpoint to the sender.
#: The head only says who is calling, and the rail will deliver the packet later.
UNCONNECTED = -2


class Sent(IntEnum):
    BROKEN = 0  # the endpoint is of no more use
    COPIED = 1
    BY_REFERENCE = 2  # the payload may be read until the packet has landed
    FETCHED = 3  # the same, but later packets may land first, unless they are fetched too


class Ack(IntEnum):
    """When a packet is to be acknowledged, unless one going the other way does it first."""

    DELAYED = 0
    WHEN_IDLE = 1
    IMMEDIATE = 2  # also before the receiver's caller returns to its program


class Rail(Struct):
    """One network interface. An endpoint delivers whole packets, or fails."""

    #: callback (rail, address) -> an endpoint, or 0. It does not block.
    connect: int
    #: callback (rail, endpoint). Afterwards the rail reads no payload sent through the endpoint.
    disconnect: int
    #: callback (rail, endpoint, head, head bytes, payload, payload bytes, whether that is in GPU
    #: memory) -> a `Sent`. The head is copied.
    send: int
    #: callback (rail) -> whether anything happened. Calls `arrive` for each packet.
    poll: int
    #: callback (rail) -> nanoseconds for which it needs no poll, unless its descriptor is readable.
    arm: int
    #: callback (network, head, head bytes, payload, payload bytes, loan). A payload comes on loan
    #: exactly if it was fetched.
    arrive: int
    network: int
    bit: int
    largest_fragment: int
    #: While this is 0 it reads no payload, whether that has landed or not.
    pending_requests: int
    #: Payloads pass through the kernel's buffers.
    kernel_copies: int
    #: It sends lost frames again itself, so it needs polling until no packet is unconfirmed.
    retransmits: int
    unacked_packets: int
    #: The most bytes a nanosecond that this rank may send on it; 0 for no limit.
    limit: float
    #: Until when the limit holds the next fragment back, and when its paths will have drained.
    paced_until: int
    busy_until: int
    #: Running totals: bytes of fragments, those sent at the limit, and the time spent sending.
    sent_bytes: int
    paced_bytes: int
    busy_ns: int


class Packet(Struct):
    """The head of every packet. That of a fragment goes on with the message's header."""

    job: int
    source: int
    path: int
    #: The fragment's number; negative if it carries none.
    number: int
    #: The size of the payload with its zeros, if they were left out; else 0.
    unpacked_bytes: int
    ack: int
    #: Bytes that the sender has given to this path, up to and with this packet.
    offset: int
    sent_at: int
    #: Fragments of the opposite direction that have been delivered.
    delivered: int
    #: `offset` of the last packet that came the other way on this path, and when it came.
    acked_bytes: int
    acked_arrival: int
    #: `offset` of the last such packet whose payload was fetched.
    acked_fetch: int
    #: The least time that a packet has taken the other way, plus the clocks' difference.
    base_delay: int
    #: How many payloads it has lost. A rise tells the sender to give the path up.
    losses: int
    #: Running totals of bytes that came the other way, and of the time the path took for them.
    timed_bytes: int
    timed_ns: int


FRAGMENT_HEAD_BYTES = Packet.SIZE + HEADER_BYTES


class BandwidthEstimate(Struct):
    """What the sender knows of a path's speed and queue."""

    rate: float  # bytes a nanosecond
    #: When the path will have delivered all that it was given.
    drained_at: int
    #: Fading sums, whose ratio is the rate.
    recent_bytes: float
    recent_ns: float
    timed_bytes: int
    timed_ns: int
    last_bulk_send: int
    #: Paths of one lane differ in this by as much as in latency.
    base_delay: int


class ArrivalTiming(Struct):
    """The receiver's timing of a path."""

    #: The least arrival time minus sending time: the clocks' difference plus the path's latency.
    base_delay: int
    last_arrival: int
    last_bulk_arrival: int
    timed_bytes: int
    timed_ns: int


class Path(Struct):
    rail: Rail
    remote: int  # the far rail's address
    endpoint: int
    #: It is used only while no other path is up.
    standby: int
    up: Atomic
    sent_bytes: int
    acked_bytes: int
    #: Like `landed` and `received`, but of packets whose payload was fetched.
    acked_fetch: int
    fetched_bytes: int
    #: `sent` as of the last packet whose acknowledgement is awaited.
    ack_requested: int
    estimate: Inline[BandwidthEstimate]
    received_bytes: int
    losses: int
    their_losses: int
    timing: Inline[ArrivalTiming]
    #: When what has come in must be acknowledged; 0 if nothing is owed.
    ack_at: int
    #: The peer has probed it, perhaps because our answers are lost. So the next asks for one too.
    probed: int
    payload_bytes_sent: int

    #: Since when packets have been out with no word of them.
    silent_since: int
    #: How often the peer has been heard from in that time, and when that was last counted.
    missed_acks: int
    missed_at: int
    broken: int
    connected_at: int
    next_probe_at: int
    probe_interval: int
    failures: Atomic
    failed_at: int
    #: After a failure it rests this long, however well it answers.
    hold_down: int


class Fragment(Struct):
    """Kept until delivered, so that another path can take it over. The header follows."""

    payload: int
    nbytes: int
    unpacked_bytes: int
    copied: int
    on_device: int
    avoided_rails: int
    #: The path that it was last given to; -1 if that has failed.
    path: int
    #: The path's `sent` just after, and whether the rail borrowed the payload or has it fetched.
    end_offset: int
    outcome: int
    resent: int


FRAGMENT_BYTES = Fragment.SIZE + HEADER_BYTES


class StripedLane(Lane):
    network: "Network"
    paths: Array[Path]
    path_count: Atomic
    #: The least of all rails', as any may have to take a fragment over.
    largest_fragment: int
    paths_up: int  # not counting one on standby
    #: WINDOW_FRAGMENTS of FRAGMENT_BYTES each, by number.
    send_window: int
    sent: int
    acknowledged: int
    undelivered_bytes: int
    #: Some fragments have lost their path.
    needs_resend: int
    #: When the peer last answered on any path; and when it was last found, by other means, to be
    #: running although no path had answered for long.
    heard_at: Atomic
    confirmed_alive_at: Atomic
    first_heard_at: int
    #: Since when it has wanted an answer and had none on any path; else 0.
    silent_since: Atomic
    next_keepalive_at: int
    #: The latest moment that the peer's acknowledgements speak of.
    acked_arrival: int
    next_hedge_at: int
    #: Fragments that came before their turn, by number.
    reorder_buffer: Array[int]
    buffered: int
    delivered: int
    #: The peer is waiting to hear that this many have been delivered.
    ack_requested: int
    #: Whether it is on the network's list of lanes that need tending.
    is_active: int
    next_active: "StripedLane"
    next_new: "StripedLane"


class Network(Transport):
    job: int
    rank: int
    size: int
    rails: Array[int]
    rail_count: Atomic
    #: By rank; null until the first operation with that peer.
    lanes: Array[int]
    #: By rank: whether it has sent a packet while there was no lane to it. The eventfd rings then.
    connecting: Array[int]
    connection_doorbell: int
    #: Lanes that were added and are not yet listed.
    new_lanes: Atomic
    active: StripedLane
    next_timer: int
    #: Since when every poll has brought packets, and whether that has been too long not to tend.
    busy_since: int
    timers_overdue: int
    #: When a fragment that a limit has held back may go; 0 if there is none.
    resume_at: int
    #: By rank: whether a path of the lane is down, or its peer is overdue.
    troubled: Array[int]
    #: What is sent to measure a path that gets no fragments.
    padding: int
    skips_zeros: int
    #: Room for one fragment with its zeros put back.
    unpacked: int
