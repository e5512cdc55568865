"""The state of a simulation. A **wire** is one direction between two ranks on one rail."""

from enum import IntEnum

from bpcm_transport.lane import BufferRef, Lane, Receiver, Transport
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.structs import Array, Struct, view
from bpcm_transport.network.layout import Rail

NEVER = 2**62


class Violation(IntEnum):
    NONE = 0
    MESSAGE_OUT_OF_ORDER_OR_REPEATED = 1
    MESSAGE_CHANGED = 2
    SEND_TOOK_A_WRONG_SIZE = 3
    RELEASED_PAYLOAD_READ = 4
    CLOSED_ENDPOINT_USED = 5
    HEAP_CORRUPTED = 6
    MESSAGE_NEVER_DELIVERED = 7
    TICKET_NEVER_RELEASED = 8
    PATH_NEVER_RECOVERED = 9
    LANES_NEVER_QUIET = 10
    MEMORY_LEAKED = 11
    BUFFER_LEAKED = 12
    ENDPOINT_LEAKED = 13
    DESCRIPTOR_WRONG = 14
    WRONG_MESSAGE_LOCATED = 15
    LOCATED_PLACE_NOT_USED = 16
    AVOIDED_RAIL_USED = 17


class Count(IntEnum):
    """What has happened, to show that the faults really occur."""

    MESSAGES = 0
    BYTES = 1
    TICKETS = 2
    FULL_LANES = 3
    REFUSALS = 4
    RETAINED_BUFFERS = 5
    PACKED_FRAGMENTS = 6
    RESENDS = 7
    DUPLICATE_ARRIVALS = 8
    EARLY_ARRIVALS = 9
    LATE_ARRIVALS = 10  # through an endpoint that was given up
    RETRANSMISSIONS = 11
    RAIL_DUPLICATES = 12
    HELD_BY_OUTAGES = 13
    LOST_PAYLOADS = 14
    REPORTED_BREAKS = 15
    SILENT_DROPS = 16
    FAILED_CONNECTS = 17
    FAILED_ALLOCATIONS = 18
    FAILOVERS = 19
    LIVENESS_CONFIRMATIONS = 20
    ABORTS = 21
    HEDGES = 22  # resends in a run in which no path failed
    LOCATED_PAYLOADS = 23


class Trouble(IntEnum):
    """The kinds of fault. Those up to LOST_PAYLOAD strike wires, and the others ranks."""

    OUTAGE = 0  # packets wait until it is over, and for the rail's next retry
    BREAK = 1  # endpoints die, and say so `amount` ns later; no new one can be made meanwhile
    LOSS = 2  # the rail sends a packet again `amount` ns later, and those behind it wait
    DELAY = 3  # by up to `amount` ns, in order
    REORDERING = 4  # by up to `amount` ns
    DUPLICATION = 5  # the copy comes up to `amount` ns later
    SLOWDOWN = 6  # by the factor `amount`
    LOST_PAYLOAD = 7
    STALL = 8
    REFUSAL = 9
    NO_MEMORY = 10


class Style(IntEnum):
    """When a rail reads a payload that was sent by reference."""

    STREAM = 0  # as it leaves, like TCP
    FETCH = 1  # as the receiver polls, like RDMA; small packets overtake it
    RESENDING = 2  # until it hears that the packet has arrived, like raw Ethernet


class Fault(Struct):
    kind: int
    targets: int  # a bit for each wire or rank
    start: int
    end: int
    percent: int
    amount: int


class Message(Struct):
    at: int
    #: Its place in `World.data`.
    source: int
    nbytes: int
    latency_bound: int
    on_device: int
    avoided_rails: int
    #: The sender's own copy, which it overwrites as tickets are released.
    buffer: int


class Ticket(Struct):
    number: int
    payload: int
    nbytes: int


