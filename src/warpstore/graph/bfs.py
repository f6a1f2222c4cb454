"""Breadth-first search over edges that stay on disk."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.arrays.array import Array
from warpstore.devices.buffer import Buffer
from warpstore.devices.device import Device

_SOURCE = Path(__file__).with_suffix(".cu")
_TILE_EDGES = 1024
_BLOCK_THREADS = 128


class Traversal(NamedTuple):
    depths: NDArray[np.int32]  # -1 where the search did not reach
    edges: int
    seconds: float


def bfs(
    offsets: NDArray[np.int64], neighbours: Array | Buffer, source: int, device: Device
) -> Traversal:
    """The edges of vertex v are neighbours[offsets[v]:offsets[v + 1]].

    The time is that of the levels, without compiling or copying the vertices in and out.
    """
    vertices = len(offsets) - 1
    if not 0 <= source < vertices:
        raise IndexError(f"the source {source} is not among the {vertices} vertices")
    initial = np.full(vertices, -1, np.int32)
    initial[source] = 0
    if offsets[source] == offsets[source + 1]:
        return Traversal(initial, 0, 0.0)

    edge_type = "ws::Array<const unsigned>" if isinstance(neighbours, Array) else "const unsigned*"
    expand = device._own_kernel(_SOURCE, f"expand<{edge_type}>")
    first_vertex = _first_vertex_of_each_tile(offsets)
    tiles = len(first_vertex) - 1
    # A level and the next may each hold every tile.
    queue = np.zeros(2 * tiles, np.uint32)
    seeds = np.arange(offsets[source] // _TILE_EDGES, (offsets[source + 1] - 1) // _TILE_EDGES + 1)
    queue[: len(seeds)] = seeds
    head, tail = 0, len(seeds)
    depths = device.asarray(initial)
    next_tail = device.asarray(np.array([tail], np.uint64))
    graph = (neighbours, device.asarray(offsets), device.asarray(first_vertex), depths)
    frontier = (device.zeros(tiles, np.int32), device.asarray(queue), len(queue), next_tail)
    device.synchronize()

    start = time.perf_counter()
    level = 0
    while head < tail:
        blocks = -(-(tail - head) * 32 // _BLOCK_THREADS)
        expand.launch(blocks, _BLOCK_THREADS, *graph, *frontier, head, tail - head, level)
        head, tail, level = tail, int(next_tail.numpy()[0]), level + 1
    seconds = time.perf_counter() - start
    found = depths.numpy()
    return Traversal(found, int(np.diff(offsets).sum(where=found >= 0)), seconds)


def _first_vertex_of_each_tile(offsets: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Then the vertex of the last edge, so that each tile's vertices end at the next entry."""
    edges = np.append(np.arange(0, offsets[-1], _TILE_EDGES), offsets[-1] - 1)
    return (np.searchsorted(offsets, edges, side="right") - 1).astype(np.uint32)
