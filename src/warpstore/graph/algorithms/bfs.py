"""Breadth-first search."""

import numpy as np

from warpstore.graph.algorithms.frontier import require_vertex, search
from warpstore.graph.algorithms.tiles import Offsets, PerEdge, Run, kernel_for
from warpstore.runtime.device import Device


def bfs(offsets: Offsets, neighbours: PerEdge, source: int, device: Device) -> Run:
    """Compute each vertex's depth from `source` as int32, with -1 for unreachable vertices."""
    require_vertex(offsets, source)
    initial = np.full(len(offsets) - 1, -1, np.int32)
    initial[source] = 0
    depths = device.asarray(initial)
    expand = kernel_for(device, "bfs.cu", "expand", neighbours)
    passes, seconds = search(offsets, source, device, expand, neighbours, depths)
    found = depths.numpy()
    return Run(found, int(np.diff(offsets).sum(where=found >= 0)), passes, seconds)
