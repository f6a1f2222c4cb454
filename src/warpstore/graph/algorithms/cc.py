"""Weakly connected components, in one pass over the edges."""

import time

import numpy as np

from warpstore.graph.algorithms.tiles import (
    BLOCK_THREADS,
    Offsets,
    PerEdge,
    Run,
    Tiles,
    blocks_for,
    kernel_for,
)
from warpstore.runtime.device import Device


def cc(offsets: Offsets, neighbours: PerEdge, device: Device) -> Run:
    """Label each vertex with the smallest vertex of its component, as uint32."""
    vertices = len(offsets) - 1
    unite = kernel_for(device, "cc.cu", "unite", neighbours)
    flatten = kernel_for(device, "cc.cu", "flatten")
    tiles = Tiles(offsets, device)
    parents = device.asarray(np.arange(vertices, dtype=np.uint32))
    roots = device.empty(vertices, np.uint32)
    device.synchronize()

    start = time.perf_counter()
    tiles.walk_all(unite, neighbours, parents)
    flatten.launch(blocks_for(vertices), BLOCK_THREADS, parents, roots, vertices)
    device.synchronize()
    seconds = time.perf_counter() - start
    return Run(roots.numpy(), int(offsets[-1]), 1, seconds)
