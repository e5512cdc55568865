"""Takes packets from the rails and delivers their fragments once each, in order."""

from bpcm_transport.lane import HEADER_BYTES
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD, invoke, move_bytes
from bpcm_transport.native.structs import size_of, view, words
from bpcm_transport.native.system import MILLISECOND, free, malloc, now
from bpcm_transport.network.forecast import note_arrival, note_landing
from bpcm_transport.network.layout import (
    FRAGMENT_HEAD_BYTES,
    LARGEST_FRAGMENT,
    WINDOW_FRAGMENTS,
    Network,
    Packet,
    Path,
    StripedLane,
)
from bpcm_transport.network.sending import release

#: How long an acknowledgement that nobody waits for may wait for a packet to ride on.
ACK_DELAY = 5 * MILLISECOND
ACK_EVERY = WINDOW_FRAGMENTS // 8


def arrive(address: int, head: int, head_bytes: int, payload: int, nbytes: int) -> int:
    network, packet = view(Network, address), view(Packet, head)
    if head_bytes < size_of(Packet) or packet.job != network.job:
        return 0
    if not 0 <= packet.source < network.size:
        return 0
    # Without a lane this is the peer's first probe. Ours will reach it when we need it.
    lane = view(StripedLane, network.lanes[packet.source])
    if not lane or not 0 <= packet.path < lane.path_count:
        return 0

    path, time = lane.paths[packet.path], now()
    note_arrival(path.stopwatch, packet, nbytes, time)
    path.received = max(path.received, packet.offset)
    if path.landed < packet.landed <= path.sent:
        note_landing(path, packet)
        path.up = True
    release(lane, packet.delivered)
    if packet.urgent:
        path.ack_at = time
    if head_bytes == FRAGMENT_HEAD_BYTES and nbytes <= LARGEST_FRAGMENT:
        _owe_ack(path, time if packet.number % ACK_EVERY == 0 else time + ACK_DELAY)
        _take(lane, packet.number, head + size_of(Packet), payload, nbytes)
    list_for_tending(lane)
    return 0


@compiled
def _take(lane: StripedLane, number: int, header: int, payload: int, nbytes: int) -> None:
    place = number % WINDOW_FRAGMENTS
    if not 0 <= number - lane.delivered < WINDOW_FRAGMENTS or lane.early[place]:
        return
    if number == lane.delivered and invoke(lane.deliver, lane.receiver, header, payload, nbytes):
        lane.delivered += 1
        deliver_early(lane)
        return
    copy = malloc(WORD + HEADER_BYTES + nbytes)
    words(copy)[0] = nbytes
    move_bytes(copy + WORD, header, HEADER_BYTES)
    move_bytes(copy + WORD + HEADER_BYTES, payload, nbytes)
    lane.early[place] = copy
    lane.early_count += 1


@compiled
def deliver_early(lane: StripedLane) -> bool:
    """Deliver the kept fragments whose turn has come."""
    before = lane.delivered
    while lane.early[lane.delivered % WINDOW_FRAGMENTS]:
        copy = lane.early[lane.delivered % WINDOW_FRAGMENTS]
        header = copy + WORD
        if not invoke(lane.deliver, lane.receiver, header, header + HEADER_BYTES, words(copy)[0]):
            break
        free(copy)
        lane.early[lane.delivered % WINDOW_FRAGMENTS] = 0
        lane.early_count -= 1
        lane.delivered += 1
    if lane.delivered == before:
        return False
    # Their senders have heard that they landed, but not yet that they were delivered.
    for index in range(lane.path_count):
        if lane.paths[index].up:
            _owe_ack(lane.paths[index], 1)
            break
    return True


@compiled
def _owe_ack(path: Path, due: int) -> None:
    path.ack_at = min(path.ack_at, due) if path.ack_at else due


@compiled
def list_for_tending(lane: StripedLane) -> None:
    if not lane.listed:
        lane.listed, lane.next_listed = True, lane.network.listed
        lane.network.listed = lane
