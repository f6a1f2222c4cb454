"""The four graph algorithms on a random edge list, compared with SciPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csgraph, csr_array

from stress.assertions import require, require_equal
from stress.soak.context import JobContext
from warpstore import graph

# Few passes: PageRank's error shrinks by the damping in each.
_DAMPING, _TOLERANCE = 0.25, 1e-6


def run_algorithms(context: JobContext) -> None:
    pairs = np.unique(context.random.integers(0, context.size, (4 * context.size, 2)), axis=0)
    weights = context.random.integers(1, 100, len(pairs))
    path, device = context.folder / "edges.txt", context.device
    path.write_text("".join(map("{} {} {}\n".format, *pairs.T.tolist(), weights.tolist())))
    ids, ends = np.unique(pairs, return_inverse=True)
    matrix = csr_array((weights, tuple(ends.astype(np.int32).T)), (len(ids), len(ids)))

    hops = csgraph.dijkstra(matrix, indices=0, unweighted=True)
    labels = csgraph.connected_components(matrix, connection="weak")[1]
    smallest = ids[np.unique(labels, return_index=True)[1]]
    with graph.load(path, columns=(1, 2, 3)) as loaded:
        vertices, depths = graph.bfs(loaded, source=ids[0], device=device)
        distances = graph.sssp(loaded, source=ids[0], device=device).values
        components = graph.cc(loaded, device=device).values
        ranks = graph.pagerank(loaded, damping=_DAMPING, tolerance=_TOLERANCE, device=device).values
    require_equal(vertices, ids, "the ids of a graph")
    require_equal(depths, np.where(np.isinf(hops), -1, hops), "BFS")
    require_equal(distances, csgraph.dijkstra(matrix, indices=0), "shortest paths")
    require_equal(components, smallest[labels], "components")
    require(np.abs(_next_ranks(ranks, *ends.T) - ranks).sum() < _TOLERANCE, "PageRank")
    context.done["graph algorithms"] += 4


def _next_ranks(ranks: NDArray[Any], sources: NDArray[Any], targets: NDArray[Any]) -> Any:
    degrees = np.bincount(sources, minlength=len(ranks))
    received = np.bincount(targets, ranks[sources] / degrees[sources], len(ranks))
    spread = ranks[degrees == 0].sum() / len(ranks)
    return (1 - _DAMPING) / len(ranks) + _DAMPING * (received + spread)
