"""Measures each path's rate and queue, and picks the path that would deliver a fragment first.

The receiver does the timing, from the sender's time stamps. So a queue in the opposite direction,
which delays acknowledgements, does not make a path look slow.
"""

from bpcm_transport.lane import GRAIN
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.system import FOREVER, MICROSECOND, MILLISECOND
from bpcm_transport.network.layout import (
    FRAGMENT_HEAD_BYTES,
    LARGEST_FRAGMENT,
    ArrivalTiming,
    Packet,
    Path,
    StripedLane,
)
from bpcm_transport.network.pacing import pacing_delay

FIRST_RATE = 0.125  # 1 Gbit/s
#: A guessed rate counts as if it had been measured for this long.
FIRST_GUESS_WEIGHT = 2 * MILLISECOND
#: Smaller packets measure latency, not rate.
BULK_BYTES = 4096
#: The rate is that of about this much of the path's latest busy time.
AVERAGING_TIME = 30 * MILLISECOND
#: A fragment occupies its path for about this long, which bounds how unevenly the paths finish.
QUANTUM, SHORTEST_QUANTUM = 500 * MICROSECOND, 100 * MICROSECOND
SMALLEST_FRAGMENT = 8 * 1024
#: How far ahead a path is filled: enough to bridge a thread's being descheduled.
QUEUE_TIME = 2 * MILLISECOND
#: But what the kernel copies should still be in the cache when it is copied again.
CACHED_BYTES = 1024 * 1024
#: An acknowledgement that nobody waits for may take this long, as the peer's caller has left.
DELAYED_ACK_TIMEOUT = 20 * MILLISECOND
#: Latencies this close count as equal.
JITTER = 5 * MICROSECOND
#: Clocks may drift apart by one part in this many.
DRIFT = 2048


@compiled
def in_flight(path: Path) -> int:
    return path.sent_bytes - path.acked_bytes


@compiled
def fastest_path(lane: StripedLane, nbytes: int, avoided_rails: int, time: int) -> int:
    """Its index, or -1 if none is up."""
    best, best_finish, nearest = -1, 0, 2**62
    for index in range(lane.path_count):
        if lane.paths[index].up:
            nearest = min(nearest, lane.paths[index].estimate.base_delay)
    for index in range(lane.path_count):
        path = lane.paths[index]
        if path.up and not (path.standby and lane.paths_up):
            pause = pacing_delay(path.rail, nbytes >= BULK_BYTES, time)
            finish = max(path.estimate.drained_at - time, pause)
            if nbytes >= BULK_BYTES:
                finish += int(fragment_bytes(lane, path, nbytes) / path.estimate.rate)
            else:
                finish += int((nbytes + FRAGMENT_HEAD_BYTES) / path.estimate.rate)
                finish += max(path.estimate.base_delay - nearest - JITTER, 0)
            patience = (
                2 * QUEUE_TIME if path.ack_requested > path.acked_bytes else DELAYED_ACK_TIMEOUT
            )
            if in_flight(path) and time - path.silent_since > patience + finish:
                finish = time - path.silent_since  # it is late, and may be as late again
            if path.rail.bit & avoided_rails:
                finish += FOREVER
            if best < 0 or finish < best_finish:
                best, best_finish = index, finish
    return best


@compiled
def fragment_bytes(lane: StripedLane, path: Path, nbytes: int) -> int:
    if nbytes <= SMALLEST_FRAGMENT:
        return nbytes
    quantum, least = float(QUANTUM), LARGEST_FRAGMENT
    if lane.path_count > 1:
        # With little else on its way, a message is spread over all paths.
        spread = (nbytes + lane.undelivered_bytes) / total_rate(lane)
        quantum, least = max(min(quantum, spread), SHORTEST_QUANTUM), SMALLEST_FRAGMENT
    most = min(max(int(_rate(path) * quantum), least) // GRAIN * GRAIN, lane.largest_fragment)
    takes_the_rest = nbytes <= min(most + most // 2, lane.largest_fragment)
    return nbytes if takes_the_rest else most


@compiled
def total_rate(lane: StripedLane) -> float:
    total = 1e-9
    for index in range(lane.path_count):
        total += _rate(lane.paths[index]) * (lane.paths[index].up != 0)
    return total


@compiled
def _rate(path: Path) -> float:
    return min(path.estimate.rate, path.rail.limit or path.estimate.rate)


@compiled
def is_full(path: Path, time: int) -> bool:
    round_trip = max(
        path.estimate.base_delay + path.timing.base_delay, 0
    )  # the clocks' difference cancels
    queued = in_flight(path) - 2 * round_trip * path.estimate.rate
    if path.rail.kernel_copies and queued > CACHED_BYTES:
        return True
    return in_flight(path) > 0 and path.estimate.drained_at - time > QUEUE_TIME


@compiled
def note_sent(path: Path, nbytes: int, time: int) -> None:
    if not in_flight(path):
        path.silent_since = time
    if nbytes >= BULK_BYTES:
        path.estimate.last_bulk_send = time
    path.sent_bytes += nbytes
    path.estimate.drained_at = max(path.estimate.drained_at, time) + int(
        nbytes / path.estimate.rate
    )


@compiled
def note_arrival(timing: ArrivalTiming, packet: Packet, nbytes: int, time: int) -> None:
    base_delay = time - packet.sent_at
    if timing.last_arrival:
        base_delay = min(base_delay, timing.base_delay + (time - timing.last_arrival) // DRIFT)
    if nbytes >= BULK_BYTES:
        timing.timed_bytes += nbytes
        timing.timed_ns += time - max(timing.last_bulk_arrival, packet.sent_at + base_delay)
        timing.last_bulk_arrival = time
    timing.base_delay, timing.last_arrival = base_delay, time


@compiled
def note_ack(path: Path, packet: Packet) -> None:
    estimate = path.estimate
    elapsed = packet.timed_ns - estimate.timed_ns
    if elapsed > 0:
        fade = AVERAGING_TIME / (AVERAGING_TIME + elapsed)
        estimate.recent_bytes += packet.timed_bytes - estimate.timed_bytes
        estimate.recent_bytes *= fade
        estimate.recent_ns = (estimate.recent_ns + elapsed) * fade
        estimate.rate = max(estimate.recent_bytes, 1.0) / estimate.recent_ns
        estimate.timed_bytes, estimate.timed_ns = packet.timed_bytes, packet.timed_ns
    path.acked_bytes, estimate.base_delay = packet.acked_bytes, packet.base_delay
    estimate.drained_at = packet.acked_arrival + int(in_flight(path) / estimate.rate)


@compiled
def discount_history(path: Path) -> None:
    """Let the next packet raise the rate by up to twice, however much was measured before."""
    path.estimate.recent_bytes = SMALLEST_FRAGMENT
    path.estimate.recent_ns = SMALLEST_FRAGMENT / path.estimate.rate
