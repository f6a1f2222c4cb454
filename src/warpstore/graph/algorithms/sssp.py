"""Shortest paths from one vertex."""

import numpy as np

from warpstore.graph.algorithms.bfs import bfs
from warpstore.graph.algorithms.frontier import require_vertex, search
from warpstore.graph.algorithms.tiles import Offsets, PerEdge, Run, kernel_for
from warpstore.runtime.device import Device


def sssp(
    offsets: Offsets, neighbours: PerEdge, weights: PerEdge | None, source: int, device: Device
) -> Run:
    """Compute distances as float64, with inf if unreachable. No weight may be negative or NaN."""
    if weights is None:
        levels = bfs(offsets, neighbours, source, device)
        return levels._replace(values=np.where(levels.values < 0, np.inf, levels.values))

    require_vertex(offsets, source)
    initial = np.full(len(offsets) - 1, np.inf)
    due_in = np.full(len(initial), -1, np.int32)
    initial[source] = due_in[source] = 0
    distances = device.asarray(initial.view(np.uint64))
    relax = kernel_for(device, "sssp.cu", "relax", neighbours, weights)
    arguments = neighbours, weights, distances, device.asarray(due_in)
    passes, seconds = search(offsets, source, device, relax, *arguments)
    found = distances.numpy().view(np.float64)
    return Run(found, int(np.diff(offsets).sum(where=np.isfinite(found))), passes, seconds)
