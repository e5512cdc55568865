"""The settings that are worth trying for one operation, by the cost model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bpcm.plan.collectives import Collective
from bpcm.plan.cost import Workload
from bpcm.plan.program import Layout
from bpcm.tuning.choice import KIB, MIB, Tuned

SMALLEST_SEGMENT = 16 * KIB
WINDOWS = range(2, 257)
#: Nothing is tried that is expected to be slower than this, as a part of the time measured.
TOLERANCE = 0.1
#: Leaving a rail out can pay by more than it carries, if it loses packets.
MOST_RATE_LEFT_OUT = 0.2
#: Data for this long must be in flight, to keep the rails busy.
ROUND_TRIP = 1e-3


def is_worth_tuning(collective: Collective, layout: Layout, nbytes: int) -> bool:
    """Only where each rank hears from all, and the operation takes far longer than timing it."""
    large = nbytes * collective.most_blocks(layout.size) >= (
        MIB if len(layout.nodes) > 1 else 4 * MIB
    )
    return large and layout.size > 1 and not collective.rooted and collective.name != "message"


class Evidence(NamedTuple):
    seconds: float
    #: The most that any rank's slowest rail carries of its sum; 1 with a single rail.
    slowest_rail: float = 1


@dataclass(frozen=True)
class Space:
    workload: Workload
    #: What a rank sends in all.
    nbytes: int
    #: Those that may be chosen, quickest first by the model; none if there is no choice.
    algorithms: tuple[str, ...]
    #: 0 if a rule has fixed it.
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

    def neighbours(self, best: Tuned, evidence: Evidence) -> list[Tuned]:
        """The most promising first."""
        return [
            each
            for each in self._changes(best, evidence)
            if self.admits(each)
            and self._extra(each, evidence) <= self._extra(best, evidence) + TOLERANCE
        ]

    def _changes(self, best: Tuned, evidence: Evidence) -> Iterator[Tuned]:
        assert best.segment
        assert best.window
        w = self.workload
        if w.nodes > 1:
            yield best._replace(rails="all")
            if self.has_near_rails:
                yield best._replace(rails="near")
            if evidence.slowest_rail < MOST_RATE_LEFT_OUT:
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

    def _extra(self, tuned: Tuned, evidence: Evidence) -> float:
        """The part of the time that goes on messages' overhead and on an empty pipeline."""
        assert tuned.segment
        assert tuned.window
        w, rate = self.workload, self.nbytes / evidence.seconds
        medium = w.local if w.nodes == 1 else w.network
        overhead = medium.overhead * self.nbytes / tuned.segment / evidence.seconds
        needed = min(rate * ROUND_TRIP, self.nbytes / w.size) if w.nodes > 1 else 0
        return overhead + max(needed / (tuned.window * tuned.segment) - 1, 0)
