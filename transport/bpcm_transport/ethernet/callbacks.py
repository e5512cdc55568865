"""The `Rail` callbacks of raw Ethernet. An endpoint is a `Channel`."""

import socket

from bpcm_transport.ethernet import layout, recovery
from bpcm_transport.ethernet.layout import BUCKETS, WINDOW, Channel, EthernetRail, Frame, Outgoing
from bpcm_transport.ethernet.receiving import channel_to, receive, start_receiving
from bpcm_transport.ethernet.recovery import free_packets, timeout_at
from bpcm_transport.ethernet.sending import acknowledge, flush, probe, probe_sizes
from bpcm_transport.native import primitives
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import I32, WORD, external, move_bytes, stack_words
from bpcm_transport.native.structs import Atomic, Struct, items, size_of, view, words
from bpcm_transport.native.system import FOREVER, MICROSECOND, free, malloc, now, sleep
from bpcm_transport.network.layout import Sent
from bpcm_transport.network.sending import COPY_UP_TO

#: A poll returns after this many frames, so that the engine uses their data while it is cached.
FRAMES_IN_A_POLL = 64
#: Like interrupt coalescing: a wakeup for each frame costs more than the frame. So for COALESCE_FOR
#: after a frame that left a packet incomplete, the rail sleeps for COALESCE_TIME between polls.
COALESCE_TIME, COALESCE_FOR = 100 * MICROSECOND, 1000 * MICROSECOND
_TP_STATUS_USER = 1
_SOL_SOCKET, _SO_ERROR = socket.SOL_SOCKET, socket.SO_ERROR
_getsockopt = external("getsockopt", I32)


class RingSlot(Struct):
    """The start of struct tpacket2_hdr, two fields to a word."""

    status_length: Atomic
    captured_start: int


def connect(address: int, remote: int) -> int:
    rail, peer = view(EthernetRail, address), view(layout.Address, remote)
    channel = channel_to(rail, peer.port) or _new_channel(rail, peer)
    if not channel:
        return 0
    channel.epoch += 1
    channel.acknowledged = channel.next_number = layout.FIRST_NUMBER
    channel.next_packet = channel.send_order = layout.FIRST_NUMBER
    channel.frame_bytes = min(layout.SMALLEST_FRAME, channel.largest_frame)
    channel.congestion_window = channel.credit = recovery.FIRST_WINDOW_BYTES // channel.frame_bytes
    channel.first_queued = channel.recovery_point = 0
    channel.size_probes = channel.next_size_probe_at = 0
    channel.slow_start, channel.timeouts, channel.blocked_until = True, 0, 0
    return channel.address


def disconnect(address: int, endpoint: int) -> int:
    channel = view(Channel, endpoint)
    if channel.ack_at:
        acknowledge(channel)
    free_packets(channel, True)
    channel.cutting, channel.in_flight = view(Outgoing, 0), 0
    channel.next_number = channel.acknowledged
    return 0


def send(
    address: int, endpoint: int, head: int, head_bytes: int, payload: int, nbytes: int, on_gpu: int
) -> int:
    rail, channel, time = view(EthernetRail, address), view(Channel, endpoint), now()
    if on_gpu:
        return Sent.BROKEN.value
    by_reference = nbytes > COPY_UP_TO
    copied_bytes = 0 if by_reference else nbytes
    packet = view(Outgoing, malloc(size_of(Outgoing) + head_bytes + copied_bytes))
    if not packet:  # The lane reconnects, and sends the packet again.
        return Sent.BROKEN.value
    packet.next, packet.number = view(Outgoing, 0), channel.next_packet
    packet.cut, packet.end, packet.by_reference = 0, 0, by_reference
    packet.head_bytes, packet.nbytes = head_bytes, head_bytes + nbytes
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
    # An interface that went down leaves a socket error, which ends every sleep until it is read.
    error = words(stack_words())
    error[1] = 4  # optlen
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
def _new_channel(rail: EthernetRail, peer: layout.Address) -> Channel:
    nbytes = size_of(Channel) + WINDOW * (size_of(Frame) + 2 * WORD)
    channel = view(Channel, malloc(nbytes))
    if not channel:
        return channel
    primitives.zero_bytes(channel.address, nbytes)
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
    """Send what is due on each active channel: data, acknowledgements and timeout probes."""
    next_timer = time + FOREVER
    channel, rail.active = rail.active, view(Channel, 0)
    while channel:
        following, channel.is_active = channel.next_active, False
        flush(channel, time)
        if channel.ack_at and time >= channel.ack_at:
            acknowledge(channel)
        if channel.in_flight and time >= timeout_at(channel):
            # the probe's echo then marks all missing frames lost
            channel.send_order += recovery.REORDERING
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
    return view(RingSlot, rail.ring + block * layout.BLOCK_BYTES + within * rail.slot_bytes)
