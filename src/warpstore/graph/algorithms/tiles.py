"""The host side of tiles.cuh, and the types and helpers that the algorithms share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.arrays.array import Array, page_cache_of
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import Kernel, own_kernel

TILE_EDGES = 4096
BLOCK_THREADS = 128
PAGE_SIZE = 512  # of the cache that holds the edges

_RESIDENT_WARPS = 4096  # about what a large GPU runs at once
_FOLDER = Path(__file__).parent
_ELEMENTS = {
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}

Offsets = NDArray[np.int64]  # the edges of vertex v are those from offsets[v] up to offsets[v + 1]
PerEdge = Array | Buffer


class Run(NamedTuple):
    """An algorithm's result and its statistics."""

    values: NDArray[Any]  # one for each vertex
    edges: int  # the count from which edges per second are computed
    passes: int
    seconds: float  # of the passes, without compiling or copying the vertices in and out


class Tiles:
    """A graph's offsets on a device, and the first vertex of each tile of edges."""

    def __init__(self, offsets: Offsets, device: Device) -> None:
        # The last edge ends the list, so that each tile's vertices end at the next entry.
        edges = np.append(np.arange(0, offsets[-1], TILE_EDGES), offsets[-1] - 1)
        first_vertex = (np.searchsorted(offsets, edges, side="right") - 1).astype(np.uint32)
        self.count = len(first_vertex) - 1
        self.offsets = device.asarray(offsets)
        self.first_vertex = device.asarray(first_vertex)

    def walk_all(self, kernel: Kernel, *arguments: object) -> None:
        """Launch a kernel over every tile. The tiles follow `arguments` as its parameters."""
        if self.count:
            tiles = self.offsets, self.first_vertex, self.count
            kernel.launch(blocks_to_walk(self.count, arguments), BLOCK_THREADS, *arguments, *tiles)


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK_THREADS)


def blocks_to_walk(tiles: int, arguments: Sequence[object]) -> int:
    """Return a grid with one warp per tile, or fewer if they would thrash a small cache."""
    if arrays := [each for each in arguments if isinstance(each, Array)]:
        tile_bytes = TILE_EDGES * sum(each.dtype.itemsize for each in arrays)
        max_warps = page_cache_of(arrays[0]).slots.data.nbytes // (2 * tile_bytes)
        tiles = min(tiles, max(max_warps, 1)) if max_warps < _RESIDENT_WARPS else tiles
    return blocks_for(32 * tiles)


def kernel_for(device: Device, source: str, name: str, *inputs: PerEdge) -> Kernel:
    """Return the kernel `name`, with the types of its `inputs` as template arguments."""
    types = ", ".join(map(_type_of, inputs))
    return own_kernel(device, _FOLDER / source, f"{name}<{types}>" if types else name)


def _type_of(values: PerEdge) -> str:
    element = _ELEMENTS[values.dtype.name]
    return f"ws::Array<const {element}>" if isinstance(values, Array) else f"const {element}*"
