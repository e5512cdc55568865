"""Decides which paths are up, moves a failed path's fragments to others, and takes it back.

Silence alone proves nothing, as the peer may be stopped or starved of CPU. A path has failed when
it stays silent while the peer keeps answering elsewhere, or when its endpoint breaks.

Each direction has its own endpoint, and only its sender can replace it. A rank that only receives
would never find its own dead, as nothing acknowledges an acknowledgement. So the answer to a probe
asks for an answer in turn.
"""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke
from bpcm_transport.native.system import FOREVER, MILLISECOND, SECOND
from bpcm_transport.network.forecast import forget_some
from bpcm_transport.network.layout import Ack, Path, StripedLane
from bpcm_transport.network.sending import (
    ACKNOWLEDGEMENT,
    PROBE,
    fragment_at,
    release,
    resend_orphans,
    transmit,
)

#: After this much silence the other paths are asked whether the peer is there, once a tick.
SUSPICION = 50 * MILLISECOND
TICK = 10 * MILLISECOND
STRIKES = 8
FIRST_PROBE_INTERVAL = 20 * MILLISECOND
LONGEST_PROBE_INTERVAL = 500 * MILLISECOND
#: TCP retries ever more rarely, so a new connection finds a repair sooner than an old one.
RECONNECT = 2 * SECOND
#: A path that fails again within STABLE rests twice as long as the time before.
FIRST_REST = 100 * MILLISECOND
LONGEST_REST = 30 * SECOND
STABLE = 20 * SECOND


@compiled
def note_answer(lane: StripedLane, path: Path, time: int) -> None:
    """A packet of ours has made the round trip."""
    lane.first_heard_at = lane.first_heard_at or time
    path.silent_since, path.strikes, lane.heard_at, lane.unanswered_since = time, 0, time, 0
    rested = time >= path.failed_at + path.rest or not lane.paths_up
    if not path.up and rested and not path.broken:
        lane.paths_up += not path.standby
        path.up = True


@compiled
def watch_paths(lane: StripedLane, time: int) -> int:
    """When to call again."""
    due, wants_word, any_up = time + FOREVER, lane.released < lane.sent, False
    for index in range(lane.path_count):
        path = lane.paths[index]
        if path.up and (path.broken or _has_struck_out(lane, path, time)):
            _fail(lane, index, time)
        if not path.up:
            due = min(due, _probe(lane, index, time))
            # Or an idle lane would never get the sign of life that a new connection waits for.
            wants_word |= _is_stale(path, time) and lane.heard_at <= path.connected_at
        any_up |= path.up != 0
        wants_word |= path.up != 0 and path.sent > path.landed
    if lane.has_orphans:
        resend_orphans(lane, time)
    lane.unanswered_since = (lane.unanswered_since or time) if wants_word or not any_up else 0
    lane.network.troubled[lane.peer] = due < time + FOREVER or wants_word
    return min(due, _query(lane, time)) if wants_word and any_up else due


@compiled
def _has_struck_out(lane: StripedLane, path: Path, time: int) -> bool:
    suspected_at = path.silent_since + SUSPICION
    counted_at = max(path.struck_at, suspected_at)
    if path.sent > path.landed and lane.heard_at > counted_at and time >= counted_at + TICK:
        path.strikes, path.struck_at = path.strikes + 1, time
    return path.strikes >= STRIKES or (path.sent > path.landed and lane.vouched_at > suspected_at)


@compiled
def _query(lane: StripedLane, time: int) -> int:
    """Ask for a sign of life on the idle paths, if a path or an acknowledgement is overdue."""
    oldest = lane.unanswered_since
    for index in range(lane.path_count):
        path = lane.paths[index]
        if path.up and path.sent > path.landed:
            oldest = min(oldest, path.silent_since)
    due = max(oldest + SUSPICION, lane.next_query_at)
    if time < due:
        return due
    for index in range(lane.path_count):
        path = lane.paths[index]
        # Sending is also how an endpoint is found to be broken.
        if path.up and (path.sent == path.landed or time >= path.next_probe_at):
            transmit(lane, index, ACKNOWLEDGEMENT, Ack.AWAITED, time)
            path.next_probe_at = time + LONGEST_PROBE_INTERVAL
    lane.next_query_at = time + TICK
    return lane.next_query_at


@compiled
def _fail(lane: StripedLane, index: int, time: int) -> None:
    path = lane.paths[index]
    flapping = path.failures and time < path.failed_at + path.rest + STABLE
    path.rest = min(2 * path.rest, LONGEST_REST) if flapping else FIRST_REST
    path.up, path.strikes, path.failed_at = False, 0, time
    path.next_probe_at, path.probe_interval = time + FIRST_PROBE_INTERVAL, FIRST_PROBE_INTERVAL
    path.failures += 1
    lane.paths_up -= not path.standby
    forget_some(path)
    disconnect(lane, index)
    release(lane)


@compiled
def disconnect(lane: StripedLane, index: int) -> None:
    path = lane.paths[index]
    if path.endpoint:
        invoke(path.rail.disconnect, path.rail.address, path.endpoint)
    path.endpoint, path.broken, path.landed = 0, False, path.sent
    path.forecast.free_at = 0
    for number in range(lane.released, lane.sent):
        fragment = fragment_at(lane, number)
        if fragment.path == index:
            fragment.path, lane.has_orphans = -1, True


@compiled
def _probe(lane: StripedLane, index: int, time: int) -> int:
    path = lane.paths[index]
    if path.broken:
        disconnect(lane, index)
    if time >= path.next_probe_at:
        # A peer that has never answered may just not need us yet; its kernel has accepted.
        if max(lane.heard_at, lane.vouched_at) > path.connected_at and _is_stale(path, time):
            disconnect(lane, index)
        if not path.endpoint:
            path.endpoint = invoke(path.rail.connect, path.rail.address, path.remote)
            path.connected_at = time
        transmit(lane, index, PROBE, Ack.AWAITED, time)
        path.probe_interval = min(
            max(2 * path.probe_interval, FIRST_PROBE_INTERVAL), LONGEST_PROBE_INTERVAL
        )
        path.next_probe_at = time + path.probe_interval
    return path.next_probe_at


@compiled
def _is_stale(path: Path, time: int) -> bool:
    """Whether a path that is down has had long enough to answer through its present endpoint."""
    return time - path.connected_at > RECONNECT and time >= path.failed_at + path.rest
