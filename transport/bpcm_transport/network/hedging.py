"""Sends a fragment again on a path with nothing to do, if its own path is holding it up.

No forecast foresees a policer running out of tokens, or a lost packet. The receiver takes whichever
copy comes first.
"""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.system import FOREVER, MICROSECOND
from bpcm_transport.network.layout import Ack, Fragment, Path, Sent, StripedLane
from bpcm_transport.network.pacing import charge, pacing_delay
from bpcm_transport.network.receiving import ACK_DELAY
from bpcm_transport.network.scheduler import (
    BULK_BYTES,
    QUANTUM,
    QUEUE_TIME,
    fastest_path,
    in_flight,
)
from bpcm_transport.network.sending import ACKNOWLEDGEMENT, fragment_at, transmit

#: A fragment is late after this much more than was forecast.
LATE = 1000 * MICROSECOND
INTERVAL = 250 * MICROSECOND


@compiled
def hedge(lane: StripedLane, time: int) -> int:
    """When to call again."""
    if lane.paths_up < 2 or lane.acknowledged == lane.sent:
        return time + FOREVER
    # Only of the first is it known that the peer lacks it, as acknowledgements queue too.
    first = fragment_at(lane, lane.acknowledged)
    if first.path < 0 or first.resent:
        return time + FOREVER
    if time < lane.next_hedge_at:
        return lane.next_hedge_at
    slow, due = first.path, _due(lane.paths[first.path], first)
    if first.nbytes < BULK_BYTES:
        due += ACK_DELAY
    if lane.paths[slow].acked_bytes >= first.end_offset:
        return time + FOREVER
    lane.next_hedge_at = time + INTERVAL
    is_far_off = first.nbytes >= BULK_BYTES and due > time + 2 * QUEUE_TIME
    if lane.acked_arrival > due + LATE or is_far_off:
        _duplicate_from(lane, slow, time)
    elif time > due + LATE:
        index = fastest_path(lane, 0, first.avoided_rails, time)
        if not in_flight(lane.paths[index]):
            # Does the peer still lack it?
            transmit(lane, index, ACKNOWLEDGEMENT, Ack.IMMEDIATE, time)
    # Where the peer is silent on all paths, looking ever more rarely lets the thread sleep.
    return max(due + LATE, time + INTERVAL + (time - lane.heard_at) // 4)


@compiled
def _duplicate_from(lane: StripedLane, slow: int, time: int) -> None:
    path = lane.paths[slow]
    path.ack_requested = path.sent_bytes  # so that it counts as late, and gets no more
    for number in range(lane.acknowledged, lane.sent):
        fragment = fragment_at(lane, number)
        if fragment.path != slow or fragment.resent:
            continue
        index = fastest_path(lane, fragment.nbytes, fragment.avoided_rails, time)
        other = lane.paths[index]
        # Only one copy's use of the payload can be kept track of.
        if index == slow or (fragment.outcome >= Sent.BY_REFERENCE and path.rail.pending_requests):
            return
        if other.rail.bit & fragment.avoided_rails or pacing_delay(other.rail, True, time):
            return
        if other.estimate.drained_at > time + QUANTUM:
            return
        fragment.resent = True
        transmit(lane, index, number, Ack.IMMEDIATE, time)
        charge(other, fragment.nbytes, time)


@compiled
def _due(path: Path, fragment: Fragment) -> int:
    return path.estimate.drained_at - int(
        (path.sent_bytes - fragment.end_offset) / path.estimate.rate
    )
