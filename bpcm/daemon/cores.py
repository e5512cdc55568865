"""Pins busy progress threads to cores that trainers leave idle, preferably near their NICs.

Threads share a core until it is full, so the number of cores follows the load. A thread may
busy-poll (spin) only if it has a core to itself, and enough work to justify that.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

#: Fractions of a core. It is idle while other processes use less than IDLE, and full when its
#: progress threads' work adds up to FULL. A thread needs WORTH_SPINNING of work to spin.
IDLE, FULL, WORTH_SPINNING = 0.3, 0.7, 0.5
#: Replaces IDLE for a thread's present core, where its own softirqs look like others' load.
STILL_IDLE = 0.5


class Thread(NamedTuple):
    #: CPU use in cores: `load` includes the time spent spinning, and `work` does not.
    load: float
    work: float
    allowed: Collection[int]
    near_its_nics: Collection[int]
    #: The core that the thread is pinned to now.
    core: int | None = None


class Placement(NamedTuple):
    #: None leaves the thread unpinned.
    core: int | None = None
    spins: bool = False


def place(threads: Mapping[K, Thread], busy: Sequence[float], budget: int) -> dict[K, Placement]:
    """`busy` is each core's utilization, with these threads. At most `budget` cores are used."""
    others = list(busy)
    for thread in threads.values():
        if thread.core is not None:
            others[thread.core] -= thread.load
    assigned: defaultdict[int, list[K]] = defaultdict(list)
    for key, thread in sorted(threads.items(), key=lambda item: -item[1].work):
        idle = [
            core
            for core in thread.allowed
            if core < len(others) and others[core] < (STILL_IDLE if core == thread.core else IDLE)
        ]
        work = {core: sum(threads[k].work for k in keys) for core, keys in assigned.items()}
        may_add_core = len(assigned) < budget
        usable = [c for c in idle if (work[c] + thread.work <= FULL if c in work else may_add_core)]
        if usable:
            far = set(usable).difference(thread.near_its_nics)
            # Prefer a core near the NICs, then one in use, the present one, and the idlest.
            best = min((c in far, c not in work, c != thread.core, others[c], c) for c in usable)
            assigned[best[-1]].append(key)
    placed = {
        key: Placement(core, len(keys) == 1 and threads[key].work >= WORTH_SPINNING)
        for core, keys in assigned.items()
        for key in keys
    }
    return {key: placed.get(key, Placement()) for key in threads}
