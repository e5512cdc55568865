"""The rail interface, on channels."""

import socket

from bpcm_transport.ethernet.layout import (
    BLOCK_BYTES,
    BUCKETS,
    FIRST_NUMBER,
    SMALLEST_FRAME,
    WINDOW,
    Address,
    Channel,
    EthernetRail,
    Frame,
    Outgoing,
)
from bpcm_transport.ethernet.receiving import channel_to, receive, start_receiving
from bpcm_transport.ethernet.recovery import (
    FIRST_WINDOW_BYTES,
    REORDERING,
    free_packets,
    timeout_at,
)
from bpcm_transport.ethernet.sending import acknowledge, flush, probe, probe_sizes
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import (
    I32,
    WORD,
    external,
    move_bytes,
    stack_words,
    zero_bytes,
)
from bpcm_transport.native.structs import Atomic, Struct, items, size_of, view, words
from bpcm_transport.native.system import FOREVER, MICROSECOND, free, malloc, now, sleep
from bpcm_transport.network.layout import Sent
from bpcm_transport.network.sending import COPY_UP_TO

#: After this many frames the engine has its turn, while what they brought is in the cache.
FRAMES_IN_A_POLL = 64
#: While the rest of a message is on its way, being woken for each frame would cost both the sender
#: and the receiver more than the frame does. So the ring is looked at after a nap.
COALESCE_TIME, COALESCE_FOR = 100 * MICROSECOND, 1000 * MICROSECOND
_TP_STATUS_USER = 1  # TP_STATUS_USER
_SOL_SOCKET, _SO_ERROR = socket.SOL_SOCKET, socket.SO_ERROR
_getsockopt = external("getsockopt", I32)


class RingSlot(Struct):
    """The start of struct tpacket2_hdr, two fields to a word."""

    status_length: Atomic
    captured_start: int


def connect(address: int, remote: int) -> int:
    rail, peer = view(EthernetRail, address), view(Address, remote)
    channel = channel_to(rail, peer.port) or _new_channel(rail, peer)
    if not channel:
        return 0
    channel.epoch, channel.is_open = channel.epoch + 1, True
    channel.acknowledged = channel.next_number = channel.next_packet = channel.send_order = (
        FIRST_NUMBER
    )
    channel.frame_bytes = min(SMALLEST_FRAME, channel.largest_frame)
    channel.window = channel.credit = FIRST_WINDOW_BYTES // channel.frame_bytes
    channel.first_queued = channel.size_probes = channel.next_size_probe_at = (
        channel.recovery_point
    ) = 0
    channel.slow_start, channel.timeouts, channel.blocked_until = True, 0, 0
    return channel.address


def disconnect(address: int, endpoint: int) -> int:
    channel = view(Channel, endpoint)
    if channel.ack_at:
        acknowledge(channel)
    free_packets(channel, True)
    channel.cutting, channel.is_open, channel.in_flight = view(Outgoing, 0), False, 0
    channel.next_number = channel.acknowledged
    return 0


def send(
    address: int,
    endpoint: int,
    head: int,
    head_bytes: int,
    payload: int,
    nbytes: int,
    on_device: int,
) -> int:
    rail, channel, time = view(EthernetRail, address), view(Channel, endpoint), now()
    if on_device:
        return Sent.BROKEN.value
    by_reference = nbytes > COPY_UP_TO
    packet = view(
        Outgoing, malloc(size_of(Outgoing) + head_bytes + (0 if by_reference else nbytes))
    )
    if not packet:  # The lane reconnects, and sends the packet again.
        return Sent.BROKEN.value
    packet.next = view(Outgoing, 0)
    packet.number = channel.next_packet
    packet.cut = 0
    packet.end = 0
    packet.head_bytes, packet.nbytes, packet.by_reference = (
        head_bytes,
        head_bytes + nbytes,
        by_reference,
    )
    move_bytes(packet.address + size_of(Outgoing), head, head_bytes)
    packet.payload = payload if by_reference else packet.address + size_of(Outgoing) + head_bytes
    if not by_reference:
        move_bytes(packet.payload, payload, nbytes)
    if channel.oldest:
        channel.newest.next = packet
    else:
        channel.oldest = packet
    channel.newest, channel.cutting = packet, channel.cutting or packet
    channel.next_packet += 1
    rail.pending_requests += by_reference
    rail.unacked_packets += 1
    probe_sizes(channel, time)
    flush(channel, time)
    _activate(channel)
    return Sent.BY_REFERENCE.value if by_reference else Sent.COPIED.value


