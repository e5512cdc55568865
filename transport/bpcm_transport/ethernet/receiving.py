"""Validates each frame, reassembles packets, and delivers them in order.

No field can make it read or write out of bounds, but a peer that has the job's secret is trusted
not to overlap its frames. The target of `rail.arrive` is `network.receiving.arrive`.
"""

from bpcm_transport.ethernet import frames, layout, recovery
from bpcm_transport.ethernet.frames import FRAME_HEADER_BYTES, LOW, SHORT, TYPE_AND_VERSION, Header
from bpcm_transport.ethernet.layout import WINDOW, Channel, EthernetRail, Incoming, Kind
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD, invoke, move_bytes, zero_bytes
from bpcm_transport.native.structs import size_of, view
from bpcm_transport.native.system import MILLISECOND, free, malloc
from bpcm_transport.network.layout import FRAGMENT_HEAD_BYTES, LARGEST_FRAGMENT, UNCONNECTED

ACK_EVERY = 32
#: The receive ring is shared out as credit among the peers that sent data within such a period.
CREDIT_PERIOD = 20 * MILLISECOND
#: After this much silence, any epoch is a new one. The peer may have reconnected so often during a
#: long outage that its 16-bit epoch has wrapped, and looks like an earlier one.
FRAME_LIFETIME = 10_000 * MILLISECOND


@compiled
def receive(rail: EthernetRail, frame: int, nbytes: int, time: int) -> Channel:
    """Process a frame. Returns its channel, or null if the frame was dropped."""
    header, no_channel = view(Header, frame), view(Channel, 0)
    if nbytes < FRAME_HEADER_BYTES or header.source_mac_type_version >> 32 != TYPE_AND_VERSION:
        return no_channel
    length = header.packet_length_head_kind >> 32 & SHORT
    if FRAME_HEADER_BYTES + length > min(nbytes, layout.LARGEST_FRAME):
        return no_channel
    if header.target_source & LOW != rail.port:
        return no_channel
    if frames.checksum(rail, frame, FRAME_HEADER_BYTES + length) != header.checksum:
        return no_channel

    epoch, kind = header.epoch_echo_credit_largest & SHORT, header.packet_length_head_kind >> 56
    channel = channel_to(rail, header.target_source >> 32 & LOW)
    if not channel:
        if kind in (Kind.DATA, Kind.LAST_DATA):
            _report_unconnected(rail, header, length)
        return no_channel
    is_earlier = (epoch - channel.their_epoch) & SHORT > SHORT // 2
    if is_earlier and time - channel.heard_at < FRAME_LIFETIME:
        return no_channel
    if epoch != channel.their_epoch:
        start_receiving(channel, epoch)
    send_order = frames.unwrap(header.order_echo, channel.their_send_order)
    channel.their_send_order = max(channel.their_send_order, send_order)
    channel.their_largest = max(channel.their_largest, FRAME_HEADER_BYTES + length)
    channel.heard_at, channel.timeouts, channel.blocked_until = time, 0, 0  # backoff is over
    # Its acknowledgement is of our frames only if it echoes our epoch.
    if header.epoch_echo_credit_largest >> 16 & SHORT == channel.epoch & SHORT:
        _process_ack(channel, header, length if kind == Kind.ACK else -1, time)
    if kind == Kind.PROBE:
        _schedule_ack(channel, time, True)
    elif kind != Kind.ACK and not _process_data(channel, header, length, kind, time):
        return no_channel
    return channel


@compiled
def channel_to(rail: EthernetRail, port: int) -> Channel:
    channel = view(Channel, rail.channels[port % layout.BUCKETS])
    while channel and channel.port != port:
        channel = channel.next_in_bucket
    return channel


@compiled
def start_receiving(channel: Channel, epoch: int) -> None:
    """This also frees partial packets, so closing uses it too."""
    for place in range(WINDOW):
        free(channel.incoming[place])
    zero_bytes(channel.incoming.address, WINDOW * WORD)
    zero_bytes(channel.arrived.address, WINDOW * WORD)
    channel.their_epoch, channel.their_largest = epoch, 0
    channel.expected = channel.highest = layout.FIRST_NUMBER
    channel.delivered = channel.their_send_order = layout.FIRST_NUMBER


@compiled
def _report_unconnected(rail: EthernetRail, header: Header, length: int) -> None:
    """Show the lane the head of a packet from a port without a channel, as that names the sender.

    Nothing is kept or acknowledged, so the peer resends the frame once there is a channel.
    """
    head_bytes = header.packet_length_head_kind >> 48 & frames.BYTE
    if header.offset_total & LOW == 0 and head_bytes <= length:
        head = header.address + FRAME_HEADER_BYTES
        invoke(rail.arrive, rail.network, head, head_bytes, 0, UNCONNECTED, 0)


