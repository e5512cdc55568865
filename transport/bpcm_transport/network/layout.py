"""The state of striped lanes, their packets, and what they need of a rail.

A **path** joins one of our rails to one of the peer's. A **fragment** is the part of a message that
is given to one path. Fragments are numbered along the lane, whichever path takes them, so the
receiver can put them in order and drop repeats.
"""

from bpcm_transport.lane import HEADER_BYTES, Lane, Transport
from bpcm_transport.native.structs import Array, Atomic, Inline, Struct

#: A lane has at most this many fragments, and this many bytes, that are not yet delivered.
WINDOW_FRAGMENTS = 512
WINDOW_BYTES = 8 * 1024 * 1024
LARGEST_FRAGMENT = 256 * 1024


class Rail(Struct):
    """One network interface. It delivers packets whole, and in order for each endpoint."""

    #: callback (rail, address) -> an endpoint, or 0. It does not block.
    connect: int
    #: callback (rail, endpoint). Afterwards the rail reads no payload sent through the endpoint.
    disconnect: int
    #: callback (rail, endpoint, head, head bytes, payload, payload bytes) -> whether it was
    #: accepted. The head is copied; the payload is not.
    send: int
    #: callback (rail) -> whether anything happened. Calls `arrive` for each packet.
    poll: int
    #: callback (rail) -> whether its descriptor will now show the next event.
    arm: int
    #: callback (network, head, head bytes, payload, payload bytes)
    arrive: int
    network: int


class Packet(Struct):
    """The head of every packet. That of a fragment goes on with the message's header."""

    job: int
    source: int
    path: int
    #: The fragment's number, or -1 in a bare acknowledgement.
    number: int
    urgent: int  # asks to be acknowledged at once
    #: Bytes that the sender has given to this path, up to and with this packet.
    offset: int
    sent_at: int
    #: Fragments of the opposite direction that have been delivered.
    delivered: int
    #: `offset` of the last packet that came the other way on this path, and when it came.
    landed: int
    landed_at: int
    #: Running totals of bytes that came the other way, and of the time the path took for them.
    timed_bytes: int
    timed_ns: int


FRAGMENT_HEAD_BYTES = Packet.SIZE + HEADER_BYTES


class Forecast(Struct):
    """What the sender knows of a path's speed and queue."""

    rate: float  # bytes a nanosecond
    #: When the path will have delivered all that it was given.
    free_at: int
    #: Fading sums, whose ratio is the rate.
    recent_bytes: float
    recent_ns: float
    timed_bytes: int
    timed_ns: int


class Stopwatch(Struct):
    """The receiver's timing of a path."""

    #: The least arrival time minus sending time: the clocks' difference plus the path's latency.
    skew: int
    last_arrival: int
    last_timed_arrival: int
    timed_bytes: int
    timed_ns: int


class Path(Struct):
    rail: Rail
    remote: int  # the far rail's address
    endpoint: int
    up: Atomic
    next_probe_at: int
    probe_interval: int
    sent: int
    landed: int
    forecast: Inline[Forecast]
    received: int
    stopwatch: Inline[Stopwatch]
    #: When what has come in must be acknowledged; 0 if nothing is owed.
    ack_at: int
    payload_bytes_sent: int


class Fragment(Struct):
    """Kept until delivered, so that another path can take it over. The header follows."""

    payload: int
    nbytes: int
    copied: int
    path: int


FRAGMENT_BYTES = Fragment.SIZE + HEADER_BYTES


class StripedLane(Lane):
    network: "Network"
    paths: Array[Path]
    path_count: int
    #: WINDOW_FRAGMENTS of FRAGMENT_BYTES each, by number.
    outgoing: int
    sent: int
    undelivered_bytes: int
    #: Fragments that came before their turn, by number.
    early: Array[int]
    early_count: int
    delivered: int
    #: Whether it is on the network's list of lanes that need tending.
    listed: int
    next_listed: "StripedLane"
    next_new: "StripedLane"


class Network(Transport):
    job: int
    rank: int
    size: int
    rails: Array[int]
    rail_count: int
    #: By rank; null until the first operation with that peer.
    lanes: Array[int]
    #: Lanes that were added and are not yet listed.
    new_lanes: Atomic
    listed: StripedLane
    next_timer: int
