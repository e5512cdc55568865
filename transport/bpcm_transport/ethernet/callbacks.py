"""The rail interface, on channels."""

import socket

from bpcm_transport.ethernet.layout import (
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
    free_messages,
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
NAP, STREAMING = 100 * MICROSECOND, 1000 * MICROSECOND
_FOR_US = 1  # TP_STATUS_USER
_SOL_SOCKET, _SO_ERROR = socket.SOL_SOCKET, socket.SO_ERROR
_getsockopt = external("getsockopt", I32)


class Slot(Struct):
    """The start of struct tpacket2_hdr, two fields to a word."""

    status_length: Atomic
    captured_start: int


def connect(address: int, remote: int) -> int:
    rail, peer = view(EthernetRail, address), view(Address, remote)
    channel = channel_to(rail, peer.port) or _new_channel(rail, peer)
    if not channel:
        return 0
    channel.epoch, channel.is_open = channel.epoch + 1, True
    channel.acknowledged = channel.numbered = channel.messages = channel.order = FIRST_NUMBER
    channel.frame_bytes = min(SMALLEST_FRAME, channel.largest_frame)
    channel.window = channel.credit = FIRST_WINDOW_BYTES // channel.frame_bytes
    channel.first_queued = channel.size_probes = channel.next_size_probe_at = channel.excused = 0
    channel.starting, channel.timeouts, channel.blocked_until = True, 0, 0
    return channel.address


def disconnect(address: int, endpoint: int) -> int:
    channel = view(Channel, endpoint)
    if channel.ack_at:
        acknowledge(channel)
    free_messages(channel, True)
    channel.cutting, channel.is_open, channel.in_flight = view(Outgoing, 0), False, 0
    channel.numbered = channel.acknowledged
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
    borrowed = nbytes > COPY_UP_TO
    message = view(Outgoing, malloc(size_of(Outgoing) + head_bytes + (0 if borrowed else nbytes)))
    if not message:  # The lane reconnects, and sends the packet again.
        return Sent.BROKEN.value
    message.next = view(Outgoing, 0)
    message.number = channel.messages
    message.cut = 0
    message.end = 0
    message.head_bytes, message.nbytes, message.borrowed = head_bytes, head_bytes + nbytes, borrowed
    move_bytes(message.address + size_of(Outgoing), head, head_bytes)
    message.payload = payload if borrowed else message.address + size_of(Outgoing) + head_bytes
    if not borrowed:
        move_bytes(message.payload, payload, nbytes)
    if channel.oldest:
        channel.newest.next = message
    else:
        channel.oldest = message
    channel.newest, channel.cutting = message, channel.cutting or message
    channel.messages += 1
    rail.borrowing += borrowed
    rail.unconfirmed += 1
    probe_sizes(channel, time)
    flush(channel, time)
    _list(channel)
    return Sent.BORROWED.value if borrowed else Sent.COPIED.value


def poll(address: int) -> int:
    rail, frames = view(EthernetRail, address), 0
    slot = _slot(rail)
    if not (slot.status_length & _FOR_US or rail.listed):
        return 0
    time = now()
    while frames < FRAMES_IN_A_POLL and slot.status_length & _FOR_US:
        captured, start = slot.captured_start & 0xFFFFFFFF, slot.captured_start >> 32 & 0xFFFF
        channel = receive(rail, slot.address + start, captured, time)
        if channel:
            _list(channel)
            rail.mid_message_at = time if channel.incoming[channel.delivered % WINDOW] else 0
        else:
            rail.dropped += 1
        slot.status_length = 0
        rail.next_slot = (rail.next_slot + 1) % rail.slots
        slot, frames = _slot(rail), frames + 1
    if time >= rail.next_timer:
        _tend_listed(rail, time)
    return frames


def arm(address: int) -> int:
    rail = view(EthernetRail, address)
    if now() < rail.mid_message_at + STREAMING:
        sleep(-1, -1, NAP)
        return 0
    # A link that was set down leaves an error, which would wake every sleep until it is read.
    error = words(stack_words())
    error[1] = 4
    _getsockopt(rail.socket, _SOL_SOCKET, _SO_ERROR, error.address, error.address + WORD)
    if _slot(rail).status_length & _FOR_US:
        return 0
    return max(rail.next_timer - now(), 0) if rail.listed else FOREVER


def free_channels(address: int) -> int:
    rail = view(EthernetRail, address)
    for bucket in range(BUCKETS):
        while rail.channels[bucket]:
            channel = view(Channel, rail.channels[bucket])
            rail.channels[bucket] = channel.next_in_bucket.address
            start_receiving(channel, 0)
            free_messages(channel, True)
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
def _tend_listed(rail: EthernetRail, time: int) -> None:
    next_timer = time + FOREVER
    channel, rail.listed = rail.listed, view(Channel, 0)
    while channel:
        following, channel.listed = channel.next_listed, False
        flush(channel, time)
        if channel.ack_at and time >= channel.ack_at:
            acknowledge(channel)
        if channel.in_flight and time >= timeout_at(channel):
            channel.order += REORDERING  # so that its answer shows all before it to be lost
            probe(channel, 0)
            channel.waiting_since, channel.timeouts = time, channel.timeouts + 1
        due = timeout_at(channel) if channel.in_flight else time + FOREVER
        due = min(due, channel.ack_at or due)
        if channel.oldest and channel.blocked_until > time:
            due = min(due, channel.blocked_until)
        if due < time + FOREVER:
            next_timer = min(next_timer, due)
            _list(channel)
        channel = following
    rail.next_timer = next_timer


@compiled
def _list(channel: Channel) -> None:
    channel.rail.next_timer = 0
    if not channel.listed:
        channel.listed, channel.next_listed = True, channel.rail.listed
        channel.rail.listed = channel


@compiled
def _slot(rail: EthernetRail) -> Slot:
    block, within = divmod(rail.next_slot, rail.slots_in_block)
    return view(Slot, rail.ring + block * rail.block_bytes + within * rail.slot_bytes)
