"""Verifies results on an undirected graph in parallel, since solving it again takes minutes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stress.assertions import require, require_equal
from warpstore.bench import graphs
from warpstore.graph.progress import threads
from warpstore.graph.rmat import rmat
from warpstore.native.decorators import jit

Array = NDArray[Any]

_PART = 1 << 18  # of edges or vertices, for one thread
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def verify_edges(offsets: Array, neighbours: Array, scale: int) -> None:
    """Compare the stored edges with the generated ones, by an order-independent sum of hashes."""
    edges = rmat(scale)
    given = _sum_of_parts(edges.count, lambda first, end: _hash_pairs(edges.read(first, end)))
    stored = _sum_of_parts(len(offsets) - 1, lambda *part: _hash_rows(offsets, neighbours, *part))
    require(given == stored, "the converted graph does not have the edges that it was given")


def verify_depths(offsets: Array, neighbours: Array, depths: Array) -> None:
    """Verify a BFS from vertex 0: every other depth is one more than its neighbours' minimum."""
    require(depths.min() >= -1 and depths.max() < 255, "a depth is out of range")
    small = depths.astype(np.uint8)  # more of these stay in the processor's caches
    wrong = _sum_of_parts(
        len(depths), lambda *part: _count_wrong_depths(offsets, neighbours, small, *part)
    )
    require(not wrong, f"{wrong:,} depths of a BFS")


def verify_components(offsets: Array, neighbours: Array, depths: Array, labels: Array) -> None:
    """Verify the labels. `depths` gives vertex 0's component, and the rest are searched here."""
    roots = np.zeros(len(depths), np.uint32)
    graphs.label_components(offsets, neighbours, roots, depths.copy(), np.empty_like(roots))
    require_equal(labels, roots, "the components")


def _sum_of_parts(count: int, task: Callable[[int, int], Any]) -> int:
    with ThreadPoolExecutor(threads()) as pool:
        sums = pool.map(lambda at: task(at, min(at + _PART, count)), range(0, count, _PART))
        return sum(map(int, sums)) % 2**64


@jit
def _hash(source: int, target: int) -> np.uint64:
    word = (np.uint64(source) << np.uint64(32) | np.uint64(target)) * _MIXER
    return (word ^ word >> np.uint64(29)) * _MIXER


@jit
def _hash_pairs(pairs: Array) -> np.uint64:
    total = np.uint64(0)
    for i in range(len(pairs)):
        total += _hash(pairs[i, 0], pairs[i, 1])
        if pairs[i, 0] != pairs[i, 1]:
            total += _hash(pairs[i, 1], pairs[i, 0])
    return total


@jit
def _hash_rows(offsets: Array, neighbours: Array, first: int, end: int) -> np.uint64:
    total = np.uint64(0)
    for vertex in range(first, end):
        for at in range(offsets[vertex], offsets[vertex + 1]):
            total += _hash(vertex, neighbours[at])
    return total


@jit
def _count_wrong_depths(
    offsets: Array, neighbours: Array, depths: Array, first: int, end: int
) -> int:
    """Count the wrong depths in a range of vertices. A depth of 255 means unreached."""
    count = 0
    for vertex in range(first, end):
        nearest = 255
        for at in range(offsets[vertex], offsets[vertex + 1]):
            nearest = min(nearest, int(depths[neighbours[at]]))
        count += depths[vertex] != (min(nearest + 1, 255) if vertex else 0)
    return count
