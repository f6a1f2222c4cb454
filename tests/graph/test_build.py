import os
import shutil
import tracemalloc

import numpy as np
import pytest

from warpstore.errors import StorageError
from warpstore.graph import build, records
from warpstore.graph.progress import quiet
from warpstore.graph.records import Edges


def edges(vertices, pairs, undirected=False):
    pairs = np.asarray(pairs, np.uint32).reshape(-1, 2)
    return Edges(vertices, len(pairs), lambda a, b: pairs[a:b], undirected=undirected)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(build, "BLOCK_EDGES", 64)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize("vertices", [1, 2, 64, 65, 5000])
def test_build_is_a_stable_sort_by_source(tmp_path, edges_of, vertices, undirected):
    # Cubing makes hubs, and leaves some buckets empty.
    pairs = (np.random.default_rng(vertices).random((1500, 2)) ** 3 * vertices).astype(int).tolist()
    expected = []
    for source, target in pairs:
        expected.append((source, target))
        if undirected and source != target:
            expected.append((target, source))

    csr = build.build(edges(vertices, pairs, undirected), tmp_path, quiet)

    assert edges_of(csr) == sorted(expected, key=lambda edge: edge[0])
    assert (csr.vertices, csr.edges) == (vertices, len(expected))
    assert (csr.offsets.dtype, np.load(csr.neighbours.path).dtype) == (np.int64, np.uint32)
    assert list(tmp_path.iterdir()) == [csr.neighbours.path]


def test_a_graph_may_have_no_edges(tmp_path):
    csr = build.build(edges(3, []), tmp_path, quiet)
    assert csr.offsets.tolist() == [0, 0, 0, 0]
    assert np.load(csr.neighbours.path).shape == (0,)
    assert csr.first_with_edges() == 0


def test_two_graphs_share_a_folder(tmp_path, edges_of):
    first = build.build(edges(3, [(2, 1)]), tmp_path, quiet)
    second = build.build(edges(3, [(1, 0)]), tmp_path, quiet)
    assert (edges_of(first), edges_of(second)) == ([(2, 1)], [(1, 0)])
    assert (first.first_with_edges(), second.first_with_edges()) == (2, 1)


def test_memory_does_not_grow_with_the_edges_even_of_one_vertex(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "BLOCK_EDGES", 1 << 15)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    build.build(edges(2, [(0, 1)]), tmp_path, quiet)  # compiles
    star = Edges(100, 1 << 22, lambda a, b: np.zeros((b - a, 2), np.uint32))
    tracemalloc.start()
    try:
        csr = build.build(star, tmp_path, quiet)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < csr.neighbours.nbytes / 8


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("interrupted", ["Grouping edges", "Sorting edges"])
def test_an_interrupted_build_leaves_nothing(tmp_path, interrupted):
    def interrupt(stage, done, total):
        if stage == interrupted and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build.build(edges(1000, np.arange(1000)), tmp_path, interrupt)
    assert not list(tmp_path.iterdir())


def test_a_graph_too_large_for_the_disk_is_refused_before_any_work(tmp_path):
    too_many = Edges(2, shutil.disk_usage(tmp_path).total, read=None)
    with pytest.raises(StorageError, match="sorting the edges needs"):
        build.build(too_many, tmp_path, quiet)


@pytest.mark.usefixtures("small_blocks")
def test_pieces_are_read_in_batches(tmp_path, monkeypatch, edges_of):
    """There is a piece for each block and bucket, so their number is quadratic in the edges."""
    pairs = np.random.default_rng(0).integers(0, 64, (8192, 2))
    sizes, place = [], build._place
    monkeypatch.setattr(records, "_RECORDS_AT_ONCE", 50)
    monkeypatch.setattr(
        build, "_place", lambda *given: (sizes.append(len(given[0])), place(*given))
    )
    csr = build.build(edges(64, pairs), tmp_path, quiet)
    assert edges_of(csr) == sorted(map(tuple, pairs.tolist()), key=lambda edge: edge[0])
    assert len(sizes) <= 8192 // 50 + 64
    assert max(sizes) < 50 + 64


def test_a_scratch_file_that_fails_is_an_error(tmp_path):
    def read(descriptor, stop):
        return list(records.read_pieces(np.array([descriptor]), np.array([[1, stop]]), 2))

    with records.record_file(tmp_path) as file:
        file.append(np.arange(6, dtype=np.uint32).reshape(3, 2))
        assert read(file.fileno(), 3)[0].tolist() == [[2, 3], [4, 5]]
        with pytest.raises(StorageError, match="cut short"):
            read(file.fileno(), 4)
    with pytest.raises(StorageError, match="could not be read: Bad file descriptor"):
        read(-1, 3)
