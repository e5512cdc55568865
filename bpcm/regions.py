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


def _array_at(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Any:
    face = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={"data": (address, True), **face}))


def _view(region: Region) -> Any:
    start, end, view = region
    return _array_at(start, [end - start], [1], 1) if view is None else view


def _as_columns(region: Region) -> tuple[int, int, int] | None:
    """If it lies in some columns of a matrix: the length of a row, and where in a row they lie."""
    start, end, view = region
    if view is None:
        return None
    row, rows = max(
        (abs(step), n) for step, n in zip(view.strides, view.shape, strict=True) if n > 1
    )
    width = end - start - row * (rows - 1)
    return (row, start % row, start % row + width) if width < row else None


#: Its start, a serial number, its end, and what it stands for.
_Interval = tuple[int, int, int, Any]


class _Intervals:
    """Those of like length are kept sorted together, so a search need look back only so far."""

    def __init__(self) -> None:
        #: By the bit length of their lengths.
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
    """A matrix's columns have overlapping bounds, so they are indexed by their place in a row."""

    def __init__(self, key: tuple[int, int, int]) -> None:
        super().__init__()
        self.key, self.row = key, key[0]
        self.bounds: _Interval | None = None

    def near(self, region: Region) -> list[Any]:
        row, first, last = _as_columns(region) or (0, 0, 0)
        if row != self.row:
            return self.overlapping(0, 2 * self.row)
        # Columns may wrap round the end of a row, as a row starts wherever its address divides.
        shifted = (self.overlapping(first + shift, last + shift) for shift in (-row, 0, row))
        return [*dict.fromkeys(itertools.chain(*shifted))]


class Entry(Generic[T]):
    __slots__ = ("interval", "matrix", "owner", "region")

    def __init__(self, region: Region, owner: T) -> None:
        self.region, self.owner = region, owner
        self.interval: _Interval | None = None
        self.matrix: _Matrix | None = None


class RegionIndex(Generic[T]):
    def __init__(self) -> None:
        #: Of entries and matrices.
        self._bounds = _Intervals()
        self._matrices: dict[tuple[int, int, int], _Matrix] = {}

    def add(self, region: Region, owner: T) -> Entry[T]:
        entry, (start, end, _) = Entry(region, owner), region
        if not (columns := _as_columns(region)):
            entry.interval = self._bounds.add(start, end, entry)
            return entry
        level = (end - start).bit_length()
        key = columns[0], level, start >> level
        matrix = entry.matrix = self._matrices.get(key) or self._matrices.setdefault(
            key, _Matrix(key)
        )
        entry.interval = matrix.add(*columns[1:], entry)
        if matrix.bounds:
            self._bounds.remove(matrix.bounds)
            start, end = min(start, matrix.bounds[0]), max(end, matrix.bounds[2])
        matrix.bounds = self._bounds.add(start, end, matrix)
        return entry

    def discard(self, entry: Entry[T]) -> None:
        interval, matrix, entry.interval = entry.interval, entry.matrix, None
        if not interval:
            return
        (matrix or self._bounds).remove(interval)
        if matrix and matrix.bounds and not matrix.levels:
            self._bounds.remove(matrix.bounds)
            del self._matrices[matrix.key]

    def overlapping(self, region: Region) -> list[Entry[T]]:
        return [
            entry
            for item in self._bounds.overlapping(region[0], region[1])
            for entry in (item.near(region) if isinstance(item, _Matrix) else [item])
            if overlap(entry.region, region)
        ]
