"""BFS through the cache, beside the same kernel on pinned host memory and on device memory."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.bench.gathers import PAGE_SIZE, empty_cache
from warpstore.bench.measuring import Figure, median_seconds, require
from warpstore.devices.buffer import Buffer
from warpstore.devices.device import Device
from warpstore.devices.memory import as_numpy
from warpstore.graph.algorithms.bfs import bfs
from warpstore.graph.loading import load
from warpstore.native import jit


def measure(device: Device, folder: Path, scale: int) -> Iterator[Figure]:
    graph = load(f"rmat:{scale}", folder, undirected=True)
    offsets, degrees = graph.offsets, np.diff(graph.offsets)
    source = graph.first_with_edges()
    pinned = device._runtime.backend.allocate_host(graph.edges * 4)
    edges = as_numpy(pinned, np.uint32)
    edges[:] = np.load(graph.neighbours.path, mmap_mode="r")
    expected = reference_depths(offsets, edges, source)
    traversed = int(degrees.sum(where=expected >= 0))
    require(2 * traversed > graph.edges, "the source is outside the large component")

    def trial(neighbours: Array | Buffer) -> float:
        if isinstance(neighbours, Array):
            empty_cache(neighbours)
        found = bfs(offsets, neighbours, source, device)
        require(np.array_equal(found.values, expected), "the depths of a BFS")
        return found.seconds

    def rate(neighbours: Array | Buffer) -> float:
        return traversed / median_seconds(functools.partial(trial, neighbours)) / 1e6

    with Cache(edges.nbytes // 8, page_size=PAGE_SIZE, device=device) as cache:
        ours = rate(graph.neighbours.open(cache))
    work = f"BFS, rmat:{scale}, cache 1/8 of the edges"
    on_host = Buffer(device, pinned, edges.shape, edges.dtype)
    yield Figure(work, "M edges/s", ours, "pinned host memory", rate(on_host))
    yield Figure(work, "M edges/s", ours, "device memory", rate(device.asarray(edges)))


def reference_depths(
    offsets: NDArray[np.int64], edges: NDArray[np.uint32], source: int
) -> NDArray[np.int32]:
    depths = np.full(len(offsets) - 1, -1, np.int32)
    _reference(offsets, edges, source, depths, np.empty(len(depths), np.uint32))
    return depths


@jit
def _reference(
    offsets: NDArray[np.int64],
    edges: NDArray[np.uint32],
    source: int,
    depths: NDArray[np.int32],
    queue: NDArray[np.uint32],
) -> None:
    depths[source], queue[0] = 0, source
    head, tail = 0, 1
    while head < tail:
        vertex = queue[head]
        head += 1
        for position in range(offsets[vertex], offsets[vertex + 1]):
            if depths[edges[position]] < 0:
                depths[edges[position]] = depths[vertex] + 1
                queue[tail] = edges[position]
                tail += 1
