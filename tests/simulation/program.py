"""What uses the lanes: it sends a scenario's messages, and checks all that is delivered."""

from bpcm_transport.lane import FULL, GRAIN, HEADER_BYTES, Loan, give_back
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke, move_bytes, stack_words
from bpcm_transport.native.structs import Struct, view
from bpcm_transport.network.layout import WINDOW_FRAGMENTS
from tests.simulation.layout import Count, Flow, Trouble, Violation, below, count, demand, striking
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
    spare_1: int
    spare_2: int
    spare_3: int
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
        header.position = flow.bytes_sent
        lane.latency_bound, lane.on_device = message.latency_bound, message.on_device
        taken = invoke(lane.send, lane.address, header.address, payload, left)
        fill(header.address, POISON, HEADER_BYTES)
        if taken == FULL:
            count(world, Count.FULL_LANES, 1)
            break
        is_a_part = 0 < taken < left and taken % GRAIN == 0
        demand(world, taken == left or is_a_part, Violation.SEND_TOOK_A_WRONG_SIZE)
        if lane.ticket:
            count(world, Count.TICKETS, 1)
            ticket = flow.tickets[flow.tickets_given % TICKETS]
            ticket.number, ticket.payload, ticket.nbytes = lane.ticket, payload, taken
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


def deliver(receiver, header_address, payload, nbytes, loan_address):
    flow, header = view(Flow, receiver), view(Header, header_address)
    world, loan = flow.world, view(Loan, loan_address)
    if striking(world, Trouble.REFUSAL, flow.receiver.bit, world.time):
        count(world, Count.REFUSALS, 1)
        flow.receiver.refused = True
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
    if loan and below(world, 2):
        count(world, Count.RETAINED_BUFFERS, 1)
        loan.holders += 1
        flow.loan, flow.retained_payload = loan, payload
        flow.retained_source, flow.retained_bytes = header.source, nbytes
    return 1


@compiled
def unref_retained(world, flow):
    if flow.loan:
        _check(world, flow.retained_payload, flow.retained_source, flow.retained_bytes)
        give_back(flow.loan)
        flow.loan = view(Loan, 0)


@compiled
def _check(world, payload, source, nbytes):
    demand(world, differ(payload, world.data + source, nbytes) == 0, Violation.MESSAGE_CHANGED)
