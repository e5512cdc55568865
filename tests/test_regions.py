"""The index of arrays in flight, against the sets of their elements."""

from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bpcm import regions

SLICES = st.builds(
    slice, st.integers(0, 12), st.integers(0, 12) | st.none(), st.sampled_from([1, 1, 2, 3, -1, -2])
)


@settings(max_examples=500)
@given(st.lists(st.tuples(SLICES, SLICES), min_size=1, max_size=12))
def test_the_index_finds_just_the_arrays_that_share_an_element(cuts):
    pool, index = np.arange(144).reshape(12, 12), regions.RegionIndex()
    views = [pool[cut] for cut in cuts]
    found = [regions.strided(v.ctypes.data, v.shape, v.strides, v.itemsize) for v in views]
    entries = [index.add(region, number) for number, region in enumerate(found)]
    index.discard(entries[0])
    elements = [set(view.flat) for view in views]
    for region, own in zip(found, elements, strict=True):
        sharing = {number for number, theirs in enumerate(elements) if number and own & theirs}
        assert {entry.owner for entry in index.overlapping(region)} == sharing
        for other, theirs in zip(found, elements, strict=True):
            assert theirs <= own or not regions.covers(region, other)


def test_a_column_is_compared_only_with_its_neighbours():
    matrix, index = np.empty((8, 5000)), regions.RegionIndex()
    columns = [regions.strided(c.ctypes.data, c.shape, c.strides, 8) for c in matrix.T]
    with mock.patch.object(regions, "overlap", wraps=regions.overlap) as overlap:
        for number, column in enumerate(columns):
            assert index.overlapping(column) == []
            index.add(column, number)
        assert [entry.owner for entry in index.overlapping(columns[77])] == [77]
    assert overlap.call_count < 10
