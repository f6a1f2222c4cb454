"""The permutation behind a Loader."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from warpstore.interop.sampler import Order
from warpstore.runtime.queue import queue_for


def permutation(dev, count, which=None, *, seed=0, epoch=0):
    order = Order(count, 1, None, 1, True, seed, False, 1)
    return order.part(queue_for(dev), epoch, 0, which or range(count)).numpy()


@pytest.mark.parametrize("count", [1, 2, 3, 255, 256, 257, 1000, 4096, 4097])
def test_every_sample_comes_once(dev, count):
    assert sorted(permutation(dev, count)) == list(range(count))


def test_the_order_never_changes(dev):
    """A saved state is a position in it."""
    assert permutation(dev, 10).tolist() == [9, 5, 6, 1, 4, 2, 8, 0, 3, 7]
    assert permutation(dev, 1000, range(5), seed=2**64 - 1, epoch=3).tolist() == [
        241,
        28,
        317,
        894,
        910,
    ]
    far = permutation(dev, 2**47 + 5, range(2**47, 2**47 + 2), seed=7)
    assert far.tolist() == [70940786999839, 94404345531052]


def test_all_orders_of_a_few_samples_are_as_likely(dev):
    seen = Counter(permutation(dev, 4, epoch=epoch).tobytes() for epoch in range(480))
    assert len(seen) == math.factorial(4)
    assert stats.chisquare(list(seen.values())).pvalue > 0.001


def test_a_sample_is_independent_of_its_position_and_of_the_next(dev):
    count, bins = 20_000, 16
    order = permutation(dev, count).astype(int)
    for first, second in ((np.arange(count), order), (order[:-1], order[1:])):
        for part in (lambda each: each % bins, lambda each: each * bins // count):
            pairs = np.bincount(part(first) * bins + part(second), minlength=bins * bins)
            assert stats.chi2_contingency(pairs.reshape(bins, bins)).pvalue > 0.001
