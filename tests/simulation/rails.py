"""Simulated rails, behind the real `Rail` interface.

An endpoint delivers whole packets, or fails. So loss shows as it does on real rails: as a delay
that holds up the packets behind, as an endpoint that breaks with or without a word, or as a LOST
payload. Duplication and free reordering go beyond the contract, but the lane needs neither ruled
out. What an endpoint has read still arrives after it was closed.

A packet's fate is drawn when it is sent, and its bytes are copied then. Where a real rail would
read a payload by reference, this one checks that the payload is still the same.
"""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke, move_bytes, zero_bytes
from bpcm_transport.native.structs import size_of, view, words
from bpcm_transport.native.system import FOREVER, free, malloc
from bpcm_transport.network.layout import FRAGMENT_HEAD_BYTES, LOST, Packet, Sent, StripedLane
from tests.simulation.events import schedule
from tests.simulation.layout import (
    NEVER,
    Count,
    Endpoint,
    Parcel,
    SimulatedRail,
    Style,
    Trouble,
    Violation,
    Wire,
    below,
    count,
    demand,
    striking,
)
from tests.simulation.libc import POISON, differ, fill
from tests.simulation.program import Header

PACKETS_IN_A_POLL = 16
#: Where a parcel's payload starts.
PAYLOAD = Parcel.SIZE + FRAGMENT_HEAD_BYTES


def connect(address, remote):
    rail, wire = view(SimulatedRail, address), view(Wire, words(remote)[0])
    world = rail.world
    if striking(world, Trouble.BREAK, wire.bit, world.time):
        count(world, Count.FAILED_CONNECTS, 1)
        return 0
    endpoint = view(Endpoint, malloc(size_of(Endpoint)))
    zero_bytes(endpoint.address, size_of(Endpoint))
    endpoint.rail, endpoint.wire, endpoint.is_open = rail, wire, True
    endpoint.breaks_at = endpoint.reports_at = NEVER
    for index in range(world.fault_count):
        fault = world.faults[index]
        is_break = fault.kind == Trouble.BREAK.value and fault.targets & wire.bit != 0
        if is_break and world.time <= fault.start < endpoint.breaks_at:
            endpoint.breaks_at, endpoint.reports_at = fault.start, fault.start + fault.amount
    endpoint.next, world.endpoints = world.endpoints, endpoint
    return endpoint.address


def disconnect(address, endpoint_address):
    rail, endpoint = view(SimulatedRail, address), view(Endpoint, endpoint_address)
    demand(rail.world, endpoint.is_open != 0, Violation.CLOSED_ENDPOINT_USED)
    rail.pending_requests -= endpoint.pending_requests
    endpoint.is_open = endpoint.pending_requests = 0
    return 0


def send(address, endpoint_address, head, head_bytes, payload, nbytes, on_device):
    rail, endpoint = view(SimulatedRail, address), view(Endpoint, endpoint_address)
    world, wire = rail.world, endpoint.wire
    demand(world, endpoint.is_open != 0, Violation.CLOSED_ENDPOINT_USED)
    packet, flow = view(Packet, head), wire.flow
    demand(world, not 0 <= packet.number < flow.lane.released, Violation.RELEASED_PAYLOAD_READ)
    if packet.number >= 0:
        _check_rail(
            rail, view(StripedLane, flow.lane.address), view(Header, head + size_of(Packet))
        )
    count(world, Count.RESENDS, int(0 <= packet.number < flow.fragments_seen))
    count(world, Count.PACKED_FRAGMENTS, int(packet.unpacked_bytes != 0))
    flow.fragments_seen = max(flow.fragments_seen, packet.number + 1)
    if world.time >= endpoint.reports_at:
        count(world, Count.REPORTED_BREAKS, 1)
        return Sent.BROKEN.value

    by_reference = nbytes >= rail.by_reference_from
    endpoint.pending_requests += by_reference
    rail.pending_requests += by_reference
    fetched = by_reference and rail.style == Style.FETCH.value
    outcome = (
        Sent.FETCHED if fetched else Sent.BY_REFERENCE if by_reference else Sent.COPIED
    ).value
    departure, arrival = _travel(world, endpoint, head_bytes + nbytes, fetched)
    if arrival >= endpoint.breaks_at:
        count(world, Count.SILENT_DROPS, 1)
        return outcome

    parcel = _wrap(endpoint, head, head_bytes, payload, nbytes, arrival)
    parcel.by_reference, parcel.fetched = payload * by_reference, fetched
    parcel.is_lost = fetched and bool(striking(world, Trouble.LOST_PAYLOAD, wire.bit, world.time))
    schedule(
        world, departure if by_reference and rail.style == Style.STREAM.value else arrival, parcel
    )
    duplication = striking(world, Trouble.DUPLICATION, wire.bit, world.time)
    if duplication and not fetched:
        count(world, Count.RAIL_DUPLICATES, 1)
        again = arrival + below(world, duplication.amount)
        schedule(world, again, _wrap(endpoint, head, head_bytes, payload, nbytes, again))
    return outcome


def poll(address):
    rail, packets = view(SimulatedRail, address), 0
    while rail.first and packets < PACKETS_IN_A_POLL:
        parcel, rail.first = rail.first, rail.first.next
        _hand_over(rail, parcel)
        packets += 1
    # A buffer is used again as soon as its reference count is 0.
    parcel, rail.retained = rail.retained, view(Parcel, 0)
    while parcel:
        following = parcel.next
        _free_unless_held(rail, parcel)
        parcel = following
    return packets


def arm(address):
    return 0 if view(SimulatedRail, address).first else FOREVER


