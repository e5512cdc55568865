"""Advances the simulated time, and drives each rank's lanes as the engine does."""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke
from bpcm_transport.native.structs import view
from bpcm_transport.native.system import FOREVER, MICROSECOND, MILLISECOND, SECOND, free
from bpcm_transport.network.layout import StripedLane
from tests.simulation.events import next_event_at, take_event
from tests.simulation.layout import (
    NEVER,
    Count,
    Flow,
    SimulatedRail,
    Trouble,
    Violation,
    World,
    below,
    count,
    demand,
    striking,
)
from tests.simulation.libc import clock_of
from tests.simulation.program import overwrite_released, send_due, unref_retained
from tests.simulation.rails import happen

#: What a turn of the engine's loop takes, at most.
SWEEP = 4 * MICROSECOND
#: The progress thread takes over this long after a caller has left, at most.
STANDBY = 5 * MILLISECOND
REFUSED_FOR = 2 * MILLISECOND
#: After this much silence, the control channel has shown that the peer is running.
CONFIRM_AFTER = 800 * MILLISECOND
#: Far more than any scenario needs; a lane that spins would take hours to reach the deadline.
MOST_SWEEPS = 5_000_000


def run(address):
    """Until nothing more will happen, or the time is up. Gives whether all went quiet."""
    world, sweeps = view(World, address), 0
    while not world.violation and sweeps < MOST_SWEEPS:
        rank, turn = world.ranks[0], NEVER
        for index in range(world.rank_count):
            each = world.ranks[index]
            if max(each.wake_at, each.away_until) < turn:
                rank, turn = each, max(each.wake_at, each.away_until)
        time = min(turn, next_event_at(world))
        if time > min(world.deadline, world.abort_at):
            return int(time == NEVER)
        world.time = max(world.time, time)
        if next_event_at(world) <= turn:
            happen(world, take_event(world))
        else:
            _sweep(world, rank)
            sweeps += 1
    return 0


def close(address):
    """Abort every rank, let the rails run dry, and look for leaks."""
    world = view(World, address)
    for index in range(world.rank_count):
        rank = world.running = world.ranks[index]
        invoke(rank.network.abort, rank.network.address)
        for peer in range(world.rank_count - 1):
            flow = view(Flow, rank.flows[peer])
            unref_retained(world, flow)
            overwrite_released(flow)
            all_released = flow.tickets_released == flow.tickets_given
            demand(world, all_released, Violation.TICKET_NEVER_RELEASED)
    while True:
        waiting = retained = 0
        for index in range(world.rank_count * world.rail_count):
            world.running = world.ranks[index // world.rail_count]
            rail = view(SimulatedRail, world.running.rails[index % world.rail_count])
            waiting += invoke(rail.poll, rail.address)
            retained += bool(rail.retained)
        if world.event_count:
            happen(world, take_event(world))
        elif not waiting:
            break
    demand(world, retained == 0, Violation.BUFFER_LEAKED)
    demand(world, world.allocations == 0, Violation.MEMORY_LEAKED)
    while world.endpoints:
        endpoint, world.endpoints = world.endpoints, world.endpoints.next
        demand(world, endpoint.is_open == 0, Violation.ENDPOINT_LEAKED)
        free(endpoint.address)
    return 0


@compiled
def _sweep(world, rank):
    stall = striking(world, Trouble.STALL, rank.bit, world.time)
    if stall:
        rank.away_until = stall.end
        return
    world.running, rank.refused = rank, False
    network, moved, wake_at = rank.network, False, NEVER
    for peer in range(world.rank_count - 1):
        flow = view(Flow, rank.flows[peer])
        moved |= send_due(world, flow)
        if flow.next_message < flow.message_count:
            due = flow.messages[flow.next_message].at
            wake_at = min(wake_at, due if due > world.time else NEVER)
    # Now and then an operation is over, and its caller polls only if the transport insists.
    leaving = below(world, 1000) < rank.leaves_per_mille
    if network.must_poll or not leaving:
        moved |= invoke(network.poll, network.address, leaving) != 0
    for peer in range(world.rank_count - 1):
        flow = view(Flow, rank.flows[peer])
        overwrite_released(flow)
        wake_at = min(wake_at, _confirm_alive(world, rank, flow))
    rank.away_until = world.time + 1 + below(world, STANDBY if leaving else SWEEP)
    timeout = 0 if moved or leaving else invoke(network.arm, network.address)
    if rank.refused:
        timeout = min(timeout, REFUSED_FOR)
    rank.wake_at = min(wake_at, NEVER if timeout > FOREVER - SECOND else world.time + timeout)


@compiled
def _confirm_alive(world, rank, flow):
    """Stands in for the control channel. Gives when to look again."""
    lane, clock = view(StripedLane, flow.lane.address), clock_of(world, rank)
    if not world.confirms_alive or not lane.silent_since:
        return NEVER
    left = max(lane.silent_since, lane.confirmed_alive_at) + CONFIRM_AFTER - clock
    if left > 0:
        return world.time + left
    count(world, Count.LIVENESS_CONFIRMATIONS, 1)
    lane.confirmed_alive_at = clock
    return world.time