def poll(address: int) -> int:
    rail, frames = view(EthernetRail, address), 0
    slot = _slot(rail)
    if not (slot.status_length & _TP_STATUS_USER or rail.active):
        return 0
    time = now()
    while frames < FRAMES_IN_A_POLL and slot.status_length & _TP_STATUS_USER:
        captured, start = slot.captured_start & 0xFFFFFFFF, slot.captured_start >> 32 & 0xFFFF
        channel = receive(rail, slot.address + start, captured, time)
        if channel:
            _activate(channel)
            rail.mid_packet_at = time if channel.incoming[channel.delivered % WINDOW] else 0
        else:
            rail.dropped += 1
        slot.status_length = 0
        rail.next_slot = (rail.next_slot + 1) % rail.slots
        slot, frames = _slot(rail), frames + 1
    if time >= rail.next_timer:
        _run_timers(rail, time)
    return frames


def arm(address: int) -> int:
    rail = view(EthernetRail, address)
    if now() < rail.mid_packet_at + COALESCE_FOR:
        sleep(-1, 0, 0, COALESCE_TIME)
        return 0
    # A link that was set down leaves an error, which would wake every sleep until it is read.
    error = words(stack_words())
    error[1] = 4
    _getsockopt(rail.socket, _SOL_SOCKET, _SO_ERROR, error.address, error.address + WORD)
    if _slot(rail).status_length & _TP_STATUS_USER:
        return 0
    return max(rail.next_timer - now(), 0) if rail.active else FOREVER


def free_channels(address: int) -> int:
    rail = view(EthernetRail, address)
    for bucket in range(BUCKETS):
        while rail.channels[bucket]:
            channel = view(Channel, rail.channels[bucket])
            rail.channels[bucket] = channel.next_in_bucket.address
            start_receiving(channel, 0)
            free_packets(channel, True)
            free(channel.address)
    return 0


@compiled
def _new_channel(rail: EthernetRail, peer: Address) -> Channel:
    nbytes = size_of(Channel) + WINDOW * (size_of(Frame) + 2 * WORD)
    channel = view(Channel, malloc(nbytes))
    if not channel:
        return channel
    zero_bytes(channel.address, nbytes)
    channel.arrived = words(channel.address + size_of(Channel))
    channel.incoming = words(channel.arrived.address + WINDOW * WORD)
    channel.frames = items(Frame, channel.incoming.address + WINDOW * WORD)
    channel.rail, channel.mac, channel.port = rail, peer.mac, peer.port
    channel.largest_frame = min(rail.largest_frame, peer.largest_frame)
    channel.next_in_bucket = view(Channel, rail.channels[peer.port % BUCKETS])
    rail.channels[peer.port % BUCKETS] = channel.address
    start_receiving(channel, 0)
    return channel


@compiled
def _run_timers(rail: EthernetRail, time: int) -> None:
    next_timer = time + FOREVER
    channel, rail.active = rail.active, view(Channel, 0)
    while channel:
        following, channel.is_active = channel.next_active, False
        flush(channel, time)
        if channel.ack_at and time >= channel.ack_at:
            acknowledge(channel)
        if channel.in_flight and time >= timeout_at(channel):
            channel.send_order += REORDERING  # so that its answer shows all before it to be lost
            probe(channel, 0)
            channel.waiting_since, channel.timeouts = time, channel.timeouts + 1
        due = timeout_at(channel) if channel.in_flight else time + FOREVER
        due = min(due, channel.ack_at or due)
        if channel.oldest and channel.blocked_until > time:
            due = min(due, channel.blocked_until)
        if due < time + FOREVER:
            next_timer = min(next_timer, due)
            _activate(channel)
        channel = following
    rail.next_timer = next_timer


@compiled
def _activate(channel: Channel) -> None:
    channel.rail.next_timer = 0
    if not channel.is_active:
        channel.is_active, channel.next_active = True, channel.rail.active
        channel.rail.active = channel


@compiled
def _slot(rail: EthernetRail) -> RingSlot:
    block, within = divmod(rail.next_slot, rail.slots_in_block)
    return view(RingSlot, rail.ring + block * BLOCK_BYTES + within * rail.slot_bytes)
