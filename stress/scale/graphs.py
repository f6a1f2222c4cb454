"""Converts a graph, and runs BFS and connected components on it."""

import math
import shutil
from collections.abc import Iterator

import numpy as np

from stress.scale import graph_verification
from stress.scale.steps import Plan, Row, Step
from warpstore import graph

ABOUT = (
    "Undirected R-MAT with no weights. It comes in powers of two, so the larger is the nearest of "
    "those. The cache is an eighth of the edges, and the times are those of the whole calls."
)


def measure(plan: Plan) -> Iterator[Row]:
    scale = plan.usual.graph_scale + round(math.log2(plan.times))
    name, folder, device = f"rmat:{scale}", plan.folder / "graph", plan.device

    step = Step(device, "convert", name, 2**scale)
    with step:
        graph.convert(name, folder, undirected=True, weights="none")
    offsets, neighbours = (
        np.asarray(np.load(folder / f"{each}.npy", mmap_mode="r"))
        for each in ("offsets", "neighbours")
    )
    graph_verification.verify_edges(offsets, neighbours, scale)
    yield step.row()

    work = f"{len(neighbours):,} edges"
    step = Step(device, "load", work, len(neighbours))
    with step:
        loaded = graph.load(folder)
    yield step.row()

    with loaded:
        step = Step(device, "BFS", work, len(neighbours))
        with step:
            depths = graph.bfs(loaded, source=0, device=device).values
        graph_verification.verify_depths(offsets, neighbours, depths)
        yield step.row()

        step = Step(device, "components", work, len(neighbours))
        with step:
            labels = graph.cc(loaded, device=device).values
        graph_verification.verify_components(offsets, neighbours, depths, labels)
        yield step.row()
    shutil.rmtree(folder)
