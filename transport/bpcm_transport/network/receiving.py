"""Takes packets from the rails and delivers their fragments once each, in order."""

from bpcm_transport.lane import HEADER_BYTES, Loan, give_back, keep
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke, move_bytes
from bpcm_transport.native.structs import size_of, view
from bpcm_transport.native.system import MILLISECOND, free, malloc, now, ring
from bpcm_transport.network.failover import note_round_trip
from bpcm_transport.network.layout import (
    FRAGMENT_HEAD_BYTES,
    LOST,
    UNCONNECTED,
    WINDOW_FRAGMENTS,
    Ack,
    Early,
    Network,
    Packet,
    Path,
    StripedLane,
)
from bpcm_transport.network.scheduler import note_ack, note_arrival
from bpcm_transport.network.sending import PROBE, activate, release
from bpcm_transport.network.zeros import unpack

#: How long an acknowledgement that nobody waits for may wait for a packet to ride on.
ACK_DELAY = 5 * MILLISECOND
ACK_EVERY = WINDOW_FRAGMENTS // 8


def arrive(address: int, head: int, head_bytes: int, payload: int, nbytes: int, loan: int) -> int:
    network, packet = view(Network, address), view(Packet, head)
    if head_bytes < size_of(Packet) or packet.job != network.job:
        return 0
    if not 0 <= packet.source < network.size:
        return 0
    lane = view(StripedLane, network.lanes[packet.source])
    if not lane and not network.connecting[packet.source]:
        # This is the peer's first probe. Python makes the lane, whose own probes then answer it.
        network.connecting[packet.source] = True
        ring(network.connection_doorbell)
    if not lane or nbytes == UNCONNECTED or not 0 <= packet.path < lane.path_count:
        return 0

    path, time = lane.paths[packet.path], now()
    activate(lane)
    if nbytes == LOST:
        _report_loss(network, path, time)
        return 0
    if packet.losses > path.their_losses:
        path.their_losses, path.broken = packet.losses, True
    note_arrival(path.timing, packet, nbytes, time)
    path.received_bytes = max(path.received_bytes, packet.offset)
    if loan:
        path.fetched_bytes = max(path.fetched_bytes, packet.offset)
    path.acked_fetch = max(path.acked_fetch, packet.acked_fetch)
    if path.acked_bytes < packet.acked_bytes <= path.sent_bytes:
        note_ack(path, packet)
        note_round_trip(lane, path, time)
        lane.acked_arrival = max(lane.acked_arrival, packet.acked_arrival)
    lane.acknowledged = max(lane.acknowledged, min(packet.delivered, lane.sent))
    release(lane)
    if packet.ack != Ack.DELAYED:
        path.ack_at = time
        path.probed |= packet.number == PROBE
    if packet.ack == Ack.IMMEDIATE:
        lane.ack_requested = max(lane.ack_requested, packet.number + 1)
    network.must_poll |= packet.ack == Ack.IMMEDIATE or lane.delivered < lane.ack_requested
    if head_bytes == FRAGMENT_HEAD_BYTES and nbytes <= path.rail.largest_fragment:
        _schedule_ack(path, time if packet.number % ACK_EVERY == 0 else time + ACK_DELAY)
        if packet.unpacked_bytes:
            if not unpack(network.unpacked, packet.unpacked_bytes, payload, nbytes):
                return 0
            payload, nbytes, loan = network.unpacked, packet.unpacked_bytes, 0
        header = head + size_of(Packet)
        if not _take(lane, packet.number, header, payload, nbytes, view(Loan, loan)):
            _report_loss(network, path, time)
    return 0


@compiled
def _report_loss(network: Network, path: Path, time: int) -> None:
    """The sender will give the path up, and send again all that was not delivered from it."""
    path.losses, path.ack_at, network.must_poll = path.losses + 1, time, True


@compiled
def _take(
    lane: StripedLane, number: int, header: int, payload: int, nbytes: int, loan: Loan
) -> bool:
    """Deliver a fragment, keep it, or drop it as a duplicate. False if there is no memory."""
    place = number % WINDOW_FRAGMENTS
    if not 0 <= number - lane.delivered < WINDOW_FRAGMENTS or lane.reorder_buffer[place]:
        return True
    in_turn = number == lane.delivered
    if in_turn and invoke(lane.deliver, lane.receiver, header, payload, nbytes, loan.address):
        lane.delivered += 1
        deliver_buffered(lane)
        return True
    early = view(Early, malloc(size_of(Early) + HEADER_BYTES + (0 if loan else nbytes)))
    if not early:
        return False
    move_bytes(early.address + size_of(Early), header, HEADER_BYTES)
    early.nbytes, early.loan = nbytes, loan
    early.payload = keep(early.address + size_of(Early) + HEADER_BYTES, payload, nbytes, loan)
    lane.reorder_buffer[place] = early.address
    lane.buffered += 1
    return True


@compiled
def deliver_buffered(lane: StripedLane) -> bool:
    """Deliver the kept fragments whose turn has come."""
    before = lane.delivered
    while lane.reorder_buffer[lane.delivered % WINDOW_FRAGMENTS]:
        early = view(Early, lane.reorder_buffer[lane.delivered % WINDOW_FRAGMENTS])
        header, loan = early.address + size_of(Early), early.loan
        if not invoke(
            lane.deliver, lane.receiver, header, early.payload, early.nbytes, loan.address
        ):
            break
        _free_buffered(lane, lane.delivered % WINDOW_FRAGMENTS)
        lane.delivered += 1
    if lane.delivered == before:
        return False
    # Their senders have heard that they landed, but not yet that they were delivered.
    for index in range(lane.path_count):
        if lane.paths[index].up:
            _schedule_ack(lane.paths[index], 1)
            break
    return True


@compiled
def drop_buffered(lane: StripedLane) -> None:
    for place in range(WINDOW_FRAGMENTS):
        if lane.reorder_buffer[place]:
            _free_buffered(lane, place)


@compiled
def _free_buffered(lane: StripedLane, place: int) -> None:
    give_back(view(Early, lane.reorder_buffer[place]).loan)
    free(lane.reorder_buffer[place])
    lane.reorder_buffer[place] = 0
    lane.buffered -= 1


@compiled
def _schedule_ack(path: Path, due: int) -> None:
    path.ack_at = min(path.ack_at, due) if path.ack_at else due
