"""The passes of a single-source search: the host side of frontier.cuh."""

import struct
import time

import numpy as np

from warpstore.graph.algorithms.tiles import (
    BLOCK_THREADS,
    TILE_EDGES,
    Offsets,
    Tiles,
    blocks_to_walk,
)
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import Kernel

_PASS = struct.Struct("<3Q2i")
_SWEEP_SHARE = 16  # a pass scans all the tiles if at least 1/16 of them are active


def require_vertex(offsets: Offsets, source: int) -> None:
    if not 0 <= source < len(offsets) - 1:
        raise IndexError(f"the source {source} is not among the {len(offsets) - 1} vertices")


def search(
    offsets: Offsets, source: int, device: Device, kernel: Kernel, *arguments: object
) -> tuple[int, float]:
    """Launch `kernel` until the frontier is empty. Return the pass count and the seconds taken."""
    if offsets[source] == offsets[source + 1]:
        return 0, 0.0
    tiles = Tiles(offsets, device)
    seeds = np.arange(offsets[source] // TILE_EDGES, (offsets[source + 1] - 1) // TILE_EDGES + 1)
    # A pass and the next may each hold every tile.
    ring = np.zeros(2 * tiles.count, np.uint32)
    ring[: len(seeds)] = seeds
    head, tail = 0, len(seeds)
    next_tail = device.asarray(np.array([tail], np.uint64))
    active = np.zeros(2 * tiles.count, np.uint32)
    active[seeds] = 2**32 - 1
    frontier = device.asarray(active), device.asarray(ring), next_tail
    fixed = *arguments, tiles.offsets, tiles.first_vertex, *frontier
    device.synchronize()

    start = time.perf_counter()
    passes = 0
    while head < tail:
        sweeps = (tail - head) * _SWEEP_SHARE >= tiles.count
        steps = tiles.count if sweeps else tail - head
        this_pass = _PASS.pack(head, steps, tiles.count, passes, sweeps)
        kernel.launch(blocks_to_walk(steps, arguments), BLOCK_THREADS, *fixed, this_pass)
        head, tail, passes = tail, int(next_tail.numpy()[0]), passes + 1
    return passes, time.perf_counter() - start