class Flow(Struct):
    """The messages from one rank to another. A **part** is what one `send` took."""

    lane: Lane
    messages: Array[Message]
    message_count: int
    next_message: int
    taken: int  # of the next message
    #: How many messages have been written to their buffers.
    filled: int
    tickets: Array[Ticket]  # by count % TICKETS
    tickets_given: int
    tickets_released: int
    parts_sent: int
    parts_delivered: int
    bytes_sent: int
    bytes_delivered: int
    #: The number after that of the last fragment that a rail was given.
    fragments_seen: int
    #: Where `locate` puts a payload, and the size of the one that is on its way there, or 0.
    place: int
    located_bytes: int
    #: A delivered payload that the receiver retains until the next one.
    ref: BufferRef
    retained_payload: int
    retained_source: int
    retained_bytes: int


class Wire(Struct):
    bit: int
    flow: Flow
    target: "SimulatedRail"
    reverse: "Wire"
    rate: float  # bytes a nanosecond
    latency: int
    free_at: int
    #: The peer's rail has confirmed the packets that it received before this `World.serial`.
    confirmed: int


class Endpoint(Struct):
    next: "Endpoint"
    rail: "SimulatedRail"
    wire: Wire
    is_open: int
    pending_requests: int
    breaks_at: int
    reports_at: int
    last_arrival: int
    last_fetch: int


class Parcel(BufferRef):
    """A packet on its way. Its head follows, and then its payload as it was when it was sent."""

    next: "Parcel"
    endpoint: Endpoint
    head_bytes: int
    nbytes: int
    #: The sender's payload, for as long as the rail may still read it.
    by_reference: int
    fetched: int
    is_lost: int
    arrives_at: int
    #: `World.serial` as it was sent, and as it was received.
    sent: int
    received: int


class Event(Struct):
    time: int
    serial: int
    parcel: Parcel


class SimulatedRail(Rail):
    world: "World"
    rank: "Rank"
    style: int
    by_reference_from: int
    #: The packets that wait for a poll, and the payloads that the receiver has retained.
    first: Parcel
    last: Parcel
    retained: Parcel


class Rank(Receiver):
    world: "World"
    incoming: Array[int]  # flows, by source
    bit: int
    network: Transport
    rails: Array[int]
    flows: Array[int]  # outgoing; one for each peer
    clock_offset: int
    #: Its clock gains a nanosecond in this many.
    drift: int
    wake_at: int
    #: It does not poll before this, as its caller has returned to the program.
    away_until: int
    leaves_per_mille: int
    #: It has refused a message in this sweep, and so will poll again.
    refused: int


class World(Struct):
    time: int
    serial: int
    random: int
    violation: int
    counts: Array[int]
    #: Folds in every arrival and its time, to show that a replay is the same run.
    trace: int
    data: int
    ranks: Array[Rank]
    rank_count: int
    rail_count: int
    running: Rank
    faults: Array[Fault]
    fault_count: int
    #: Whether ranks learn by other means that a silent peer is running.
    confirms_alive: int
    abort_at: int
    deadline: int
    events: Array[Event]  # a binary heap
    event_count: int
    endpoints: Endpoint
    allocations: int


@compiled
def demand(world, condition, violation):
    if not condition and not world.violation:
        world.violation = violation.value


@compiled
def count(world, what, amount):
    world.counts[what.value] += amount


@compiled
def below(world, bound):
    """A random number, from Knuth's linear congruential generator."""
    world.random = world.random * 6364136223846793005 + 1442695040888963407
    return (world.random >> 20 & 2**43 - 1) % bound


@compiled
def striking(world, kind, bit, time):
    """The fault of this kind that strikes a wire or rank at that time; or null."""
    for index in range(world.fault_count):
        fault = world.faults[index]
        applies = fault.kind == kind.value and fault.targets & bit != 0
        if applies and fault.start <= time < fault.end and below(world, 100) < fault.percent:
            return fault
    return view(Fault, 0)
