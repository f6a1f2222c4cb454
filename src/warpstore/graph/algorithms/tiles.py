"""The host's side of tiles.cuh, and what else the algorithms share."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.arrays.array import Array
from warpstore.devices.buffer import Buffer
from warpstore.devices.device import Device
from warpstore.devices.kernel import Kernel

TILE_EDGES = 1024
TOUCH = 1
BLOCK_THREADS = 128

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
    values: NDArray[Any]  # one for each vertex
    edges: int  # that a speed is counted over
    passes: int
    seconds: float  # of the passes, without compiling or copying the vertices in and out


class Tiles:
    """A graph's offsets on a device, and which vertices each tile of edges belongs to."""

    def __init__(self, offsets: Offsets, device: Device) -> None:
        # The last edge ends the list, so that each tile's vertices end at the next entry.
        edges = np.append(np.arange(0, offsets[-1], TILE_EDGES), offsets[-1] - 1)
        first_vertex = (np.searchsorted(offsets, edges, side="right") - 1).astype(np.uint32)
        self.count = len(first_vertex) - 1
        self.offsets = device.asarray(offsets)
        self.first_vertex = device.asarray(first_vertex)

    def walk_all(self, kernel: Kernel, *arguments: object) -> None:
        if self.count:
            tiles = self.offsets, self.first_vertex, self.count
            kernel.launch(blocks_for(32 * self.count), BLOCK_THREADS, *arguments, *tiles)


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK_THREADS)


def kernel_for(device: Device, source: str, name: str, *reading: PerEdge) -> Kernel:
    """The kernel `name`, with the types of what it is `reading` as its template arguments."""
    types = ", ".join(map(_type_of, reading))
    return _compiled(device, device._seed, source, f"{name}<{types}>" if types else name)


def _type_of(values: PerEdge) -> str:
    element = _ELEMENTS[values.dtype.name]
    return f"ws::Array<const {element}>" if isinstance(values, Array) else f"const {element}*"


@functools.lru_cache(maxsize=64)
def _compiled(device: Device, seed: int, source: str, name: str) -> Kernel:
    """A kernel keeps its device's seed, which the equality of devices leaves out."""
    return device.compile((_FOLDER / source).read_text(), name, include_dirs=[_FOLDER], defines={"TILE": TILE_EDGES, "TOUCH": TOUCH})
