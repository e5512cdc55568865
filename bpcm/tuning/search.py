"""Looks for the quickest settings of one recurring operation, by trying them on real steps.

It sees only figures that all ranks have agreed on, so all ranks take the same turns.
"""

import statistics
from collections import Counter, deque
from collections.abc import Callable, Generator
from typing import NamedTuple

from bpcm.tuning.choice import Tuned
from bpcm.tuning.space import Evidence, Space

#: Steps in which the rails' rates settle.
WARM_UP = 6
MOST_STEPS, MOST_TRIALS, CONTESTS = 170, 10, 2
#: A candidate wins a trial if it is this much quicker; one this much slower is not tried again.
MARGIN, HOPELESS = 0.98, 1.4
#: Noise must never cost a job a rail.
RAIL_MARGIN = 0.85
#: Trials won, less trials lost.
LEAD_TO_WIN, LEAD_TO_LOSE = 4, -2
#: Agreeing on the times of a quicker operation would cost more than tuning could gain.
QUICKEST = 500e-6
#: Once settled it measures this rarely. A lasting change by this factor starts the search again.
WATCH_EVERY, CHANGE = 50, 1.25


class Turn(NamedTuple):
    settings: Tuned
    #: How many steps to take with them; the last is measured.
    steps: int = 1


Search = Generator[Turn, Evidence, None]


def search(
    space: Space, best: Tuned, usual: float | None, settle: Callable[[Tuned, float], None]
) -> Search:
    """`usual` is the seconds that `best` took in an earlier job, if one has found it."""
    evidence = yield Turn(best, WARM_UP)
    while True:
        if evidence.seconds < QUICKEST or (
            usual and (yield from _still_holds(best, usual, evidence))
        ):
            evidence = yield Turn(best, WATCH_EVERY)
            continue
        recent = deque([evidence.seconds], maxlen=5)
        for _ in range(2):
            recent.append((evidence := (yield Turn(best))).seconds)
        # Noise can make a good candidate lose, so one that was close gets a second contest.
        contests, steps = Counter({best: CONTESTS}), 0
        while steps < MOST_STEPS:
            evidence = evidence._replace(seconds=statistics.median(recent))
            candidate = min(
                space.neighbours(best, evidence), key=contests.__getitem__, default=best
            )
            if contests[candidate] >= CONTESTS:
                break
            times, has_won = yield from _contest(candidate, best, recent)
            is_close = min(times) < statistics.median(recent)
            contests[candidate] += 1 if is_close and not has_won else CONTESTS
            steps += 2 * len(times)
            if has_won:
                best, recent = candidate, deque(times, maxlen=5)
        settle(best, usual := statistics.median(recent))
        evidence = yield Turn(best, WATCH_EVERY)


def _contest(
    candidate: Tuned, best: Tuned, recent: deque[float]
) -> Generator[Turn, Evidence, tuple[list[float], bool]]:
    """The candidate's times, and whether it wins. The two take turns, so a slow spell hits both."""
    times: list[float] = []
    lead = 0
    margin = RAIL_MARGIN if candidate.rails == "fast" != best.rails else MARGIN
    while len(times) < MOST_TRIALS and LEAD_TO_LOSE < lead < LEAD_TO_WIN:
        times.append((yield Turn(candidate)).seconds)
        if min(times) > HOPELESS * statistics.median(recent):
            return times, False
        recent.append((yield Turn(best)).seconds)
        lead += 1 if times[-1] < margin * recent[-1] else -1
    return times, lead > 2


def _still_holds(best: Tuned, usual: float, evidence: Evidence) -> Generator[Turn, Evidence, bool]:
    # A rail that is left out may have recovered, which nothing else would show.
    if best.rails == "fast" and (yield Turn(best._replace(rails="all"))).seconds < evidence.seconds:
        return False
    for _ in range(3):
        if usual / CHANGE < evidence.seconds < usual * CHANGE:
            return True
        evidence = yield Turn(best)
    return False
