"""Address ranges of arrays, and an index that finds the ones that overlap a given array.

The index keeps intervals of addresses. The columns of a matrix all span nearly the same interval,
so they are grouped in a `_Matrix`, which indexes them by their offset within a row instead.
"""

import bisect
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")

#: (start address, end address, view). The view is None for a contiguous array. Otherwise it is an
#: array with the same address and strides, which is never read, as the memory may be on a GPU.
Region = tuple[int, int, np.ndarray[Any, Any] | None]
#: An exact overlap test can take exponential time. Past this effort, arrays count as overlapping.
_MOST_WORK = 100_000


def strided(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Region:
    """`strides` are in bytes."""
    if not all(shape):
        return address, address, None
    view = _array_at(address, shape, strides, itemsize)
    return *np.lib.array_utils.byte_bounds(view), None if view.flags.forc else view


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
    """Returns whether every byte of `b` is in `a`. For a strided `a`, False may mean unknown."""
    if a[2] is None:
        return a[0] <= b[0] and b[1] <= a[1]
    return b[2] is not None and a[2].__array_interface__ == b[2].__array_interface__


def _array_at(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Any:
    layout = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={"data": (address, True), **layout}))


def _view(region: Region) -> Any:
    start, end, view = region
    return _array_at(start, [end - start], [1], 1) if view is None else view


def _as_columns(region: Region) -> tuple[int, int, int] | None:
    """For some columns of a matrix, returns the row stride and their byte range within a row."""
    start, end, view = region
    if view is None:
        return None
    row, rows = max(
        (abs(step), n) for step, n in zip(view.strides, view.shape, strict=True) if n > 1
    )
    width = end - start - row * (rows - 1)
    return (row, start % row, start % row + width) if width < row else None


#: (start, serial number to break ties, end, item)
_Interval = tuple[int, int, int, Any]


class _Intervals:
    """Keeps a sorted list for each power of two in length, which bounds a search's look-back."""

    def __init__(self) -> None:
        #: The key is the bit length of the intervals' lengths.
        self.levels: dict[int, list[_Interval]] = {}
        self._serials = itertools.count()

    def add(self, start: int, end: int, item: Any) -> _Interval:
        interval = start, next(self._serials), end, item
        bisect.insort(self.levels.setdefault((end - start).bit_length(), []), interval)
        return interval

    def remove(self, interval: _Interval) -> None:
        intervals = self.levels[level := (interval[2] - interval[0]).bit_length()]
        del intervals[bisect.bisect_left(intervals, interval[:2])]
        if not intervals:
            del self.levels[level]

    def overlapping(self, start: int, end: int) -> list[Any]:
        found = []
        for level, intervals in self.levels.items():
            place = bisect.bisect_left(intervals, (end,)) - 1
            while place >= 0 and intervals[place][0] > start - (1 << level):
                if intervals[place][2] > start:
                    found.append(intervals[place][3])
                place -= 1
        return found


class _Matrix(_Intervals):
    """The regions with one row stride and similar addresses, indexed by their offset in a row."""

    def __init__(self, key: tuple[int, int, int], parent: _Intervals) -> None:
        super().__init__()
        self.key, self.row, self._parent = key, key[0], parent
        #: The addresses that the regions span, as an interval in `parent`.
        self.bounds: _Interval | None = None

    def extend_bounds(self, start: int, end: int) -> None:
        if self.bounds:
            self._parent.remove(self.bounds)
            start, end = min(start, self.bounds[0]), max(end, self.bounds[2])
        self.bounds = self._parent.add(start, end, self)

    def near(self, region: Region) -> list[Any]:
        row, first, last = _as_columns(region) or (0, 0, 0)
        if row != self.row:
            return self.overlapping(0, 2 * self.row)
        # Offsets are addresses modulo the stride, so a range may wrap around the end of a row.
        shifted = (self.overlapping(first + shift, last + shift) for shift in (-row, 0, row))
        return [*dict.fromkeys(itertools.chain(*shifted))]


class Entry(Generic[T]):
    __slots__ = ("interval", "owner", "region", "table")

    def __init__(self, region: Region, owner: T, table: _Intervals, start: int, end: int) -> None:
        self.region, self.owner, self.table = region, owner, table
        self.interval: _Interval | None = table.add(start, end, self)


class RegionIndex(Generic[T]):
    def __init__(self) -> None:
        #: Holds entries and matrices, by their addresses.
        self._bounds = _Intervals()
        self._matrices: dict[tuple[int, int, int], _Matrix] = {}

    def add(self, region: Region, owner: T) -> Entry[T]:
        start, end, _ = region
        if not (columns := _as_columns(region)):
            return Entry(region, owner, self._bounds, start, end)
        level = (end - start).bit_length()
        key = columns[0], level, start >> level
        if not (matrix := self._matrices.get(key)):
            matrix = self._matrices[key] = _Matrix(key, self._bounds)
        matrix.extend_bounds(start, end)
        return Entry(region, owner, matrix, *columns[1:])

    def discard(self, entry: Entry[T]) -> None:
        interval, table, entry.interval = entry.interval, entry.table, None
        if not interval:
            return
        table.remove(interval)
        if not table.levels and isinstance(table, _Matrix) and table.bounds:
            self._bounds.remove(table.bounds)
            del self._matrices[table.key]

    def overlapping(self, region: Region) -> list[Entry[T]]:
        return [
            entry
            for item in self._bounds.overlapping(region[0], region[1])
            for entry in (item.near(region) if isinstance(item, _Matrix) else [item])
            if overlap(entry.region, region)
        ]
