"""Works out the rate that each rank may send at on one rail.

Nobody declares the rail's capacity, so one job is always left unpaced: the one that the network
holds back the most for its weight. It takes up whatever the others leave, which keeps the rail
full, so their sum is the capacity that the others' shares are cut from.
"""

import math
import statistics
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

#: A job that uses less than its share has room to grow by this much at once.
HEADROOM = 1.15
#: Nobody is held to fewer bytes a second.
LEAST_RATE = 10_000.0
#: Another job takes over as the unpaced one only when it is this much further behind.
HYSTERESIS = 1.2
#: Now and then nobody is paced, to see what the rail carries; sooner if it seems not to be full.
PROBE_SECONDS, PROBE_EVERY, PROBE_SOON = 0.8, 30.0, 2.0


class Demand(NamedTuple):
    weight: float
    #: Bytes a second, lately.
    rate: float
    #: What holds it back, if anything does.
    by_network: bool = False
    by_limit: bool = False

    @property
    def wanted(self) -> float:
        return math.inf if self.by_network or self.by_limit else self.rate * HEADROOM


def portion(total: float, weight: float, others: Iterable[tuple[float, float]]) -> float:
    """What one gets who would take it all, beside others with a weight and a wanted amount."""
    modest_first = sorted(others, key=lambda other: other[1] / other[0])
    weights = weight + sum(theirs for theirs, _ in modest_first)
    for theirs, wanted in modest_first:
        if wanted >= total * theirs / weights:
            break
        total, weights = total - wanted, weights - theirs
    return total * weight / weights


def divide(total: float, demands: Mapping[K, Demand]) -> dict[K, float]:
    """Each one's limit. An idle one is given its share too, so that it can start."""
    active = {key: demand for key, demand in demands.items() if demand.rate}
    return {
        key: portion(
            total, own.weight, ((d.weight, d.wanted) for k, d in active.items() if k != key)
        )
        for key, own in demands.items()
    }


class RailShares:
    def __init__(self) -> None:
        self._totals: deque[float] = deque([0.0], maxlen=3)
        self._capacity = 0.0
        self._unpaced: Hashable = None
        self._probed_at = self._full_at = 0.0
        self._probing = False

    def limits(self, jobs: Mapping[K, Demand], now: float) -> dict[K, float]:
        """For the jobs that need one. Call it at even intervals."""
        total = sum(job.rate for job in jobs.values())
        self._totals.append(total)
        # Reports are not in step, so a single sum can count the same moment twice.
        self._capacity = max(self._capacity, min(self._totals))
        active = {key: job for key, job in jobs.items() if job.rate}
        if len(active) < 2 or not any(job.by_network for job in active.values()):
            self._probed_at, self._full_at, self._probing = now, now, False
            return {}
        if self._is_probing(total, now):
            return {}

        def behind(key: K) -> float:
            return (
                active[key].rate / active[key].weight / (HYSTERESIS if key == self._unpaced else 1)
            )

        self._unpaced = min((key for key in active if active[key].by_network), key=behind)
        shares = divide(statistics.median(self._totals), active)
        # The unpaced job may be held back further on, where no share of this rail would help it.
        spare = divide(self._capacity, {k: Demand(d.weight, d.rate) for k, d in active.items()})
        fair = self._capacity / sum(job.weight for job in active.values())
        return {
            key: max(
                shares[key], spare[key] * (spare[key] > fair * job.weight * HEADROOM), LEAST_RATE
            )
            for key, job in active.items()
            if key != self._unpaced
        }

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
