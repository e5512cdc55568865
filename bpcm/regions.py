"""The bytes that an array covers, and an index that finds the arrays that share some of them."""

import bisect
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")

#: Its first byte and the end of its last; and, if there are gaps between, an array that lies so.
#: That array is never read: its memory may be on a GPU.
Region = tuple[int, int, np.ndarray[Any, Any] | None]
#: An exact answer can take exponential time. Past this much work, two arrays count as overlapping.
_MOST_WORK = 100_000


def strided(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Region:
    """`strides` are in bytes."""
    if not all(shape):
        return address, address, None
    view = _array_at(address, shape, strides, itemsize)
    return *np.lib.array_utils.byte_bounds(view), None if view.flags.forc else view


def _array_at(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Any:
    face = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={"data": (address, True), **face}))


def overlap(a: Region, b: Region) -> bool:
    if max(a[0], b[0]) >= min(a[1], b[1]):
        return False
    if a[2] is None and b[2] is None:
        return True
    try:
        return np.shares_memory(_view(a), _view(b), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def covers(a: Region, b: Region) -> bool:
    """Whether all of b is known to lie in a."""
    if a[2] is None:
        return a[0] <= b[0] and b[1] <= a[1]
    return b[2] is not None and a[2].__array_interface__ == b[2].__array_interface__


def _view(region: Region) -> Any:
    start, end, view = region
    return _array_at(start, [end - start], [1], 1) if view is None else view


#: Its first byte, a serial number, the region and its owner.
Entry = tuple[int, int, Region, T]


class RegionIndex(Generic[T]):
    """Regions of like length are kept sorted together, so a search need look back only so far."""

    def __init__(self) -> None:
        #: By the bit length of the regions' lengths.
        self._levels: dict[int, list[Entry[T]]] = {}
        self._serials = itertools.count()

    def add(self, region: Region, owner: T) -> Entry[T]:
        entry = region[0], next(self._serials), region, owner
        bisect.insort(self._levels.setdefault(_level(region), []), entry)
        return entry

    def discard(self, entry: Entry[T]) -> None:
        entries = self._levels.get(level := _level(entry[2]), [])
        place = bisect.bisect_left(entries, entry[:2])
        if place < len(entries) and entries[place] is entry:
            del entries[place]
            if not entries:
                del self._levels[level]

    def overlapping(self, region: Region) -> list[Entry[T]]:
        found = []
        for level, entries in self._levels.items():
            place = bisect.bisect_left(entries, (region[1],)) - 1
            while place >= 0 and entries[place][0] > region[0] - (1 << level):
                if entries[place][2][1] > region[0] and overlap(entries[place][2], region):
                    found.append(entries[place])
                place -= 1
        return found


def _level(region: Region) -> int:
    return (region[1] - region[0]).bit_length()
