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
from bpcm_transport.network.layout import Ack, Path, StripedLane
from bpcm_transport.network.scheduler import discount_history, in_flight
from bpcm_transport.network.sending import (
    ACKNOWLEDGEMENT,
    PROBE,
    fragment_at,
    release,
    resend_unassigned,
    transmit,
)

#: After this much silence the other paths are asked whether the peer is there, once a tick.
SUSPECT_AFTER = 50 * MILLISECOND
TICK = 10 * MILLISECOND
MOST_MISSED_ACKS = 8
FIRST_PROBE_INTERVAL = 20 * MILLISECOND
LONGEST_PROBE_INTERVAL = 500 * MILLISECOND
#: TCP retries ever more rarely, so a new connection finds a repair sooner than an old one.
RECONNECT = 2 * SECOND
#: A path that fails again within STABLE rests twice as long as the time before.
FIRST_HOLD_DOWN = 100 * MILLISECOND
LONGEST_HOLD_DOWN = 30 * SECOND
STABLE = 20 * SECOND


@compiled
def note_round_trip(lane: StripedLane, path: Path, time: int) -> None:
    """A packet of ours has made the round trip."""
    lane.first_heard_at = lane.first_heard_at or time
    path.silent_since, path.missed_acks, lane.heard_at, lane.silent_since = time, 0, time, 0
    may_return = time >= path.failed_at + path.hold_down or not lane.paths_up
    if not path.up and may_return and not path.broken:
        lane.paths_up += not path.standby
        path.up = True


@compiled
def check_paths(lane: StripedLane, time: int) -> int:
    """When to call again."""
    due, needs_ack, any_up = time + FOREVER, lane.released < lane.sent, False
    for index in range(lane.path_count):
        path = lane.paths[index]
        if path.up and (path.broken or _has_timed_out(lane, path, time)):
            _fail(lane, index, time)
        if not path.up:
            due = min(due, _probe(lane, index, time))
            # Or an idle lane would never get the sign of life that a new connection waits for.
            needs_ack |= _is_stale(path, time) and lane.heard_at <= path.connected_at
        any_up |= path.up != 0
        needs_ack |= path.up != 0 and in_flight(path) > 0
    if lane.needs_resend:
        resend_unassigned(lane, time)
    lane.silent_since = (lane.silent_since or time) if needs_ack or not any_up else 0
    lane.network.troubled[lane.peer] = due < time + FOREVER or needs_ack
    return min(due, _send_keepalives(lane, time)) if needs_ack and any_up else due


@compiled
def _has_timed_out(lane: StripedLane, path: Path, time: int) -> bool:
    suspected_at = path.silent_since + SUSPECT_AFTER
    counted_at = max(path.missed_at, suspected_at)
    if in_flight(path) and lane.heard_at > counted_at and time >= counted_at + TICK:
        path.missed_acks, path.missed_at = path.missed_acks + 1, time
    return path.missed_acks >= MOST_MISSED_ACKS or (
        in_flight(path) > 0 and lane.confirmed_alive_at > suspected_at
    )


@compiled
def _send_keepalives(lane: StripedLane, time: int) -> int:
    """Ask for a sign of life on the idle paths, if a path or an acknowledgement is overdue."""
    oldest = lane.silent_since
    for index in range(lane.path_count):
        path = lane.paths[index]
        if path.up and in_flight(path):
            oldest = min(oldest, path.silent_since)
    due = max(oldest + SUSPECT_AFTER, lane.next_keepalive_at)
    if time < due:
        return due
    for index in range(lane.path_count):
        path = lane.paths[index]
        # Sending is also how an endpoint is found to be broken.
        if path.up and (not in_flight(path) or time >= path.next_probe_at):
            transmit(lane, index, ACKNOWLEDGEMENT, Ack.IMMEDIATE, time)
            path.next_probe_at = time + LONGEST_PROBE_INTERVAL
    lane.next_keepalive_at = time + TICK
    return lane.next_keepalive_at


@compiled
def _fail(lane: StripedLane, index: int, time: int) -> None:
    path = lane.paths[index]
    flapping = path.failures and time < path.failed_at + path.hold_down + STABLE
    path.hold_down = min(2 * path.hold_down, LONGEST_HOLD_DOWN) if flapping else FIRST_HOLD_DOWN
    path.up, path.missed_acks, path.failed_at = False, 0, time
    path.next_probe_at, path.probe_interval = time + FIRST_PROBE_INTERVAL, FIRST_PROBE_INTERVAL
    path.failures += 1
    lane.paths_up -= not path.standby
    discount_history(path)
    disconnect(lane, index)
    release(lane)


@compiled
def disconnect(lane: StripedLane, index: int) -> None:
    path = lane.paths[index]
    if path.endpoint:
        invoke(path.rail.disconnect, path.rail.address, path.endpoint)
    path.endpoint, path.broken, path.acked_bytes = 0, False, path.sent_bytes
    path.estimate.drained_at = 0
    for number in range(lane.released, lane.sent):
        fragment = fragment_at(lane, number)
        if fragment.path == index:
            fragment.path, lane.needs_resend = -1, True


@compiled
def _probe(lane: StripedLane, index: int, time: int) -> int:
    path = lane.paths[index]
    if path.broken:
        disconnect(lane, index)
    if time >= path.next_probe_at:
        # A peer that has never answered may just not need us yet; its kernel has accepted.
        if max(lane.heard_at, lane.confirmed_alive_at) > path.connected_at and _is_stale(
            path, time
        ):
            disconnect(lane, index)
        if not path.endpoint:
            path.endpoint = invoke(path.rail.connect, path.rail.address, path.remote)
            path.connected_at = time
        transmit(lane, index, PROBE, Ack.IMMEDIATE, time)
        path.probe_interval = min(
            max(2 * path.probe_interval, FIRST_PROBE_INTERVAL), LONGEST_PROBE_INTERVAL
        )
        path.next_probe_at = time + path.probe_interval
    return path.next_probe_at


@compiled
def _is_stale(path: Path, time: int) -> bool:
    """Whether a path that is down has had long enough to answer through its present endpoint."""
    return time - path.connected_at > RECONNECT and time >= path.failed_at + path.hold_down
