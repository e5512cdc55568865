"""Cuts messages into fragments, gives them to paths, and keeps them until they are delivered."""

from bpcm_transport.lane import FULL, HEADER_BYTES
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke, move_bytes, stack_words
from bpcm_transport.native.structs import size_of, view
from bpcm_transport.native.system import MILLISECOND, free, malloc, now
from bpcm_transport.network.layout import (
    FRAGMENT_BYTES,
    FRAGMENT_HEAD_BYTES,
    LARGEST_FRAGMENT,
    WINDOW_BYTES,
    WINDOW_FRAGMENTS,
    Ack,
    Fragment,
    Packet,
    Path,
    Sent,
    StripedLane,
)
from bpcm_transport.network.pacing import charge, pacing_delay, resume_by
from bpcm_transport.network.scheduler import (
    BULK_BYTES,
    QUEUE_TIME,
    SMALLEST_FRAGMENT,
    discount_history,
    fastest_path,
    fragment_bytes,
    in_flight,
    is_full,
    note_sent,
)
from bpcm_transport.network.zeros import LARGEST_BITMAP, is_worth_packing, pack

#: Up to this size a payload is copied, so that its operation need not wait for the round trip.
COPY_UP_TO = 8192
#: The same for a hurried one, on a rail that needs no registered memory.
LATENCY_COPY_UP_TO = 64 * 1024
#: Nothing signals that memory has become free, so a send that found none is tried again after this.
MEMORY_RETRY = MILLISECOND
IDLE_PATH_AFTER, CONNECT_GRACE = 50 * MILLISECOND, 500 * MILLISECOND
#: In place of a fragment's number. A probe is an acknowledgement on a path that is down.
ACKNOWLEDGEMENT, PADDING, PROBE = -1, -2, -3


def send(address: int, header: int, payload: int, nbytes: int) -> int:
    lane = view(StripedLane, address)
    if lane.sent - lane.released >= WINDOW_FRAGMENTS or lane.undelivered_bytes >= WINDOW_BYTES:
        return FULL
    time = now()
    index = fastest_path(lane, nbytes, time)
    if index < 0:
        return FULL
    pause = pacing_delay(lane.paths[index].rail, nbytes >= BULK_BYTES, time)
    if lane.paths[index].rail.bit & lane.shunned_rails:  # the others may just not be up yet
        pause = max(pause, lane.first_heard_at + CONNECT_GRACE - time)
    if pause:
        resume_by(lane.network, time + pause)
        return FULL
    if nbytes >= BULK_BYTES and is_full(lane.paths[index], time):
        return FULL
    fragment = fragment_at(lane, lane.sent)
    move_bytes(fragment.address + size_of(Fragment), header, HEADER_BYTES)
    if not _fill(lane, lane.paths[index], fragment, payload, nbytes):
        resume_by(lane.network, time + MEMORY_RETRY)
        return FULL
    is_bulk, nbytes = nbytes >= BULK_BYTES, fragment.unpacked_bytes or fragment.nbytes
    lane.sent += 1
    lane.undelivered_bytes += nbytes
    lane.ticket = 0 if fragment.copied else lane.sent
    ack = Ack.IMMEDIATE if lane.ticket else Ack.WHEN_IDLE if is_bulk else Ack.DELAYED
    transmit(lane, index, lane.sent - 1, ack, time)
    charge(lane.paths[index], fragment.nbytes, time)
    other = lane.sent % lane.path_count
    if other != index:
        _measure_if_idle(lane, other, is_bulk, time)
    return nbytes


@compiled
def _fill(lane: StripedLane, path: Path, fragment: Fragment, payload: int, nbytes: int) -> bool:
    """False if a small payload cannot be copied: it may lie on the caller's stack.

    A larger one goes as it is when there is no memory to pack or copy it.
    """
    room = fragment_bytes(lane, path, nbytes)
    fragment.payload, fragment.nbytes, fragment.unpacked_bytes = payload, room, 0
    fragment.on_device, fragment.copied, fragment.resent = lane.from_device, False, False
    nbytes = min(nbytes, LARGEST_FRAGMENT)
    if lane.from_device:
        return True
    if nbytes > COPY_UP_TO and lane.network.skips_zeros and is_worth_packing(lane, payload, nbytes):
        room = min(room, LARGEST_FRAGMENT - LARGEST_BITMAP)
        packed = malloc(room + LARGEST_BITMAP)
        if packed:
            fragment.payload, fragment.copied = packed, True
            fragment.nbytes, fragment.unpacked_bytes = pack(packed, room, payload, nbytes)
    elif room <= COPY_UP_TO or (
        lane.hurried and path.rail.kernel_copies and nbytes <= LATENCY_COPY_UP_TO
    ):
        copy = malloc(room)
        if not copy:
            return nbytes > COPY_UP_TO
        fragment.payload, fragment.copied = copy, True
        move_bytes(copy, payload, room)
    return True


