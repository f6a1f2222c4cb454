import networkx as nx
import numpy as np
import pytest
from checking import assert_clean
from scipy import sparse
from scipy.sparse import csgraph

import warpstore as ws
from warpstore.graph.algorithms.bfs import bfs
from warpstore.graph.algorithms.cc import cc
from warpstore.graph.algorithms.pagerank import pagerank
from warpstore.graph.algorithms.sssp import sssp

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
    "no edges": (3, np.zeros((2, 0), int)),
}


class Case:
    """A matrix, and its arrays as the algorithms take them. A tenth of the weights are zero."""

    def __init__(self, vertices, ends, cache, folder):
        matrix = sparse.csr_array((np.ones(len(ends[0])), tuple(ends)), (vertices, vertices))
        matrix.data = np.random.default_rng(1).uniform(-1, 9, matrix.nnz).clip(0)
        self.matrix, self.offsets = matrix, matrix.indptr.astype("int64")
        np.save(folder / "neighbours.npy", matrix.indices.astype("uint32"))
        np.save(folder / "weights.npy", matrix.data)
        self.neighbours = cache.open(folder / "neighbours.npy")
        self.weights = cache.open(folder / "weights.npy")


@pytest.fixture
def cache(dev):
    with ws.Cache("64KiB", device=dev) as opened:
        yield opened


@pytest.fixture(params=GRAPHS)
def case(request, cache, tmp_path):
    return Case(*GRAPHS[request.param], cache, tmp_path)


def networkx_ranks(matrix, damping):
    graph = nx.from_scipy_sparse_array(matrix, create_using=nx.DiGraph)
    return list(nx.pagerank(graph, damping, tol=1e-15, max_iter=1000, weight=None).values())


@pytest.mark.parametrize("through_cache", [True, False])
def test_depths_equal_scipys(dev, miss_path, case, through_cache):
    in_memory = dev.asarray(case.matrix.indices.astype("uint32"))
    found = bfs(case.offsets, case.neighbours if through_cache else in_memory, 0, dev)
    distances = csgraph.shortest_path(case.matrix, unweighted=True, indices=0)
    assert np.array_equal(found.values, np.where(np.isinf(distances), -1, distances))
    assert found.edges == np.diff(case.offsets)[np.isfinite(distances)].sum()


def test_distances_equal_scipys_to_the_bit(dev, miss_path, case):
    found = sssp(case.offsets, case.neighbours, case.weights, 0, dev)
    assert np.array_equal(found.values, csgraph.dijkstra(case.matrix, indices=0))


def test_components_equal_scipys(dev, miss_path, case):
    _, labels = csgraph.connected_components(case.matrix, connection="weak")
    _, smallest = np.unique(labels, return_index=True)
    assert np.array_equal(cc(case.offsets, case.neighbours, dev).values, smallest[labels])


@pytest.mark.parametrize(
    ("name", "damping"), [("sparse", 0.5), ("skewed", 0.85), ("path", 0), ("no edges", 0.85)]
)
def test_ranks_equal_networkxs(dev, miss_path, cache, tmp_path, name, damping):
    case = Case(*GRAPHS[name], cache, tmp_path)
    found = pagerank(case.offsets, case.neighbours, dev, damping=damping)
    assert np.abs(found.values - networkx_ranks(case.matrix, damping)).sum() < 1e-8


def test_a_tolerance_below_rounding_still_terminates(dev, cache, tmp_path):
    case = Case(9, RANDOM.integers(0, 9, (2, 30)), cache, tmp_path)
    found = pagerank(case.offsets, case.neighbours, dev, damping=0.1, tolerance=1e-40)
    assert found.values == pytest.approx(networkx_ranks(case.matrix, 0.1), abs=1e-13)


def test_components_read_each_page_once(dev, tmp_path):
    with ws.Cache("1MiB", device=dev) as cache:
        case = Case(*GRAPHS["skewed"], cache, tmp_path)
        cc(case.offsets, case.neighbours, dev)
        assert cache.stats().misses == -(-case.matrix.nnz // 1024)


@pytest.mark.usefixtures("zero_copy")
@pytest.mark.parametrize(("capacity", "is_cached"), [("64KiB", True), ("16KiB", False)])
def test_pinned_edges_go_past_a_cache_that_holds_few_of_them(dev, tmp_path, capacity, is_cached):
    with ws.Cache(capacity, page_size=512, device=dev) as cache:
        case = Case(*GRAPHS["skewed"], cache, tmp_path)
        assert cc(case.offsets, case.neighbours, dev).values.max() == 0
        stats = cache.stats()
        assert bool(stats.evictions) == is_cached
        assert is_cached or stats.bytes_zero_copy == case.neighbours.nbytes


@pytest.mark.usefixtures("zero_copy")
@pytest.mark.parametrize("name", ["sparse", "skewed", "a hub that ends on a tile's edge"])
def test_searches_past_the_cache_read_just_the_edges_that_they_follow(dev, tmp_path, name):
    with ws.Cache("4KiB", page_size=512, device=dev) as cache:
        vertices, ends = GRAPHS[name]
        beyond = [[vertices] * 3000, np.arange(3000) + vertices]  # so that the file is large enough
        case = Case(vertices + 3000, np.hstack([ends, beyond]), cache, tmp_path)
        found = bfs(case.offsets, case.neighbours, 0, dev)
        assert cache.stats().bytes_read == 4 * found.edges
        distances = sssp(case.offsets, case.neighbours, case.weights, 0, dev).values
        assert np.array_equal(distances, csgraph.dijkstra(case.matrix, indices=0))
        assert np.array_equal(found.values >= 0, np.isfinite(distances))


def test_buffers_work_as_edges_and_weights(dev, cache, tmp_path):
    matrix = Case(*GRAPHS["skewed"], cache, tmp_path).matrix.astype("float32")
    arrays = dev.asarray(matrix.indices.astype("uint32")), dev.asarray(matrix.data)
    found = sssp(matrix.indptr.astype("int64"), *arrays, 0, dev)
    assert np.array_equal(found.values, csgraph.dijkstra(matrix, indices=0))


@pytest.mark.parametrize("algorithm", ["cc", "sssp", "pagerank"])
@pytest.mark.slow
def test_the_kernels_have_no_race(dev, cache, tmp_path, algorithm):
    """The checker's own tests run BFS. Each checked kernel with a cache takes seconds to build."""
    case = Case(150, np.random.default_rng(2).integers(0, 150, (2, 1300)), cache, tmp_path)
    graph = case.offsets, dev.asarray(case.matrix.indices.astype("uint32"))
    run = {
        "cc": lambda: cc(*graph, dev),
        "sssp": lambda: sssp(case.offsets, case.neighbours, case.weights, 0, dev),
        "pagerank": lambda: pagerank(*graph, dev, tolerance=0.1),
    }[algorithm]
    with ws.check(raises=False) as report:
        checked = run()
    assert_clean(report)
    assert checked.values == pytest.approx(run().values)
