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
    Packet,
    Path,
    Stopwatch,
    StripedLane,
)
from bpcm_transport.network.pacing import pause_of

FIRST_RATE = 0.125  # 1 Gbit/s
#: A guessed rate counts as if it had been measured for this long.
FIRST_GUESS_WEIGHT = 2 * MILLISECOND
#: Smaller packets measure latency, not rate.
TIMED_FROM = 4096
#: The rate is that of about this much of the path's latest busy time.
MEMORY = 30 * MILLISECOND
#: A fragment occupies its path for about this long, which bounds how unevenly the paths finish.
QUANTUM, SHORTEST_QUANTUM = 500 * MICROSECOND, 100 * MICROSECOND
SMALLEST_FRAGMENT = 8 * 1024
#: How far ahead a path is filled: enough to bridge a thread's being descheduled.
QUEUE = 2 * MILLISECOND
#: But what the kernel copies should still be in the cache when it is copied again.
CACHED_BYTES = 1024 * 1024
#: An acknowledgement that nobody waits for may take this long, as the peer's caller has left.
UNHURRIED = 20 * MILLISECOND
#: Latencies this close count as equal.
JITTER = 5 * MICROSECOND
#: Clocks may drift apart by one part in this many.
DRIFT = 2048


@compiled
def quickest_path(lane: StripedLane, nbytes: int, time: int) -> int:
    """Its index, or -1 if none is up."""
    best, best_finish, nearest = -1, 0, 2**62
    for index in range(lane.path_count):
        if lane.paths[index].up:
            nearest = min(nearest, lane.paths[index].forecast.skew)
    for index in range(lane.path_count):
        path = lane.paths[index]
        if path.up and not (path.standby and lane.paths_up):
            pause = pause_of(path.rail, nbytes >= TIMED_FROM, time)
            finish = max(path.forecast.free_at - time, pause)
            if nbytes >= TIMED_FROM:
                finish += int(fragment_bytes(lane, path, nbytes) / path.forecast.rate)
            else:
                finish += int((nbytes + FRAGMENT_HEAD_BYTES) / path.forecast.rate)
                finish += max(path.forecast.skew - nearest - JITTER, 0)
            patience = 2 * QUEUE if path.awaited > path.landed else UNHURRIED
            if path.sent > path.landed and time - path.silent_since > patience + finish:
                finish = time - path.silent_since  # it is late, and may be as late again
            if path.rail.bit & lane.shunned_rails:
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
        spread = (nbytes + lane.undelivered_bytes) / summed_rate(lane)
        quantum, least = max(min(quantum, spread), SHORTEST_QUANTUM), SMALLEST_FRAGMENT
    most = min(max(int(_rate(path) * quantum), least) // GRAIN * GRAIN, lane.largest_fragment)
    leaves_a_sliver = nbytes <= min(most + most // 2, lane.largest_fragment)
    return nbytes if leaves_a_sliver else most


@compiled
def summed_rate(lane: StripedLane) -> float:
    total = 1e-9
    for index in range(lane.path_count):
        total += _rate(lane.paths[index]) * (lane.paths[index].up != 0)
    return total


@compiled
def _rate(path: Path) -> float:
    return min(path.forecast.rate, path.rail.limit or path.forecast.rate)


@compiled
def is_full(path: Path, time: int) -> bool:
    round_trip = max(path.forecast.skew + path.stopwatch.skew, 0)  # the clocks' difference cancels
    queued = path.sent - path.landed - 2 * round_trip * path.forecast.rate
    if path.rail.copies and queued > CACHED_BYTES:
        return True
    return path.sent > path.landed and path.forecast.free_at - time > QUEUE


@compiled
def note_sent(path: Path, nbytes: int, time: int) -> None:
    if path.sent == path.landed:
        path.silent_since = time
    if nbytes >= TIMED_FROM:
        path.forecast.last_timed_send = time
    path.sent += nbytes
    path.forecast.free_at = max(path.forecast.free_at, time) + int(nbytes / path.forecast.rate)


@compiled
def note_arrival(watch: Stopwatch, packet: Packet, nbytes: int, time: int) -> None:
    skew = time - packet.sent_at
    if watch.last_arrival:
        skew = min(skew, watch.skew + (time - watch.last_arrival) // DRIFT)
    if nbytes >= TIMED_FROM:
        watch.timed_bytes += nbytes
        watch.timed_ns += time - max(watch.last_timed_arrival, packet.sent_at + skew)
        watch.last_timed_arrival = time
    watch.skew, watch.last_arrival = skew, time


@compiled
def note_landing(path: Path, packet: Packet) -> None:
    forecast = path.forecast
    elapsed = packet.timed_ns - forecast.timed_ns
    if elapsed > 0:
        fade = MEMORY / (MEMORY + elapsed)
        forecast.recent_bytes += packet.timed_bytes - forecast.timed_bytes
        forecast.recent_bytes *= fade
        forecast.recent_ns = (forecast.recent_ns + elapsed) * fade
        forecast.rate = max(forecast.recent_bytes, 1.0) / forecast.recent_ns
        forecast.timed_bytes, forecast.timed_ns = packet.timed_bytes, packet.timed_ns
    path.landed, forecast.skew = packet.landed, packet.skew
    forecast.free_at = packet.landed_at + int((path.sent - path.landed) / forecast.rate)


@compiled
def forget_some(path: Path) -> None:
    """Let the next packet raise the rate by up to twice, however much was measured before."""
    path.forecast.recent_bytes = SMALLEST_FRAGMENT
    path.forecast.recent_ns = SMALLEST_FRAGMENT / path.forecast.rate
