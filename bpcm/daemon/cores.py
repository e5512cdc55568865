"""Gives busy progress threads cores that trainers leave idle, near their NICs if there are any.

Threads share a core until it is full, so the number of cores follows the load. A thread spins only
on a core of its own, and only while it has the work for it.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

#: Parts of a core: what others may take of an idle one, a full one, and work that earns spinning.
IDLE, FULL, WORTH_SPINNING = 0.3, 0.7, 0.5
#: The kernel does some of a thread's work on its core, which must not drive it away again.
STILL_IDLE = 0.5


class Thread(NamedTuple):
    #: The cores that it takes: in all, and apart from spinning.
    load: float
    work: float
    allowed: Collection[int]
    near_its_nics: Collection[int]
    #: Where it was put before.
    core: int | None = None


class Placement(NamedTuple):
    #: None: it is left to the kernel.
    core: int | None = None
    spins: bool = False


def place(threads: Mapping[K, Thread], busy: Sequence[float], budget: int) -> dict[K, Placement]:
    """`busy` is how much of each core is in use, these threads' part included."""
    others = list(busy)
    for thread in threads.values():
        if thread.core is not None:
            others[thread.core] -= thread.load
    given: defaultdict[int, list[K]] = defaultdict(list)
    for key, thread in sorted(threads.items(), key=lambda item: -item[1].work):
        usable = [
            core
            for core in thread.allowed
            if core < len(others) and others[core] < (STILL_IDLE if core == thread.core else IDLE)
            if (
                sum(threads[other].work for other in given[core]) + thread.work <= FULL
                if core in given
                else len(given) < budget
            )
        ]
        if usable:
            far = set(usable).difference(thread.near_its_nics)
            best = min((c in far, c not in given, c != thread.core, others[c], c) for c in usable)
            given[best[-1]].append(key)
    placed = {
        key: Placement(core, len(keys) == 1 and threads[key].work >= WORTH_SPINNING)
        for core, keys in given.items()
        for key in keys
    }
    return {key: placed.get(key, Placement()) for key in threads}
