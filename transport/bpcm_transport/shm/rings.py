"""Sends and receives over shared-memory rings.

A payload that lies in the sender's arena is lent: the receiver reads it where it is. Any other is
copied into the ring.
"""

from bpcm_transport.lane import FULL, GRAIN, HEADER_BYTES
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import fence, invoke, move_bytes
from bpcm_transport.native.structs import size_of, view
from bpcm_transport.native.system import FOREVER, ring
from bpcm_transport.shm.layout import (
    DATA_BYTES,
    INLINE_BYTES,
    INLINE_OFFSET,
    PAGE,
    SLOT_BYTES,
    SLOTS,
    Receipts,
    ShmLane,
    ShmTransport,
    Slot,
)

#: Below this, copying is quicker than waiting to have the payload back.
LEND_FROM = 4096
LARGEST_COPY = DATA_BYTES // 4


def send(address: int, header: int, payload: int, nbytes: int) -> int:
    lane = view(ShmLane, address)
    offset = payload - lane.our_arena
    lend = nbytes >= LEND_FROM and 0 <= offset <= lane.our_arena_bytes - nbytes
    start = end = lane.sent_data
    if not lend and nbytes > INLINE_BYTES:
        nbytes = min(nbytes, LARGEST_COPY)
        if start % DATA_BYTES + nbytes > DATA_BYTES:
            start += -start % DATA_BYTES
        end = start + nbytes + -nbytes % GRAIN
    if not _has_room(lane, end):
        _read_receipts(lane)
        if not _has_room(lane, end):
            lane.watching = True
            return FULL

    slot = _slot(lane.our_ring, lane.sent_slots)
    if not lend:
        move_bytes(_copied_payload(lane.our_ring, slot, start, nbytes), payload, nbytes)
    move_bytes(slot.address + size_of(Slot), header, HEADER_BYTES)
    slot.nbytes, slot.place = nbytes, ~offset if lend else start
    lane.sent_slots += 1
    lane.sent_data = end
    slot.stamp = lane.sent_slots
    lane.ticket = lane.sent_slots if lend else 0
    if lend:
        lane.last_lent, lane.watching = lane.sent_slots, True
    _wake_peer(lane)
    return nbytes


def poll(address: int, leaving: int) -> int:
    transport = view(ShmTransport, address)
    if transport.status.naps % 2:
        transport.status.naps += 1
    moved = False
    for i in range(transport.lane_count):
        lane = transport.lanes[i]
        if lane.watching:
            moved |= _read_receipts(lane)
        moved |= _receive_one(transport, lane)
    return moved


def arm(address: int) -> int:
    transport = view(ShmTransport, address)
    transport.status.naps |= 1
    fence()
    for i in range(transport.lane_count):
        lane = transport.lanes[i]
        if (lane.watching and _read_receipts(lane)) or (_arrived(lane) and not lane.refused):
            return 0
    return FOREVER


def abort(address: int) -> int:
    view(ShmTransport, address).status.aborted = True
    fence()
    return 0


@compiled
def _receive_one(transport: ShmTransport, lane: ShmLane) -> bool:
    """One message at a time, so that the engine passes its result on while that is in the cache."""
    if not _arrived(lane):
        return False
    receipts = view(Receipts, lane.our_ring)
    slot = _slot(lane.their_ring, receipts.slots)
    place, nbytes = slot.place, slot.nbytes
    if place < 0:
        payload = lane.their_arena + ~place
    else:
        payload = _copied_payload(lane.their_ring, slot, place, nbytes)
    header = slot.address + size_of(Slot)
    lane.refused = not invoke(lane.deliver, lane.receiver, header, payload, nbytes, 0)
    if lane.refused:
        return False
    if place < 0 and lane.their_status.aborted:
        transport.spoiled_by = lane.peer + 1
    if place >= 0 and nbytes > INLINE_BYTES:
        receipts.data = place + nbytes
    receipts.slots += 1
    _wake_peer(lane)
    return True


@compiled
def _arrived(lane: ShmLane) -> bool:
    read = view(Receipts, lane.our_ring).slots
    return _slot(lane.their_ring, read).stamp == read + 1


@compiled
def _read_receipts(lane: ShmLane) -> bool:
    receipts = view(Receipts, lane.their_ring)
    slots = receipts.slots
    if slots == lane.released:
        return False
    lane.released, lane.released_data = slots, receipts.data
    lane.watching = slots < lane.last_lent
    return True


@compiled
def _has_room(lane: ShmLane, data_end: int) -> bool:
    return lane.sent_slots - lane.released < SLOTS and data_end - lane.released_data <= DATA_BYTES


@compiled
def _wake_peer(lane: ShmLane) -> None:
    fence()
    nap = lane.their_status.naps
    if nap % 2 and nap != lane.last_nap_ended:
        lane.last_nap_ended = nap
        ring(lane.their_doorbell)


@compiled
def _slot(ring_address: int, number: int) -> Slot:
    return view(Slot, ring_address + PAGE + number % SLOTS * SLOT_BYTES)


@compiled
def _copied_payload(ring_address: int, slot: Slot, place: int, nbytes: int) -> int:
    if nbytes <= INLINE_BYTES:
        return slot.address + INLINE_OFFSET
    return ring_address + PAGE + SLOTS * SLOT_BYTES + place % DATA_BYTES
