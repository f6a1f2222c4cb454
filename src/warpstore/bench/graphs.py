"""BFS and connected components through the cache, against pinned host and device memory."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.bench.gathers import empty_cache, wait_until_pinned
from warpstore.bench.timing import Figure, median_seconds, require
from warpstore.graph.algorithms.bfs import bfs
from warpstore.graph.algorithms.cc import cc
from warpstore.graph.algorithms.tiles import PAGE_SIZE, PerEdge, Run
from warpstore.graph.sources import load
from warpstore.native.decorators import jit
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import queue_for


def measure(device: Device, folder: Path, scale: int) -> Iterator[Figure]:
    graph = load(f"rmat:{scale}", folder, undirected=True)
    offsets, degrees = graph.offsets, np.diff(graph.offsets)
    source = graph.first_with_edges()
    pinned = queue_for(device).allocate_host(graph.edges * 4)
    edges = as_numpy(pinned, np.uint32)
    edges[:] = np.load(graph.neighbours.path, mmap_mode="r")
    expected = reference_depths(offsets, edges, source)
    traversed = int(degrees.sum(where=expected >= 0))
    require(2 * traversed > graph.edges, "the source is outside the large component")

    on_host = Buffer(device, pinned, edges.shape, edges.dtype)
    on_device = device.asarray(edges)
    algorithms: dict[str, tuple[Callable[[PerEdge], Run], NDArray[Any]]] = {
        "BFS": (lambda neighbours: bfs(offsets, neighbours, source, device), expected),
        "CC": (lambda neighbours: cc(offsets, neighbours, device), reference_roots(offsets, edges)),
    }

    def rate(name: str, neighbours: PerEdge) -> float:
        run, answer = algorithms[name]

        def trial() -> float:
            if isinstance(neighbours, Array):
                empty_cache(neighbours)
            found = run(neighbours)
            require(np.array_equal(found.values, answer), f"the values of {name}")
            return found.seconds / found.edges

        return 1e-6 / median_seconds(trial)

    with Cache(edges.nbytes // 8, page_size=PAGE_SIZE, device=device) as cache:
        on_disk = graph.neighbours.open(cache)
        wait_until_pinned(on_disk)
        for name in algorithms:
            work, ours = f"{name}, rmat:{scale}, cache 1/8 of the edges", rate(name, on_disk)
            yield Figure(work, "M edges/s", ours, "pinned host memory", rate(name, on_host), 1.05)
            yield Figure(work, "M edges/s", ours, "device memory", rate(name, on_device))


def reference_roots(offsets: NDArray[np.int64], edges: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Return the smallest vertex of each vertex's component, in an undirected graph."""
    roots = np.empty(len(offsets) - 1, np.uint32)
    label_components(offsets, edges, roots, np.full(len(roots), -1, np.int32), np.empty_like(roots))
    return roots


def reference_depths(
    offsets: NDArray[np.int64], edges: NDArray[np.uint32], source: int
) -> NDArray[np.int32]:
    depths = np.full(len(offsets) - 1, -1, np.int32)
    _bfs(offsets, edges, source, depths, np.empty(len(depths), np.uint32))
    return depths


@jit
def _bfs(
    offsets: NDArray[np.int64],
    edges: NDArray[np.uint32],
    source: int,
    depths: NDArray[np.int32],
    queue: NDArray[np.uint32],
) -> int:
    """Search from `source`. Return how many vertices were reached; they are left in `queue`."""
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
    return tail


@jit
def label_components(
    offsets: NDArray[np.int64],
    edges: NDArray[np.uint32],
    roots: NDArray[np.uint32],
    depths: NDArray[np.int32],
    queue: NDArray[np.uint32],
) -> None:
    """Set `roots` for every vertex whose depth is still negative, by repeated searches."""
    for vertex in range(len(roots)):
        if depths[vertex] < 0:
            for position in range(_bfs(offsets, edges, vertex, depths, queue)):
                roots[queue[position]] = vertex
