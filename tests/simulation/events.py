"""The queue of what will happen to packets, earliest first."""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import move_bytes
from bpcm_transport.native.structs import size_of
from tests.simulation.layout import NEVER, Event, Violation, demand

MOST_EVENTS = 2**17


@compiled
def schedule(world, time, parcel):
    demand(world, world.event_count < MOST_EVENTS - 1, Violation.LANES_NEVER_QUIET)
    place = min(world.event_count, MOST_EVENTS - 1)
    world.event_count, world.serial = place + 1, world.serial + 1
    while place and world.events[(place - 1) // 2].time > time:
        _move(world, place, (place - 1) // 2)
        place = (place - 1) // 2
    event = world.events[place]
    event.time, event.serial, event.parcel = time, world.serial, parcel


@compiled
def next_event_at(world):
    return world.events[0].time if world.event_count else NEVER


@compiled
def take_event(world):
    world.event_count -= 1
    parcel, last, place = world.events[0].parcel, world.event_count, 0
    while 2 * place + 1 < last:
        child = 2 * place + 1
        child += child + 1 < last and _precedes(world.events[child + 1], world.events[child])
        if _precedes(world.events[last], world.events[child]):
            break
        _move(world, place, child)
        place = child
    _move(world, place, last)
    return parcel


@compiled
def _precedes(one, other):
    return one.time < other.time or (one.time == other.time and one.serial < other.serial)


@compiled
def _move(world, to, source):
    move_bytes(world.events[to].address, world.events[source].address, size_of(Event))
