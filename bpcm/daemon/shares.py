"""Weighted max-min fair sharing of one rail's bandwidth between jobs, by pacing them.

The rail's capacity is not configured, so it has to be measured. One job is always left unpaced: the
congested job with the lowest rate for its weight. It takes whatever the others leave, which keeps
the rail full, so the sum of all rates is the capacity from which the others' shares are computed.
"""

import math
import statistics
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

#: A job that uses less than its share is assumed to want this multiple of its present rate.
HEADROOM = 1.15
#: The lowest rate limit, in bytes per second.
LEAST_RATE = 10_000.0
#: Another job takes over as the unpaced one only when it is this much further behind.
HYSTERESIS = 1.2
#: A probe lifts all limits for PROBE_SECONDS to measure the capacity again. It runs every
#: PROBE_EVERY seconds, or once the rail has not been full for PROBE_SOON seconds.
PROBE_SECONDS, PROBE_EVERY, PROBE_SOON = 0.8, 30.0, 2.0


class Demand(NamedTuple):
    weight: float
    #: The recent send rate, in bytes per second.
    rate: float
    #: The sender would go faster but for the network, or but for its rate limit.
    congested: bool = False
    rate_limited: bool = False

    @property
    def wanted(self) -> float:
        return math.inf if self.congested or self.rate_limited else self.rate * HEADROOM


def fair_share(total: float, weight: float, others: Iterable[tuple[float, float]]) -> float:
    """The share of a sender with unlimited demand. `others` are (weight, wanted rate) pairs."""
    smallest_first = sorted(others, key=lambda other: other[1] / other[0])
    weights = weight + sum(theirs for theirs, _ in smallest_first)
    for theirs, wanted in smallest_first:
        if wanted >= total * theirs / weights:
            break
        total, weights = total - wanted, weights - theirs
    return total * weight / weights


def divide(total: float, demands: Mapping[K, Demand]) -> dict[K, float]:
    """Returns each sender's rate limit. An idle sender gets one too, so that it can start."""
    active, limits = {key: demand for key, demand in demands.items() if demand.rate}, {}
    for key, own in demands.items():
        others = ((demand.weight, demand.wanted) for k, demand in active.items() if k != key)
        limits[key] = fair_share(total, own.weight, others)
    return limits


class RailShares:
    def __init__(self) -> None:
        self._totals: deque[float] = deque([0.0], maxlen=3)
        self._capacity = 0.0
        self._unpaced: Hashable = None
        self._probed_at = self._full_at = 0.0
        self._probing = False

    def limits(self, jobs: Mapping[K, Demand], now: float) -> dict[K, float]:
        """Returns the rate limits of the jobs that must be paced. Call it at regular intervals."""
        total = sum(job.rate for job in jobs.values())
        self._totals.append(total)
        # Ranks report at different times, so a single sum can overestimate the capacity.
        self._capacity = max(self._capacity, min(self._totals))
        active = {key: job for key, job in jobs.items() if job.rate}
        if len(active) < 2 or not any(job.congested for job in active.values()):
            self._probed_at, self._full_at, self._probing = now, now, False
            return {}
        if self._is_probing(total, now):
            return {}

        def weighted_rate(key: K) -> float:
            bias = HYSTERESIS if key == self._unpaced else 1
            return active[key].rate / active[key].weight / bias

        self._unpaced = min((key for key in active if active[key].congested), key=weighted_rate)
        shares = divide(statistics.median(self._totals), active)
        # The unpaced job's bottleneck may lie beyond this rail, where slowing the others would not
        # help it. So a job may also use the spare capacity, if that clearly exceeds its fair share.
        spare = divide(self._capacity, {k: Demand(d.weight, d.rate) for k, d in active.items()})
        fair = self._capacity / sum(job.weight for job in active.values())
        for key, job in active.items():
            if spare[key] > fair * job.weight * HEADROOM:
                shares[key] = max(shares[key], spare[key])
        return {key: max(shares[key], LEAST_RATE) for key in active if key != self._unpaced}

    def _is_probing(self, total: float, now: float) -> bool:
        if total >= 0.9 * self._capacity:
            self._full_at = now
        if self._probing and now >= self._probed_at + PROBE_SECONDS:
            self._capacity, self._probing = statistics.median(self._totals), False
            self._probed_at = self._full_at = now
        elif not self._probing and (
            now >= self._probed_at + PROBE_EVERY or now >= self._full_at + PROBE_SOON
        ):
            self._probing, self._probed_at = True, now
        return self._probing
