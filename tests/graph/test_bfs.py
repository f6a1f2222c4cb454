import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph

import warpstore as ws
from warpstore.graph.bfs import bfs

RANDOM = np.random.default_rng(0)
GRAPHS = {
    "sparse": (3000, RANDOM.integers(0, 3000, (2, 5000))),
    "skewed": (2000, (RANDOM.random((2, 40_000)) ** 3 * 2000).astype(int)),
    "path": (120, [np.arange(119), np.arange(1, 120)]),
    "a hub that ends on a tile's edge": (2100, [[0] * 2048 + [2048], np.arange(1, 2050)]),
    "long runs of vertices with no edges": (
        50_000,
        [[0, 49_998, 25_000], [49_998, 25_000, 49_999]],
    ),
    "a source with no edges": (5, [[1], [0]]),
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("through_cache", [True, False])
def test_depths_equal_scipys(dev, path, name, through_cache):
    vertices, (sources, targets) = GRAPHS[name]
    graph = sparse.csr_array((np.ones(len(sources)), (sources, targets)), (vertices, vertices))
    offsets, neighbours = graph.indptr.astype("int64"), graph.indices.astype("uint32")
    np.save(path, neighbours)
    with ws.Cache("32KiB", device=dev) as cache:
        found = bfs(offsets, cache.open(path) if through_cache else dev.asarray(neighbours), 0, dev)
    distances = csgraph.shortest_path(graph, unweighted=True, indices=0)
    assert np.array_equal(found.depths, np.where(np.isinf(distances), -1, distances))
    assert found.edges == np.diff(offsets)[np.isfinite(distances)].sum()
