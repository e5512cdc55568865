"""Cuts messages into frames and sends them, as far as the window and the peer's credit allow."""

from bpcm_transport.ethernet.frames import FRAME_HEADER_BYTES, LOW, seal, send_batch, stage
from bpcm_transport.ethernet.layout import BATCH, WINDOW, Channel, Fate, Frame, Kind, Outgoing
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD, move_bytes, stack_words
from bpcm_transport.native.structs import size_of, words
from bpcm_transport.native.system import MICROSECOND, MILLISECOND, SECOND

#: The interface's queue was full, or its link is down.
RETRY = 200 * MICROSECOND
#: With the Ethernet header; those that switches are often set to.
USUAL_FRAMES = (1294, 1414, 1464, 1514, 4014, 8014, 9014)
FIRST_PROBE_INTERVAL, LONGEST_PROBE_INTERVAL = 5 * MILLISECOND, 60 * SECOND


@compiled
def flush(channel: Channel, time: int) -> None:
    numbers = words(stack_words())
    while time >= channel.blocked_until:
        room, count = min(channel.window, channel.credit) - channel.in_flight, 0
        number = max(channel.first_queued, channel.acknowledged)
        while count < min(room, BATCH) and (number < channel.numbered or _cut(channel)):
            if channel.frames[number % WINDOW].fate == Fate.QUEUED:
                _stage_data(channel, count, number, count + 1 == room)
                numbers[count], count = number, count + 1
            number += 1
        channel.round_was_full |= count >= room
        sent = send_batch(channel, count) if count else 0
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
    bits = words(stage(channel, 0, Kind.ACK, length).address + FRAME_HEADER_BYTES)
    for word in range(length // WORD):
        bits[word] = 0
    for index in range(channel.highest - channel.expected):
        bits[index // 64] |= channel.arrived[(channel.expected + index) % WINDOW] << index % 64
    seal(channel.rail, 0, length, 0, 0)
    # If it cannot be sent, the peer will ask.
    send_batch(channel, 1)
    channel.ack_at = channel.needs_own_ack = channel.unacknowledged = 0


@compiled
def probe(channel: Channel, frame_bytes: int) -> None:
    length = max(frame_bytes - FRAME_HEADER_BYTES, 0)
    stage(channel, 0, Kind.PROBE, length)
    seal(channel.rail, 0, 0, channel.rail.zeros, length)
    send_batch(channel, 1)


@compiled
def probe_sizes(channel: Channel, time: int) -> None:
    """A switch drops a frame that is too large for it without a word, so sizes are tried."""
    if channel.frame_bytes == channel.largest_frame or time < channel.next_size_probe_at:
        return
    probe(channel, channel.largest_frame)
    for size in USUAL_FRAMES:
        if channel.size_probes and channel.frame_bytes < size < channel.largest_frame:
            probe(channel, size)
    interval = min(FIRST_PROBE_INTERVAL << min(channel.size_probes, 20), LONGEST_PROBE_INTERVAL)
    channel.size_probes, channel.next_size_probe_at = channel.size_probes + 1, time + interval


@compiled
def _cut(channel: Channel) -> bool:
    message = channel.cutting
    if not message or channel.numbered - channel.acknowledged == WINDOW:
        return False
    frame = channel.frames[channel.numbered % WINDOW]
    most = channel.frame_bytes - FRAME_HEADER_BYTES
    frame.message, frame.offset, frame.fate, frame.order = message, message.cut, Fate.QUEUED, 0
    frame.nbytes = min(message.nbytes - message.cut, most - most % WORD)
    message.cut += frame.nbytes
    channel.numbered += 1
    if message.cut == message.nbytes:
        message.end, channel.cutting = channel.numbered, message.next
    return True


@compiled
def _stage_data(channel: Channel, index: int, number: int, is_last: bool) -> None:
    frame: Frame = channel.frames[number % WINDOW]
    message = frame.message
    header = stage(channel, index, Kind.LAST_DATA if is_last else Kind.DATA, frame.nbytes)
    header.number_ack |= number & LOW
    header.message_length_head_kind |= message.number & LOW | message.head_bytes << 48
    header.offset_total = frame.offset | message.nbytes << 32
    head_bytes = 0 if frame.offset else message.head_bytes
    move_bytes(header.address + FRAME_HEADER_BYTES, message.address + size_of(Outgoing), head_bytes)
    rest = message.payload + frame.offset + head_bytes - message.head_bytes
    seal(channel.rail, index, head_bytes, rest, frame.nbytes - head_bytes)


@compiled
def _note_sent(channel: Channel, numbers: int, count: int, time: int) -> None:
    for index in range(count):
        frame = channel.frames[words(numbers)[index] % WINDOW]
        frame.fate, frame.sent_at = Fate.IN_FLIGHT, 0 if frame.order else time
        frame.order = channel.order - count + index + 1
    if count:
        channel.waiting_since = channel.waiting_since if channel.in_flight else time
        channel.in_flight += count
        if not channel.needs_own_ack:  # they have carried it
            channel.ack_at = channel.unacknowledged = 0
