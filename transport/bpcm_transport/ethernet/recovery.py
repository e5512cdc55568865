"""Loss recovery and congestion control of a channel, at the sender.

Every frame carries a cumulative acknowledgement, and an ACK frame adds a selective one. It also
echoes the highest send order seen. As in QUIC, a frame is lost, and queued again, once one sent
well after it has arrived. A timeout only sends a probe, whose answer reveals the losses.

The window doubles each round in slow start, and then grows linearly. A little loss is put down to a
bad cable and ignored; more shrinks the window by a third. Delay is not used as a signal: the lane
keeps queues short, and a round trip includes the queue of the opposite direction.
"""

from bpcm_transport.ethernet.layout import WINDOW, Channel, Frame, FrameState
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.structs import words
from bpcm_transport.native.system import MICROSECOND, MILLISECOND, free

#: A frame is considered lost once one that was sent this many transmissions later has arrived.
REORDERING = 3
FIRST_WINDOW_BYTES, SMALLEST_WINDOW, GROWTH_BYTES = 128 * 1024, 2, 16 * 1024
SHORTEST_ROUND = 32
TOLERATED_LOSS = 0.03
#: How long a receiver waits for data that could carry its acknowledgement.
ACK_DELAY = 400 * MICROSECOND
LONGEST_FIRST_TIMEOUT, LONGEST_TIMEOUT = 6 * MILLISECOND, 200 * MILLISECOND


@compiled
def note_acknowledged(channel: Channel, below: int, time: int) -> None:
    while channel.acknowledged < below:
        _note_arrived(channel, channel.frames[channel.acknowledged % WINDOW], time)
        channel.acknowledged += 1
    free_packets(channel, False)


@compiled
def note_selective_ack(
    channel: Channel, first: int, bits: int, count: int, echo: int, time: int
) -> None:
    """`bits` has `count` bits, from frame `first` on. `echo` is the highest send order seen."""
    for number in range(channel.acknowledged, channel.next_number):
        frame, index = channel.frames[number % WINDOW], number - first
        if 0 <= index < count and words(bits)[index // 64] >> index % 64 & 1:
            _note_arrived(channel, frame, time)
        elif frame.state == FrameState.IN_FLIGHT and frame.send_order + REORDERING <= echo:
            frame.state, channel.first_queued = FrameState.QUEUED, min(channel.first_queued, number)
            channel.in_flight -= 1
            channel.round_lost += frame.send_order > channel.recovery_point


@compiled
def adjust_window(channel: Channel) -> None:
    """Shrink the window as soon as a round has lost too much, or grow it at a round's end."""
    frames = channel.round_arrived + channel.round_lost
    is_lossy = channel.round_lost > 2 + TOLERATED_LOSS * max(frames, channel.congestion_window)
    if frames < max(channel.congestion_window, SHORTEST_ROUND) and not is_lossy:
        return
    if is_lossy:
        channel.congestion_window = max(channel.congestion_window * 2 // 3, SMALLEST_WINDOW)
        channel.slow_start, channel.recovery_point = False, channel.send_order
    elif channel.round_was_full:
        growth = (
            channel.congestion_window if channel.slow_start else GROWTH_BYTES // channel.frame_bytes
        )
        channel.congestion_window = min(
            channel.congestion_window + growth, WINDOW, 2 * channel.credit
        )
    channel.round_arrived = channel.round_lost = channel.round_was_full = 0


@compiled
def timeout_at(channel: Channel) -> int:
    """When to send a probe if the frames in flight are still unacknowledged."""
    timeout = min(2 * channel.rtt, LONGEST_FIRST_TIMEOUT) + 2 * ACK_DELAY
    return channel.waiting_since + min(timeout << min(channel.timeouts, 10), LONGEST_TIMEOUT)


@compiled
def free_packets(channel: Channel, all_of_them: bool) -> None:
    while channel.oldest and (all_of_them or 0 < channel.oldest.end <= channel.acknowledged):
        packet, channel.oldest = channel.oldest, channel.oldest.next
        channel.rail.pending_requests -= packet.by_reference
        channel.rail.unacked_packets -= 1
        free(packet.address)


@compiled
def _note_arrived(channel: Channel, frame: Frame, time: int) -> None:
    if frame.state == FrameState.IN_FLIGHT:
        channel.in_flight -= 1
        channel.round_arrived += 1
        channel.waiting_since = time
        if frame.sent_at:
            channel.rtt += (time - frame.sent_at - channel.rtt) // 8
    frame.state = FrameState.ARRIVED