@compiled
def happen(world, parcel):
    """A parcel's event has come: it leaves, arrives, or would be sent once more."""
    wire = parcel.endpoint.wire
    if parcel.received:
        _read(world, parcel, wire.confirmed < parcel.received)
        free(parcel.address)
    elif parcel.by_reference and parcel.endpoint.rail.style == Style.STREAM.value:
        if _read(world, parcel, True):
            schedule(world, parcel.arrives_at, parcel)
        else:
            free(parcel.address)
    else:
        rail, parcel.next = wire.target, view(Parcel, 0)
        if rail.first:
            rail.last.next = parcel
        else:
            rail.first = parcel
        rail.last, rail.rank.wake_at = parcel, min(rail.rank.wake_at, world.time)


@compiled
def _check_rail(rail, lane, header):
    """A fragment, even a resent one, may take a rail that it avoids only if no other is up."""
    for index in range(lane.path_count if rail.bit & header.avoided_rails else 0):
        path = lane.paths[index]
        is_usable = path.up != 0 and not (path.standby and lane.paths_up)
        is_avoided = path.rail.bit & header.avoided_rails != 0
        demand(rail.world, is_avoided or not is_usable, Violation.AVOIDED_RAIL_USED)


@compiled
def _travel(world, endpoint, nbytes, fetched):
    """When a packet that is sent now has left, and when it arrives."""
    wire, time = endpoint.wire, world.time
    slowdown = striking(world, Trouble.SLOWDOWN, wire.bit, time)
    duration = int(nbytes / wire.rate) * (slowdown.amount if slowdown else 1)
    departure = wire.free_at = max(wire.free_at, time) + duration
    arrival = departure + wire.latency * (3 if fetched else 1)
    loss = striking(world, Trouble.LOSS, wire.bit, time)
    if loss:
        count(world, Count.RETRANSMISSIONS, 1)
        arrival += loss.amount
    delay = striking(world, Trouble.DELAY, wire.bit, time)
    if delay:
        arrival += below(world, delay.amount)
    outage = striking(world, Trouble.OUTAGE, wire.bit, arrival)
    while outage:
        count(world, Count.HELD_BY_OUTAGES, 1)
        arrival = outage.end + below(world, outage.end - outage.start)
        outage = striking(world, Trouble.OUTAGE, wire.bit, arrival)
    if fetched:
        endpoint.last_arrival = max(endpoint.last_arrival, arrival - 2 * wire.latency)
        endpoint.last_fetch = max(endpoint.last_fetch, endpoint.last_arrival + 2 * wire.latency)
        return departure, endpoint.last_fetch
    arrival = endpoint.last_arrival = max(endpoint.last_arrival, arrival)
    reordering = striking(world, Trouble.REORDERING, wire.bit, time)
    if reordering and endpoint.rail.style != Style.RESENDING.value:
        return departure, arrival + below(world, reordering.amount)
    # Half of the time, a packet that is held up is still in the sender's queue.
    return (arrival if below(world, 2) and not reordering else departure), arrival


@compiled
def _wrap(endpoint, head, head_bytes, payload, nbytes, arrival):
    parcel = view(Parcel, malloc(PAYLOAD + nbytes))
    zero_bytes(parcel.address, size_of(Parcel))
    parcel.endpoint, parcel.head_bytes, parcel.nbytes = endpoint, head_bytes, nbytes
    parcel.arrives_at, parcel.sent = arrival, endpoint.rail.world.serial
    move_bytes(parcel.address + size_of(Parcel), head, head_bytes)
    move_bytes(parcel.address + PAYLOAD, payload, nbytes)
    return parcel


@compiled
def _read(world, parcel, really):
    """The last use of a payload by reference. False if its endpoint was closed before."""
    endpoint, payload, parcel.by_reference = parcel.endpoint, parcel.by_reference, 0
    if endpoint.is_open:
        endpoint.pending_requests -= 1
        endpoint.rail.pending_requests -= 1
        changed = really and differ(payload, parcel.address + PAYLOAD, parcel.nbytes) != 0
        demand(world, not changed, Violation.RELEASED_PAYLOAD_READ)
    return endpoint.is_open != 0


@compiled
def _hand_over(rail, parcel):
    world, wire, head = rail.world, parcel.endpoint.wire, parcel.address + size_of(Parcel)
    number, expected = view(Packet, head).number, wire.flow.parts_delivered
    count(world, Count.DUPLICATE_ARRIVALS, int(0 <= number < expected))
    count(world, Count.EARLY_ARRIVALS, int(number > expected))
    count(world, Count.LATE_ARRIVALS, int(number >= 0 and not parcel.endpoint.is_open))
    world.trace = world.trace * 1000003 + world.time + number
    wire.reverse.confirmed = max(wire.reverse.confirmed, parcel.sent)
    payload, nbytes, ref = parcel.address + PAYLOAD, parcel.nbytes, parcel.address * parcel.fetched
    if parcel.fetched and (not _read(world, parcel, True) or parcel.is_lost):
        count(world, Count.LOST_PAYLOADS, 1)
        payload, nbytes, ref = 0, LOST, 0
    invoke(rail.arrive, rail.network, head, parcel.head_bytes, payload, nbytes, ref)
    if parcel.by_reference:
        world.serial = parcel.received = world.serial + 1
        schedule(world, world.time + wire.latency * (1 + below(world, 20)), parcel)
    else:
        _free_unless_held(rail, parcel)


@compiled
def _free_unless_held(rail, parcel):
    demand(rail.world, parcel.count >= 0, Violation.BUFFER_LEAKED)
    if parcel.count:
        parcel.next, rail.retained = rail.retained, parcel
    else:
        fill(parcel.address, POISON, PAYLOAD + parcel.nbytes)
        free(parcel.address)
