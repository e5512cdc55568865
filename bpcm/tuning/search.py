"""Hill-climbs to the fastest settings of one recurring operation, by timing real training steps.

`search` is a generator: it yields the next settings to run, and is sent their measured time. All
ranks are sent the same times, so they all switch settings together.
"""

import statistics
from collections import Counter, deque
from collections.abc import Callable, Generator
from typing import NamedTuple

from bpcm.tuning.choice import Tuned
from bpcm.tuning.space import Measurement, Space

#: Steps to run before measuring, while the rails' bandwidth estimates converge.
WARM_UP = 6
#: Limits on the steps of a search, the rounds of a comparison, and a candidate's comparisons.
MAX_STEPS, MAX_ROUNDS, MAX_COMPARISONS = 170, 10, 2
#: Ratios to the best time. Below MARGIN a candidate wins a round; above HOPELESS it is dropped.
MARGIN, HOPELESS = 0.98, 1.4
#: The margin for leaving out a rail is wider, so that noise cannot cause that.
RAIL_MARGIN = 0.85
#: A comparison ends early when rounds won minus rounds lost reaches one of these.
LEAD_TO_WIN, LEAD_TO_LOSE = 4, -2
#: For a shorter operation, agreeing on its time would cost more than tuning could gain.
MIN_SECONDS = 500e-6
#: After a search, every 50th step is measured. A lasting change by the factor restarts the search.
WATCH_EVERY, CHANGE = 50, 1.25


class Experiment(NamedTuple):
    settings: Tuned
    #: How many steps to run with these settings. Only the last is measured.
    steps: int = 1


def search(
    space: Space, best: Tuned, usual: float | None, settle: Callable[[Tuned, float], None]
) -> Generator[Experiment, Measurement, None]:
    """`usual` is `best`'s time in an earlier job, if any. `settle` gets each search's result."""
    measurement = yield Experiment(best, WARM_UP)
    while True:
        is_short = measurement.seconds < MIN_SECONDS
        if is_short or (usual and (yield from _is_unchanged(best, usual, measurement))):
            measurement = yield Experiment(best, WATCH_EVERY)
            continue
        recent = deque([measurement.seconds], maxlen=5)
        for _ in range(2):
            recent.append((measurement := (yield Experiment(best))).seconds)
        # Noise can make a good candidate lose, so one that was close is compared a second time.
        comparisons, steps = Counter({best: MAX_COMPARISONS}), 0
        while steps < MAX_STEPS:
            measurement = measurement._replace(seconds=statistics.median(recent))
            neighbours = space.neighbours(best, measurement)
            candidate = min(neighbours, key=comparisons.__getitem__, default=best)
            if comparisons[candidate] >= MAX_COMPARISONS:
                break
            times, has_won = yield from _compare(candidate, best, recent)
            is_close = min(times) < statistics.median(recent)
            comparisons[candidate] += 1 if is_close and not has_won else MAX_COMPARISONS
            steps += 2 * len(times)
            if has_won:
                best, recent = candidate, deque(times, maxlen=5)
        settle(best, usual := statistics.median(recent))
        measurement = yield Experiment(best, WATCH_EVERY)


def _compare(
    candidate: Tuned, best: Tuned, recent: deque[float]
) -> Generator[Experiment, Measurement, tuple[list[float], bool]]:
    """Returns the candidate's times and whether it won. Alternating exposes both to any noise."""
    times: list[float] = []
    lead = 0
    margin = RAIL_MARGIN if candidate.rails == "fast" != best.rails else MARGIN
    while len(times) < MAX_ROUNDS and LEAD_TO_LOSE < lead < LEAD_TO_WIN:
        times.append((yield Experiment(candidate)).seconds)
        if min(times) > HOPELESS * statistics.median(recent):
            return times, False
        recent.append((yield Experiment(best)).seconds)
        lead += 1 if times[-1] < margin * recent[-1] else -1
    return times, lead > 2


def _is_unchanged(
    best: Tuned, usual: float, measurement: Measurement
) -> Generator[Experiment, Measurement, bool]:
    # A rail that was left out may have recovered, and only using it can show that.
    with_all_rails = Experiment(best._replace(rails="all"))
    if best.rails == "fast" and (yield with_all_rails).seconds < measurement.seconds:
        return False
    for _ in range(3):
        if usual / CHANGE < measurement.seconds < usual * CHANGE:
            return True
        measurement = yield Experiment(best)
    return False
