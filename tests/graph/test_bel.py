import os
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph

from warpstore import graph
from warpstore.errors import FormatError
from warpstore.graph import build, progress, stored
from warpstore.graph.sources import load

OFFSETS, NEIGHBOURS = [0, 2, 2, 3, 3], [1, 2, 0]
EDGES = [(0, 1), (0, 2), (2, 0)]


def set_count(path, count):
    with Path(path).open("r+b") as file:
        file.write(count.to_bytes(8, "little"))


def test_distances_equal_scipys(dev, write_bel):
    rng = np.random.default_rng(0)
    weights, ends = rng.integers(1, 100, 3000, "uint32"), rng.integers(0, 500, (2, 3000))
    matrix = sparse.csr_array((weights, tuple(ends)), (500, 500))
    name = write_bel(matrix.indptr, matrix.indices, matrix.data)
    found = graph.sssp(name, source=0, device=dev)
    assert np.array_equal(found.values, csgraph.dijkstra(matrix, indices=0))


@pytest.mark.parametrize("name", ["g", "g.bel", "g.bel.col", "g.bel.dst", "g.bel.val"])
def test_a_set_is_read_in_place_by_any_of_its_names(write_bel, edges_of, tmp_path, name):
    write_bel(OFFSETS, NEIGHBOURS)
    csr = load(str(tmp_path / name), tmp_path, weights="auto")
    assert (edges_of(csr), csr.vertices, csr.weights) == (EDGES, 4, None)
    assert csr.neighbours.path == tmp_path / "g.bel.dst"


def test_a_lone_col_file_is_text(read, edges_of):
    assert edges_of(read("1 2\n", name="g.col")) == [(1, 2)]


@pytest.mark.parametrize("count", [0, 4, 6, 2**64 - 1])
def test_the_count_in_col_is_not_trusted(write_bel, edges_of, tmp_path, count):
    set_count(f"{(name := write_bel(OFFSETS, NEIGHBOURS))}.col", count)
    csr = load(name, tmp_path)
    assert (edges_of(csr), csr.vertices) == (EDGES, 4)


def test_padding_after_the_counted_edges_is_left_out(write_bel, edges_of, tmp_path):
    set_count(f"{(name := write_bel(OFFSETS, [*NEIGHBOURS, 99]))}.dst", 3)
    assert edges_of(load(name, tmp_path)) == EDGES


@pytest.mark.parametrize(
    ("weights", "option"),
    [
        (np.array([0, 1, 2**23 - 1], "uint32"), "auto"),
        (np.array([0, 1e-9, np.inf], "float32"), "float32"),
        (np.array([-0.0, 1e-9, 3e9], "float32"), "auto"),
        (np.array([1, 2**30, 2**32 - 1], "uint32"), "uint32"),
    ],
)
def test_the_type_of_the_weights(write_bel, tmp_path, weights, option):
    csr = load(write_bel(OFFSETS, NEIGHBOURS, weights), tmp_path, weights=option)
    assert csr.weights.read().tolist() == weights.tolist()
    assert weights.dtype.name in csr.remarks.weights


def test_a_search_of_a_file_stops_at_its_first_match(write_bel, tmp_path, monkeypatch):
    csr, seen = load(write_bel(OFFSETS, NEIGHBOURS), tmp_path), []
    monkeypatch.setattr(stored, "BLOCK_VALUES", 1)
    monkeypatch.setattr(progress, "threads", lambda: 1)

    def is_two(block):
        seen.extend(block)
        return block == 2

    assert stored.first_where(csr.neighbours, is_two, "", progress.quiet) == (1, 2)
    assert seen == NEIGHBOURS[:2]


@pytest.mark.parametrize(("bad", "fault"), [(-2, "negative"), (np.nan, "not a number")])
def test_bad_weights_are_named(write_bel, bad, fault):
    with pytest.raises(FormatError, match=f"of edge 1 is {fault}"):
        graph.sssp(write_bel(OFFSETS, NEIGHBOURS, np.array([1, bad, 1], "float32")))


@pytest.mark.parametrize(
    ("arrays", "problem"),
    [
        (([], []), "offsets of 0 vertices"),
        (([1, 2, 3], NEIGHBOURS), "start at 1"),
        (([0, 3, 2, 3], NEIGHBOURS), "fall from 3 to 2"),
        (([0, 2, 2**63], NEIGHBOURS), "its last offset is"),
        ((OFFSETS[:3], NEIGHBOURS), "holds 3 values .* end at 2"),
        ((OFFSETS, NEIGHBOURS[:2]), "holds 2 values .* end at 3"),
        ((OFFSETS, [1, 2, 4]), "edge 2 leads to vertex 4"),
        ((OFFSETS, [1, 2**32 + 1, 0]), "edge 1 leads to vertex 4294967297"),
        ((OFFSETS, NEIGHBOURS, np.ones(2, "uint32")), "val holds 2 values"),
        ((OFFSETS, NEIGHBOURS, np.ones(3, "float64")), "val holds 6 values"),
        ((OFFSETS, NEIGHBOURS, np.array([1, 2**30, 1], "uint32")), "may hold uint32 or float32"),
        ((OFFSETS, NEIGHBOURS, np.array([10**9, 0, 12 * 10**8], "uint32")), "--weights uint32"),
    ],
)
def test_a_bad_set_is_refused(write_bel, monkeypatch, arrays, problem):
    monkeypatch.setattr(stored, "BLOCK_VALUES", 2)
    with pytest.raises(FormatError, match=problem):
        graph.load(write_bel(*arrays))


@pytest.mark.parametrize("suffix", ["col", "dst", "val"])
@pytest.mark.parametrize("size", [0, 8, 21])
def test_a_cut_file_is_refused(write_bel, suffix, size):
    name = write_bel(OFFSETS, NEIGHBOURS, np.ones(3, "uint32"))
    os.truncate(f"{name}.{suffix}", size)
    with pytest.raises(FormatError, match=f"{suffix} is cut short"):
        graph.load(name)


def test_a_file_that_changes_after_it_was_checked_is_refused(dev, write_bel):
    with graph.load(write_bel(OFFSETS, NEIGHBOURS)) as loaded:
        write_bel(OFFSETS, [2**31] * 4)
        with pytest.raises(FormatError, match="has changed since"):
            graph.bfs(loaded, device=dev)


def test_making_a_set_undirected_mirrors_its_weights(write_bel, edges_of, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "BLOCK_EDGES", 1)
    name = write_bel(OFFSETS, NEIGHBOURS, np.array([5, 6, 7], "uint32"))
    csr = load(name, tmp_path, undirected=True, weights="auto")
    assert edges_of(csr) == [(0, 1), (0, 2), (0, 2), (1, 0), (2, 0), (2, 0)]
    assert csr.weights.read().tolist() == [5, 6, 7, 5, 6, 7]