@compiled
def _measure_if_idle(lane: StripedLane, index: int, is_bulk: bool, time: int) -> None:
    """A path that is too slow to be chosen would otherwise never be seen to recover."""
    path = lane.paths[index]
    if not path.up or path.standby or path.rail.bit & lane.shunned_rails or in_flight(path):
        return
    too_slow = SMALLEST_FRAGMENT / path.estimate.rate > QUEUE_TIME / 2
    if is_bulk and too_slow and time - path.estimate.last_bulk_send > IDLE_PATH_AFTER:
        discount_history(path)
        transmit(lane, index, PADDING, Ack.IMMEDIATE, time)
    elif time - path.silent_since > IDLE_PATH_AFTER:
        transmit(lane, index, ACKNOWLEDGEMENT, Ack.IMMEDIATE, time)


@compiled
def transmit(lane: StripedLane, index: int, number: int, ack: Ack, time: int) -> None:
    """Send a fragment, an acknowledgement or padding on one path."""
    path, fragment = lane.paths[index], fragment_at(lane, number)
    packet = view(Packet, stack_words())
    head_bytes, payload, nbytes = size_of(Packet), lane.network.padding, 0
    if number >= 0:
        move_bytes(packet.address + head_bytes, fragment.address + size_of(Fragment), HEADER_BYTES)
        head_bytes, payload, nbytes = FRAGMENT_HEAD_BYTES, fragment.payload, fragment.nbytes
        path.payload_bytes_sent += nbytes
    elif number == PADDING:
        nbytes = SMALLEST_FRAGMENT
    if number >= 0 or ack != Ack.DELAYED:
        note_sent(path, head_bytes + nbytes, time)
    if ack == Ack.IMMEDIATE:
        path.ack_requested = path.sent_bytes
    packet.job, packet.source, packet.path = lane.network.job, lane.network.rank, index
    packet.number, packet.ack = number, ack
    packet.unpacked_bytes = fragment.unpacked_bytes if number >= 0 else 0
    packet.offset, packet.sent_at = path.sent_bytes, time
    packet.delivered, packet.acked_bytes = lane.delivered, path.received_bytes
    packet.acked_fetch = path.fetched_bytes
    timing = path.timing
    packet.losses, packet.base_delay = path.losses, timing.base_delay
    packet.acked_arrival = timing.last_arrival - timing.base_delay
    packet.timed_bytes, packet.timed_ns = timing.timed_bytes, timing.timed_ns
    path.ack_at = 0

    rail, outcome = path.rail, Sent.BROKEN.value
    if path.endpoint:
        on_device = number >= 0 and fragment.on_device != 0
        head = packet.address
        outcome = invoke(
            rail.send, rail.address, path.endpoint, head, head_bytes, payload, nbytes, on_device
        )
    path.broken |= outcome == Sent.BROKEN
    if number >= 0:
        fragment.path, fragment.end_offset = index, path.sent_bytes
        fragment.fetched = outcome == Sent.FETCHED
        fragment.by_reference = fragment.fetched or outcome == Sent.BY_REFERENCE
    activate(lane)


@compiled
def resend_unassigned(lane: StripedLane, time: int) -> None:
    for number in range(lane.acknowledged, lane.sent):
        fragment = fragment_at(lane, number)
        if fragment.path < 0:
            index = fastest_path(lane, fragment.nbytes, time)
            if index < 0:
                return
            fragment.resent = True
            transmit(lane, index, number, Ack.IMMEDIATE, time)
    lane.needs_resend = False


@compiled
def release(lane: StripedLane) -> None:
    while lane.released < lane.acknowledged:
        fragment = fragment_at(lane, lane.released)
        # A second copy may still be waiting to be read, though the first has got through.
        if fragment.path >= 0 and fragment.by_reference:
            path = lane.paths[fragment.path]
            read_until = path.acked_fetch if fragment.fetched else path.acked_bytes
            if (fragment.resent or path.rail.retransmits) and read_until < fragment.end_offset:
                return
        if fragment.copied:
            free(fragment.payload)
        lane.undelivered_bytes -= fragment.unpacked_bytes or fragment.nbytes
        lane.released += 1


@compiled
def activate(lane: StripedLane) -> None:
    if not lane.is_active:
        lane.is_active, lane.next_active = True, lane.network.active
        lane.network.active = lane
        lane.network.next_timer = 0


@compiled
def fragment_at(lane: StripedLane, number: int) -> Fragment:
    return view(Fragment, lane.send_window + number % WINDOW_FRAGMENTS * FRAGMENT_BYTES)
