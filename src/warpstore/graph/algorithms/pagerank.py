"""PageRank by power iteration, with one pass over the edges for each step."""

import math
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
from warpstore.graph.progress import Progress, quiet
from warpstore.runtime.device import Device

DAMPING = 0.85
TOLERANCE = 1e-9

_MAX_UPDATE_BLOCKS = 2048  # limits contention: every warp adds to the same two totals


def check_settings(damping: float, tolerance: float) -> None:
    if not 0 <= damping < 1:
        raise ValueError(f"the damping must be at least 0 and less than 1, not {damping}")
    if not 0 < tolerance < math.inf:
        raise ValueError(f"the tolerance must be a number above 0, not {tolerance}")


def pagerank(
    offsets: Offsets,
    neighbours: PerEdge,
    device: Device,
    *,
    damping: float = DAMPING,
    tolerance: float = TOLERANCE,
    progress: Progress = quiet,
) -> Run:
    """Compute the ranks as float64, stopping once a pass's L1 change is below `tolerance`."""
    check_settings(damping, tolerance)
    vertices = len(offsets) - 1
    spread = kernel_for(device, "pagerank.cu", "spread", neighbours)
    update_ranks = kernel_for(device, "pagerank.cu", "update_ranks")
    tiles = Tiles(offsets, device)
    ranks, shares, received = (device.zeros(vertices, np.float64) for _ in range(3))
    blocks = min(blocks_for(vertices), _MAX_UPDATE_BLOCKS)

    def update(teleported: float) -> list[float]:
        totals = device.zeros(2, np.float64)
        state = ranks, shares, received, tiles.offsets, vertices
        update_ranks.launch(
            blocks, BLOCK_THREADS, *state, float(damping), teleported / vertices, totals
        )
        return list(totals.numpy().tolist())

    _, dangling = update(1.0)  # nothing is received yet, so the ranks start equal
    passes, max_passes, change = 0, _max_passes(damping, tolerance), math.inf
    start = time.perf_counter()
    while change >= tolerance and passes < max_passes:
        progress("Ranking", passes, max_passes)
        tiles.walk_all(spread, neighbours, shares, received)
        change, dangling = update(1 - damping + damping * dangling)
        passes += 1
    seconds = time.perf_counter() - start
    return Run(ranks.numpy(), passes * int(offsets[-1]), passes, seconds)


def _max_passes(damping: float, tolerance: float) -> int:
    """Return a bound on the passes. Pass k changes the ranks by at most 2 * damping**k.

    Any change that remains after that many passes is rounding error.
    """
    if damping == 0:
        return 1
    return max(math.ceil((math.log(tolerance) - math.log(2)) / math.log(damping)), 1)
