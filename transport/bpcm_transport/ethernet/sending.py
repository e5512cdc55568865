"""Cuts packets into frames and sends them, as far as the window and the peer's credit allow."""

from bpcm_transport.ethernet import frames
from bpcm_transport.ethernet.frames import FRAME_HEADER_BYTES, LOW, begin_frame, finish_frame
from bpcm_transport.ethernet.layout import BATCH, WINDOW, Channel, Frame, FrameState, Kind, Outgoing
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD, move_bytes, stack_page
from bpcm_transport.native.structs import size_of, words
from bpcm_transport.native.system import MICROSECOND, MILLISECOND, SECOND

#: How soon to retry when the interface's queue was full, or the interface was down.
RETRY = 200 * MICROSECOND
#: Frame sizes, with the Ethernet header, that switches are often limited to.
USUAL_FRAMES = (1294, 1414, 1464, 1514, 4014, 8014, 9014)
FIRST_PROBE_INTERVAL, LONGEST_PROBE_INTERVAL = 5 * MILLISECOND, 60 * SECOND


@compiled
def flush(channel: Channel, time: int) -> None:
    """Send queued frames in batches: first the lost ones, then new ones cut from packets."""
    numbers = words(stack_page())
    while time >= channel.blocked_until:
        room, count = min(channel.congestion_window, channel.credit) - channel.in_flight, 0
        number = max(channel.first_queued, channel.acknowledged)
        while count < min(room, BATCH) and (number < channel.next_number or _cut_frame(channel)):
            if channel.frames[number % WINDOW].state == FrameState.QUEUED:
                _build_data_frame(channel, count, number, count + 1 == room)
                numbers[count], count = number, count + 1
            number += 1
        channel.round_was_full |= count >= room
        sent = frames.send_batch(channel, count) if count else 0
        channel.first_queued = number if sent == count else numbers[sent]
        _note_sent(channel, numbers.address, sent, time)
        if sent < count:
            channel.blocked_until = time + (RETRY << min(channel.timeouts, 8))
            channel.timeouts += not channel.in_flight
        if count < BATCH:
            return


@compiled
def acknowledge(channel: Channel) -> None:
    length = (max(channel.highest - channel.expected, 0) + 63) // 64 * WORD
    bits = words(begin_frame(channel, 0, Kind.ACK, length).address + FRAME_HEADER_BYTES)
    for word in range(length // WORD):
        bits[word] = 0
    for index in range(channel.highest - channel.expected):
        bits[index // 64] |= channel.arrived[(channel.expected + index) % WINDOW] << index % 64
    finish_frame(channel.rail, 0, length, 0, 0)
    # If this is not sent, the peer's timeout will ask again.
    frames.send_batch(channel, 1)
    channel.ack_at = channel.needs_own_ack = channel.frames_since_ack = 0


@compiled
def probe(channel: Channel, frame_bytes: int) -> None:
    length = max(frame_bytes - FRAME_HEADER_BYTES, 0)
    begin_frame(channel, 0, Kind.PROBE, length)
    finish_frame(channel.rail, 0, 0, channel.rail.zeros, length)
    frames.send_batch(channel, 1)


@compiled
def probe_sizes(channel: Channel, time: int) -> None:
    """Path MTU discovery: a switch silently drops frames that are too large, so try some sizes."""
    if channel.frame_bytes == channel.largest_frame or time < channel.next_size_probe_at:
        return
    probe(channel, channel.largest_frame)
    for size in USUAL_FRAMES:
        if channel.size_probes and channel.frame_bytes < size < channel.largest_frame:
            probe(channel, size)
    interval = min(FIRST_PROBE_INTERVAL << min(channel.size_probes, 20), LONGEST_PROBE_INTERVAL)
    channel.size_probes, channel.next_size_probe_at = channel.size_probes + 1, time + interval


@compiled
def _cut_frame(channel: Channel) -> bool:
    packet = channel.cutting
    if not packet or channel.next_number - channel.acknowledged == WINDOW:
        return False
    frame = channel.frames[channel.next_number % WINDOW]
    most = channel.frame_bytes - FRAME_HEADER_BYTES
    frame.packet, frame.offset = packet, packet.cut
    frame.state, frame.send_order = FrameState.QUEUED, 0
    frame.nbytes = min(packet.nbytes - packet.cut, most - most % WORD)
    packet.cut += frame.nbytes
    channel.next_number += 1
    if packet.cut == packet.nbytes:
        packet.end, channel.cutting = channel.next_number, packet.next
    return True


@compiled
def _build_data_frame(channel: Channel, index: int, number: int, is_last: bool) -> None:
    frame: Frame = channel.frames[number % WINDOW]
    packet = frame.packet
    header = begin_frame(channel, index, Kind.LAST_DATA if is_last else Kind.DATA, frame.nbytes)
    header.number_ack |= number & LOW
    header.packet_length_head_kind |= packet.number & LOW | packet.head_bytes << 48
    header.offset_total = frame.offset | packet.nbytes << 32
    head_bytes = 0 if frame.offset else packet.head_bytes
    move_bytes(header.address + FRAME_HEADER_BYTES, packet.address + size_of(Outgoing), head_bytes)
    tail = packet.payload + frame.offset + head_bytes - packet.head_bytes
    finish_frame(channel.rail, index, head_bytes, tail, frame.nbytes - head_bytes)


@compiled
def _note_sent(channel: Channel, numbers: int, count: int, time: int) -> None:
    for index in range(count):
        frame = channel.frames[words(numbers)[index] % WINDOW]
        frame.state, frame.sent_at = FrameState.IN_FLIGHT, 0 if frame.send_order else time
        frame.send_order = channel.send_order - count + index + 1
    if count:
        channel.waiting_since = channel.waiting_since if channel.in_flight else time
        channel.in_flight += count
        if not channel.needs_own_ack:  # the data frames have carried the acknowledgement
            channel.ack_at = channel.frames_since_ack = 0
