"""The tuner's search space: the settings that the cost model considers worth trying."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bpcm.plan.collectives import Collective
from bpcm.plan.cost import Workload
from bpcm.plan.program import Layout
from bpcm.tuning.choice import KIB, MIB, Tuned

SMALLEST_SEGMENT = 16 * KIB
WINDOWS = range(2, 257)
#: A candidate is skipped if its estimated overhead exceeds the best's by this fraction of the time.
TOLERANCE = 0.1
#: A lossy rail can cost more than it carries. One with less than this share may be left out.
MAX_SHARE_LEFT_OUT = 0.2
#: This many seconds' worth of data must be in flight to keep the rails busy.
ROUND_TRIP = 1e-3


def is_worth_tuning(collective: Collective, layout: Layout, nbytes: int) -> bool:
    """Tuning needs a collective that synchronises all ranks, and is large enough to time."""
    threshold = MIB if len(layout.nodes) > 1 else 4 * MIB
    large = nbytes * collective.most_blocks(layout.size) >= threshold
    return large and layout.size > 1 and not collective.rooted and collective.name != "message"


class Measurement(NamedTuple):
    seconds: float
    #: The slowest rail's share of a rank's bandwidth, as the maximum over ranks. 1 for one rail.
    slowest_rail: float = 1


@dataclass(frozen=True)
class Space:
    workload: Workload
    #: The size of a rank's largest buffer.
    nbytes: int
    #: The algorithms to try, best first by the cost model. Empty if the algorithm is fixed.
    algorithms: tuple[str, ...]
    #: 0 if a rule has fixed the segment size.
    largest_segment: int
    has_near_rails: bool

    def admits(self, tuned: Tuned) -> bool:
        segments = range(SMALLEST_SEGMENT, self.largest_segment + 1, KIB)
        return (
            tuned.algorithm in (None, *self.algorithms)
            and (not self.largest_segment or tuned.segment in segments)
            and tuned.window in WINDOWS
            and tuned.rails in ("all", "near", "fast")
        )

    def neighbours(self, best: Tuned, measurement: Measurement) -> list[Tuned]:
        """Returns the candidates that differ from `best` in one setting, most promising first."""
        limit = self._overhead(best, measurement) + TOLERANCE
        admitted = filter(self.admits, self._changes(best, measurement))
        return [each for each in admitted if self._overhead(each, measurement) <= limit]

    def _changes(self, best: Tuned, measurement: Measurement) -> Iterator[Tuned]:
        w = self.workload
        if w.nodes > 1:
            yield best._replace(rails="all")
            if self.has_near_rails:
                yield best._replace(rails="near")
            if measurement.slowest_rail < MAX_SHARE_LEFT_OUT:
                yield best._replace(rails="fast")
        most_slices = max(self.nbytes // w.size // best.segment, 1)
        window = min(best.window, most_slices)
        for factor in (1 / 4, 1 / 2, 4):
            if min(window, window * factor) < most_slices:
                yield best._replace(window=int(window * factor))
        for factor in (1 / 4, 4, 1 / 2, 2) if self.largest_segment else ():
            if min(best.segment, best.segment * factor) < self.nbytes / w.size:
                yield best._replace(segment=int(best.segment * factor) // KIB * KIB)
        yield from (best._replace(algorithm=name) for name in self.algorithms)

    def _overhead(self, tuned: Tuned, measurement: Measurement) -> float:
        """Estimates the fraction of the time lost to per-message overhead and a small window."""
        w, rate = self.workload, self.nbytes / measurement.seconds
        medium = w.local if w.nodes == 1 else w.network
        overhead = medium.overhead * self.nbytes / tuned.segment / measurement.seconds
        needed = min(rate * ROUND_TRIP, self.nbytes / w.size) if w.nodes > 1 else 0
        return overhead + max(needed / (tuned.window * tuned.segment) - 1, 0)
