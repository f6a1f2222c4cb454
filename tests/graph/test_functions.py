"""The public functions of warpstore.graph."""

import gc

import networkx as nx
import numpy as np
import pytest

import warpstore as ws
from warpstore import graph


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def by_id(result):
    return dict(zip(result.vertices.tolist(), result.values.tolist(), strict=True))


@pytest.mark.parametrize("undirected", [False, True])
def test_one_graph_with_loops_and_repeats_matches_networkx(dev, tmp_path, undirected):
    rng = np.random.default_rng(0)
    ids = [2**64 - 1 - 3 * step for step in range(60)]
    ends = [*rng.integers(0, 60, (70, 2)).tolist(), [0, 0], [0, 1], [0, 1], [1, 0]]
    edges = [(ids[a], ids[b], rng.random()) for a, b in ends]
    (path := tmp_path / "g.txt").write_text("".join(f"{a} {b} {w}\n" for a, b, w in edges))
    peer = nx.MultiGraph() if undirected else nx.MultiDiGraph()
    peer.add_weighted_edges_from(edges)

    with graph.load(path, undirected=undirected) as loaded:
        assert (loaded.num_vertices, loaded.undirected) == (len(peer), undirected)
        depths = graph.bfs(loaded, source=ids[0], device=dev)
        distances = graph.sssp(loaded, source=np.uint64(ids[0]), device=dev)
        labels = graph.cc(loaded, device=dev.name, cache="64KiB")
        ranks = graph.pagerank(loaded, device=dev)

    assert by_id(depths) == dict.fromkeys(peer, -1) | nx.shortest_path_length(peer, ids[0])
    lengths = nx.single_source_dijkstra_path_length(peer, ids[0])
    assert by_id(distances) == dict.fromkeys(peer, np.inf) | lengths
    components = nx.connected_components(peer.to_undirected())
    assert by_id(labels) == {vertex: min(each) for each in components for vertex in each}
    expected = nx.pagerank(peer, weight=None, tol=1e-14, max_iter=1000)
    assert by_id(ranks) == pytest.approx(expected, abs=1e-8)


def test_a_path_works_as_a_graph_and_leaves_no_files(dev, scratch):
    vertices, labels = graph.cc("rmat:5", device=dev)
    assert vertices.tolist() == list(range(32))
    assert (vertices.dtype, labels.dtype, labels[0]) == (np.uint64, np.uint64, 0)
    with pytest.raises(FileNotFoundError):
        graph.cc(scratch / "missing.txt", device=dev)
    assert not list(scratch.iterdir())


def test_bad_weights_stop_only_shortest_paths(dev, tmp_path):
    (path := tmp_path / "g.txt").write_text("1 2 5\n2 3 -1\n4 1 1\n")
    with graph.load(path) as loaded:
        assert graph.bfs(loaded, device=dev).values.tolist() == [0, 1, 2, -1]
        with pytest.raises(ws.FormatError, match="line 2: the weight '-1' is negative"):
            graph.sssp(loaded, device=dev)
    with graph.load(path, weights="none") as loaded:
        distances = graph.sssp(loaded, device=dev).values
    assert (distances.tolist(), distances.dtype) == ([0, 1, 2, np.inf], np.float64)


def test_closing_or_dropping_a_graph_removes_its_files(scratch):
    closed, dropped = graph.load("rmat:3"), graph.load("rmat:3")
    assert dropped.num_edges == 128
    closed.close()
    del dropped
    gc.collect()
    assert not list(scratch.iterdir())
    with pytest.raises(ValueError, match="the graph is closed"):
        graph.bfs(closed)


def test_a_graph_outlives_a_change_of_directory(dev, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph.convert("rmat:3", "g")
    with graph.load("g") as loaded:
        monkeypatch.chdir("g")
        assert graph.bfs(loaded, device=dev).values[0] == 0
