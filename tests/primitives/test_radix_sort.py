"""The radix sort, against NumPy's stable sort."""

import numpy as np
import pytest

from warpstore.primitives import radix_sort
from warpstore.runtime.queue import Queue, queue_for

TILE = radix_sort._TILE


def assert_sorts(dev, keys, count=None):
    count, queue = len(keys) if count is None else count, queue_for(dev)
    given = dev.asarray(keys), dev.asarray(np.arange(len(keys), dtype="u4"))
    in_order, payloads = (
        queue.read(each)[:count] for each in radix_sort.sort(queue, *given, count)
    )
    order = np.argsort(keys[:count], kind="stable")
    assert np.array_equal(payloads, order)
    assert np.array_equal(in_order, keys[order])


@pytest.mark.parametrize("count", [0, 1, 2, 33, TILE - 1, TILE, TILE + 1])
def test_equal_keys_keep_their_order_at_the_edges_of_tiles(dev, count):
    assert_sorts(dev, np.random.default_rng(count).integers(0, 700, count, "u8"))


def test_every_bit_counts(dev):
    count = 4000 if dev.name == "cpu" else 1_000_003
    assert_sorts(dev, np.random.default_rng(0).integers(0, 2**64, count, "u8"))


def test_keys_past_the_count_are_left_out(dev):
    assert_sorts(dev, np.array([9, 8, 7, 1, 0], "u8"), 3)


@pytest.mark.parametrize(
    ("keys", "passes"),
    [([1, 1, 2**63], 0), ([255 << 20, 1 << 20], 1), ([2**63 + 1, 0], 2), ([2**64 - 1, 0], 8)],
)
def test_only_digits_that_differ_take_a_pass(dev, monkeypatch, keys, passes):
    names, run = [], Queue.run

    def recording(self, name, *args, **options):
        names.append(name)
        run(self, name, *args, **options)

    monkeypatch.setattr(Queue, "run", recording)
    assert_sorts(dev, np.array(keys, "u8"))
    assert names.count("primitives/radix_sort.scatter_by_digit") == passes
