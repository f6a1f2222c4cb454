"""Prefix sums and rank queries, against NumPy."""

from pathlib import Path

import numpy as np
import pytest

from warpstore.primitives import scan
from warpstore.runtime.queue import queue_for

FOLDER = Path(scan.__file__).parent
RANKS = """#include "scan.cuh"
extern "C" __global__ void k(Ranks ranks, unsigned* below) {
  u64 at = ranks.first + thread_in_grid();
  if (at <= ranks.last) below[at - ranks.first] = ranks.below(at);
}"""


@pytest.mark.parametrize(
    ("length", "count"), [(0, 1), (1, 300), (32, 3), (33, 3), (256, 1), (257, 2), (700, 2)]
)
def test_each_row_gets_its_prefix_sums_and_its_total(dev, length, count):
    numbers = np.random.default_rng(0).integers(0, 1000, (count, length + 1), "u4")
    scan.scan_rows(queue_for(dev), rows := dev.asarray(numbers), length, count)
    assert np.array_equal(rows, numbers.cumsum(axis=1) - numbers)


@pytest.mark.parametrize(
    ("first", "last"), [(0, 0), (5, 9), (31, 32), (32, 64), (0, 8192), (37, 20_000)]
)
def test_ranks_count_the_set_bits_from_the_first_position(dev, first, last):
    words = np.random.default_rng(0).integers(0, 2**32, last // 32 + 1, "u4")
    bits = np.unpackbits(words.view("u1"), bitorder="little")[first:last]
    ranks = scan.Ranks(queue_for(dev), dev.asarray(words), first, last)
    assert ranks.total == bits.sum()
    kernel, below = dev.compile(RANKS, "k", include_dirs=[FOLDER]), dev.zeros(len(bits) + 1, "u4")
    kernel.launch(len(bits) // 256 + 1, 256, ranks.view, below)
    assert below.numpy().tolist() == [0, *bits.cumsum()]


def test_no_primitive_includes_the_skip_list():
    sources = list(FOLDER.glob("*.cu*"))
    assert sources
    assert not [path.name for path in sources if "skiplist/" in path.read_text()]
