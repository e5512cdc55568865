"""Cuts messages into fragments, gives them to paths, and keeps them until they are delivered."""

from bpcm_transport.lane import FULL, HEADER_BYTES
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke, move_bytes, stack_words
from bpcm_transport.native.structs import size_of, view
from bpcm_transport.native.system import free, malloc, now
from bpcm_transport.network.forecast import (
    TIMED_FROM,
    fragment_bytes,
    is_full,
    note_sent,
    quickest_path,
)
from bpcm_transport.network.layout import (
    FRAGMENT_BYTES,
    FRAGMENT_HEAD_BYTES,
    WINDOW_BYTES,
    WINDOW_FRAGMENTS,
    Fragment,
    Packet,
    StripedLane,
)

#: Up to this size a payload is copied, so that its operation need not wait for the round trip.
COPY_UP_TO = 8192
ACKNOWLEDGEMENT = -1


def send(address: int, header: int, payload: int, nbytes: int) -> int:
    lane = view(StripedLane, address)
    if lane.sent - lane.released >= WINDOW_FRAGMENTS or lane.undelivered_bytes >= WINDOW_BYTES:
        return FULL
    time = now()
    index = quickest_path(lane, nbytes, time)
    if index < 0:
        return FULL
    if nbytes >= TIMED_FROM and is_full(lane.paths[index], time):
        return FULL
    nbytes = fragment_bytes(lane, lane.paths[index], nbytes)

    fragment = fragment_at(lane, lane.sent)
    move_bytes(fragment.address + size_of(Fragment), header, HEADER_BYTES)
    fragment.payload, fragment.nbytes, fragment.copied = payload, nbytes, nbytes <= COPY_UP_TO
    if fragment.copied:
        fragment.payload = malloc(nbytes)
        move_bytes(fragment.payload, payload, nbytes)
    lane.sent += 1
    lane.undelivered_bytes += nbytes
    lane.ticket = 0 if fragment.copied else lane.sent
    transmit(lane, index, lane.sent - 1, nbytes >= TIMED_FROM, time)
    return nbytes


@compiled
def transmit(lane: StripedLane, index: int, number: int, urgent: bool, time: int) -> None:
    """Send a fragment, or a bare acknowledgement, on one path."""
    path = lane.paths[index]
    packet = view(Packet, stack_words())
    head_bytes, payload, nbytes = size_of(Packet), 0, 0
    if number != ACKNOWLEDGEMENT:
        fragment = fragment_at(lane, number)
        fragment.path = index
        move_bytes(packet.address + head_bytes, fragment.address + size_of(Fragment), HEADER_BYTES)
        head_bytes, payload, nbytes = FRAGMENT_HEAD_BYTES, fragment.payload, fragment.nbytes
        path.payload_bytes_sent += nbytes
    if number != ACKNOWLEDGEMENT or urgent:
        note_sent(path, head_bytes + nbytes, time)
    packet.job, packet.source, packet.path = lane.network.job, lane.network.rank, index
    packet.number, packet.urgent = number, urgent
    packet.offset, packet.sent_at = path.sent, time
    packet.delivered, packet.landed = lane.delivered, path.received
    watch = path.stopwatch
    packet.landed_at = watch.last_arrival - watch.skew
    packet.timed_bytes, packet.timed_ns = watch.timed_bytes, watch.timed_ns
    path.ack_at = 0
    if path.endpoint:
        rail = path.rail
        invoke(rail.send, rail.address, path.endpoint, packet.address, head_bytes, payload, nbytes)


@compiled
def release(lane: StripedLane, delivered: int) -> None:
    while lane.released < min(delivered, lane.sent):
        fragment = fragment_at(lane, lane.released)
        if fragment.copied:
            free(fragment.payload)
        lane.undelivered_bytes -= fragment.nbytes
        lane.released += 1


@compiled
def fragment_at(lane: StripedLane, number: int) -> Fragment:
    return view(Fragment, lane.outgoing + number % WINDOW_FRAGMENTS * FRAGMENT_BYTES)
