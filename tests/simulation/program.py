"""What uses the lanes: it sends a scenario's messages, and checks all that is delivered."""

from bpcm_transport.lane import (
    FULL,
    GRAIN,
    HEADER_BYTES,
    BufferRef,
    ReceiveDescriptor,
    SendDescriptor,
    unref,
)
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke, move_bytes, stack_words
from bpcm_transport.native.structs import Struct, size_of, view
from bpcm_transport.network.layout import LARGEST_FRAGMENT, WINDOW_FRAGMENTS
from tests.simulation.layout import (
    Count,
    Flow,
    Rank,
    Trouble,
    Violation,
    below,
    count,
    demand,
    striking,
)
from tests.simulation.libc import POISON, differ, fill

#: More than a lane can have out.
TICKETS = 2 * WINDOW_FRAGMENTS


class Header(Struct):
    """It is as long as a lane's header. The first and last words are the part's number."""

    part: int
    source: int
    nbytes: int
    #: The bytes of the parts before it, as the sender and the receiver each count them.
    position: int
    avoided_rails: int
    spare_1: int
    spare_2: int
    part_again: int


assert Header.SIZE == HEADER_BYTES


@compiled
def send_due(world, flow):
    """Whether the lane took anything."""
    lane, header, before = flow.lane, view(Header, stack_words()), flow.parts_sent
    while flow.next_message < flow.message_count and not world.violation:
        message = flow.messages[flow.next_message]
        if message.at > world.time:
            break
        payload, left = message.buffer + flow.taken, message.nbytes - flow.taken
        if flow.filled == flow.next_message:
            move_bytes(payload, world.data + message.source, left)
            flow.filled += 1
        header.part = header.part_again = flow.parts_sent
        header.source, header.nbytes = message.source + flow.taken, left
        header.position, header.avoided_rails = flow.bytes_sent, message.avoided_rails
        request = view(SendDescriptor, stack_words())
        request.header, request.payload, request.nbytes = header.address, payload, left
        request.latency_bound, request.on_device = message.latency_bound, message.on_device
        request.avoided_rails = message.avoided_rails
        taken, number = invoke(lane.send, lane.address, request.address), request.ticket
        fill(request.address, POISON, size_of(SendDescriptor))
        fill(header.address, POISON, HEADER_BYTES)
        if taken == FULL:
            count(world, Count.FULL_LANES, 1)
            break
        is_a_part = 0 < taken < left and taken % GRAIN == 0
        demand(world, taken == left or is_a_part, Violation.SEND_TOOK_A_WRONG_SIZE)
        if number:
            count(world, Count.TICKETS, 1)
            ticket = flow.tickets[flow.tickets_given % TICKETS]
            ticket.number, ticket.payload, ticket.nbytes = number, payload, taken
            flow.tickets_given += 1
        else:
            fill(payload, POISON, taken)
        flow.parts_sent, flow.bytes_sent = flow.parts_sent + 1, flow.bytes_sent + taken
        flow.next_message += taken == left
        flow.taken = 0 if taken == left else flow.taken + taken
    return flow.parts_sent != before


@compiled
def overwrite_released(flow):
    while flow.tickets_released < flow.tickets_given:
        ticket = flow.tickets[flow.tickets_released % TICKETS]
        if ticket.number > flow.lane.released:
            break
        fill(ticket.payload, POISON, ticket.nbytes)
        flow.tickets_released += 1


def locate(receiver, descriptor):
    """Offers a place for about half of the payloads."""
    rank, message = view(Rank, receiver), view(ReceiveDescriptor, descriptor)
    world, flow = rank.world, view(Flow, rank.incoming[message.source])
    header, nbytes = view(Header, message.header), message.nbytes
    demand(world, header.part == flow.parts_delivered, Violation.WRONG_MESSAGE_LOCATED)
    is_empty = message.payload == 0 and not message.ref
    fits = 0 < nbytes <= min(header.nbytes, LARGEST_FRAGMENT)
    demand(world, is_empty and fits, Violation.DESCRIPTOR_WRONG)
    _spoil(message)
    # The trace is as good as a random number, and using it leaves the seed's other draws alone.
    if world.violation or world.trace >> 20 & 1:
        return 0
    count(world, Count.LOCATED_PAYLOADS, 1)
    fill(flow.place, POISON, nbytes)
    flow.located_bytes = nbytes
    return flow.place


def deliver(receiver, descriptor):
    rank, message = view(Rank, receiver), view(ReceiveDescriptor, descriptor)
    world, flow = rank.world, view(Flow, rank.incoming[message.source])
    header, payload, nbytes = view(Header, message.header), message.payload, message.nbytes
    ref = message.ref
    demand(world, message.can_wait == message.is_senders_array == 0, Violation.DESCRIPTOR_WRONG)
    if flow.located_bytes:
        is_in_place = payload == flow.place and nbytes == flow.located_bytes and not ref
        demand(world, is_in_place, Violation.LOCATED_PLACE_NOT_USED)
        flow.located_bytes = 0
    _spoil(message)
    if striking(world, Trouble.REFUSAL, rank.bit, world.time):
        count(world, Count.REFUSALS, 1)
        rank.refused = True
        return 0
    in_turn = header.part == flow.parts_delivered
    demand(world, in_turn, Violation.MESSAGE_OUT_OF_ORDER_OR_REPEATED)
    fits = header.part_again == header.part and header.position == flow.bytes_delivered
    demand(world, fits and 0 <= nbytes <= header.nbytes, Violation.MESSAGE_CHANGED)
    if world.violation:
        return 1
    _check(world, payload, header.source, nbytes)
    flow.parts_delivered += 1
    flow.bytes_delivered += nbytes
    count(world, Count.MESSAGES, 1)
    count(world, Count.BYTES, nbytes)
    unref_retained(world, flow)
    if ref and below(world, 2):
        count(world, Count.RETAINED_BUFFERS, 1)
        ref.count += 1
        flow.ref, flow.retained_payload = ref, payload
        flow.retained_source, flow.retained_bytes = header.source, nbytes
    return 1


@compiled
def _spoil(message):
    """A receiver may overwrite the descriptor, so the lane must not use it again."""
    message.nbytes, message.ref, message.can_wait = 0, view(BufferRef, 0), True


@compiled
def unref_retained(world, flow):
    if flow.ref:
        _check(world, flow.retained_payload, flow.retained_source, flow.retained_bytes)
        unref(flow.ref)
        flow.ref = view(BufferRef, 0)


@compiled
def _check(world, payload, source, nbytes):
    demand(world, differ(payload, world.data + source, nbytes) == 0, Violation.MESSAGE_CHANGED)