@compiled
def _process_ack(channel: Channel, header: Header, bitmap_bytes: int, time: int) -> None:
    """Act on what the header says of our own frames. `bitmap_bytes` is -1 unless it is an ACK."""
    fields = header.epoch_echo_credit_largest
    first_missing = frames.unwrap(header.number_ack >> 32, channel.acknowledged)
    if first_missing > channel.next_number:
        return
    channel.credit = max(fields >> 32 & SHORT, 1)
    largest = min(fields >> 48 & SHORT, channel.largest_frame)
    if largest > channel.frame_bytes:  # the congestion window keeps its size in bytes
        channel.congestion_window = max(
            channel.congestion_window * channel.frame_bytes // largest, 2
        )
        channel.frame_bytes = largest
    recovery.note_acknowledged(channel, first_missing, time)
    if bitmap_bytes >= 0:
        echo = frames.unwrap(header.order_echo >> 32, channel.send_order)
        bits = header.address + FRAME_HEADER_BYTES
        recovery.note_selective_ack(
            channel, first_missing, bits, bitmap_bytes // WORD * 64, echo, time
        )
    recovery.adjust_window(channel)


@compiled
def _process_data(channel: Channel, header: Header, length: int, kind: int, time: int) -> bool:
    number = frames.unwrap(header.number_ack, channel.expected)
    if not 0 <= number - channel.expected < WINDOW or channel.arrived[number % WINDOW]:
        _schedule_ack(channel, time, True)  # our last acknowledgement may have been lost
        return True
    if not _reassemble(channel, header, length):
        return False
    channel.arrived[number % WINDOW], channel.highest = True, max(channel.highest, number + 1)
    while channel.arrived[channel.expected % WINDOW]:
        channel.arrived[channel.expected % WINDOW] = False
        channel.expected += 1
    channel.frames_since_ack += 1
    has_gap = channel.highest > channel.expected
    at_once = has_gap or kind == Kind.LAST_DATA or channel.frames_since_ack >= ACK_EVERY
    _schedule_ack(channel, time if at_once else time + recovery.ACK_DELAY, has_gap)

    # Count the peers that are sending, among which `begin_frame` shares the ring out as credit.
    rail, period = channel.rail, time // CREDIT_PERIOD
    if rail.period != period:
        rail.earlier_senders = rail.senders if rail.period == period - 1 else 0
        rail.period, rail.senders = period, 0
    rail.senders += channel.counted_in != period
    channel.counted_in = period
    return True


@compiled
def _reassemble(channel: Channel, header: Header, length: int) -> bool:
    """Add the frame to its packet, and deliver complete packets. False if the frame is dropped."""
    number = frames.unwrap(header.packet_length_head_kind, channel.delivered)
    head_bytes = header.packet_length_head_kind >> 48 & frames.BYTE
    body = header.address + FRAME_HEADER_BYTES
    offset, total = header.offset_total & LOW, header.offset_total >> 32 & LOW
    if not (0 <= number - channel.delivered < WINDOW and length > 0 and offset + length <= total):
        return False
    if head_bytes > FRAGMENT_HEAD_BYTES or not 0 <= total - head_bytes <= LARGEST_FRAGMENT:
        return False
    packet = view(Incoming, channel.incoming[number % WINDOW])
    if not packet and number == channel.delivered and length == total:
        _deliver(channel, body, head_bytes, total)
    else:
        if not packet:
            packet = view(Incoming, malloc(size_of(Incoming) + GRAIN + total))
            if not packet:  # The frame is not acknowledged, so the peer sends it again.
                return False
            packet.start = packet.address + size_of(Incoming)
            packet.start += -(packet.start + head_bytes) % GRAIN  # this aligns the payload
            packet.head_bytes, packet.nbytes, packet.missing = head_bytes, total, total
            channel.incoming[number % WINDOW] = packet.address
        if total != packet.nbytes or length > packet.missing:
            return False
        move_bytes(packet.start + offset, body, length)
        packet.missing -= length
    while True:
        packet = view(Incoming, channel.incoming[channel.delivered % WINDOW])
        if not packet or packet.missing:
            return True
        channel.incoming[channel.delivered % WINDOW] = 0
        _deliver(channel, packet.start, packet.head_bytes, packet.nbytes)
        free(packet.address)


@compiled
def _deliver(channel: Channel, start: int, head_bytes: int, nbytes: int) -> None:
    rail = channel.rail
    channel.delivered += 1
    invoke(rail.arrive, rail.network, start, head_bytes, start + head_bytes, nbytes - head_bytes, 0)


@compiled
def _schedule_ack(channel: Channel, due: int, needs_own_frame: bool) -> None:
    channel.ack_at = min(channel.ack_at or due, due)
    channel.needs_own_ack |= needs_own_frame
