from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadyloop.data.feed import Feed
from steadyloop.data.loader import Loader
from steadyloop.data.order import shuffled


def test_the_order_stays_the_same_across_releases():
    assert shuffled(1, 10, 0, 10).tolist() == [0, 2, 5, 8, 4, 6, 1, 7, 3, 9]
    assert shuffled(1, 50_000, 0, 5).tolist() == [15009, 1147, 26359, 16638, 5899]
    assert shuffled(1, 10**12, 10**12 - 2, 10**12).tolist() == [500881350254, 637433010990]
    batches = Feed(Loader(range(6), 3, shuffle=True), 0, steps=4)
    assert [batch.tolist() for batch, _, _ in batches] == [[1, 2, 0], [4, 5, 3], [0, 2, 3], [5, 1, 4]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**64 - 1), st.integers(1, 40) | st.integers(4090, 70_000), st.floats(0, 1))
def test_any_stretch_of_the_order_is_part_of_one_permutation(key, length, fraction):
    whole = shuffled(key, length, 0, length)
    assert np.array_equal(np.sort(whole), np.arange(length))
    start = int(fraction * length)
    assert np.array_equal(shuffled(key, length, start, start + 9), whole[start : start + 9])


def test_all_orders_of_a_tiny_dataset_are_equally_likely():
    counts = Counter(tuple(shuffled(key, 4, 0, 4)) for key in range(4800))
    assert len(counts) == 24
    # 49.7 is the 99.9th percentile of chi-squared with 23 degrees of freedom.
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 49.7


@pytest.mark.parametrize("length", [4096, 4097, 60_000])
def test_a_large_order_is_as_mixed_as_a_true_shuffle(length):
    def statistics(order):
        tenth = order * 10 // length
        by_place = np.bincount(tenth * 10 + np.arange(length) * 10 // length, minlength=100)
        by_neighbour = np.bincount(tenth[1:] * 10 + tenth[:-1], minlength=100)
        return by_place.var(), by_neighbour.var(), len(np.unique(np.diff(order)))

    ours = np.mean([statistics(shuffled(key, length, 0, length)) for key in range(30)], axis=0)
    rng = np.random.default_rng(0)
    reference = np.mean([statistics(rng.permutation(length)) for _ in range(30)], axis=0)
    assert np.allclose(ours, reference, rtol=[0.15, 0.15, 0.01])
