import hashlib
import os

import numpy as np
import pytest

from warpstore.graph import build
from warpstore.graph.rmat import _scramble, rmat
from warpstore.graph.sources import load


def test_the_graph_is_the_same_for_any_cores_and_blocks(tmp_path, monkeypatch, edges_of):
    expected = edges_of(load("rmat:9", tmp_path))
    monkeypatch.setattr(build, "BLOCK_EDGES", 777)
    for cores in (1, 7):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, cores=cores: range(cores))
        assert edges_of(load("rmat:9", tmp_path)) == expected


def test_the_graph_is_the_same_in_every_release():
    """Published figures name a graph only by its scale."""
    assert hashlib.sha256(rmat(20).read(0, 4096)).hexdigest()[:16] == "7390e2fb66b29b3f"


def test_sizes(tmp_path, edges_of):
    directed = load("rmat:8", tmp_path)
    assert (directed.vertices, directed.edges, directed.ids) == (256, 4096, None)
    forward = edges_of(directed)
    backward = [(target, source) for source, target in forward if source != target]
    assert sorted(edges_of(load("rmat:8", tmp_path, undirected=True))) == sorted(forward + backward)


def test_weights_are_uniform_and_leave_the_edges_as_they_are():
    records = rmat(12, weighted=True).read(0, 1 << 16)
    assert np.array_equal(records[:, :2], rmat(12).read(0, 1 << 16))
    assert np.array_equal(records[999:2000], rmat(12, weighted=True).read(999, 2000))
    quartiles = np.quantile(records[:, 2].view("float32"), [0, 0.25, 0.5, 0.75, 1])
    assert quartiles == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.01)


@pytest.mark.parametrize("scale", range(1, 13))
def test_scrambling_is_a_permutation(scale):
    assert sorted(_scramble(v, scale) for v in range(1 << scale)) == list(range(1 << scale))


def test_each_level_picks_quadrants_as_graph500_does_and_on_its_own():
    scale = 13
    unscrambled = np.argsort([_scramble(v, scale) for v in range(1 << scale)])
    sources, targets = unscrambled[rmat(scale).read(0, 16 << scale)].T
    quadrants = [(sources >> bit & 1) * 2 + (targets >> bit & 1) for bit in range(scale)]
    for picks in quadrants:
        assert np.bincount(picks) / len(picks) == pytest.approx([0.57, 0.19, 0.19, 0.05], abs=0.006)
    assert np.corrcoef(quadrants) == pytest.approx(np.eye(scale), abs=0.015)


@pytest.mark.parametrize("name", ["rmat:", "rmat:x", "rmat:-1", "rmat:0", "rmat:32", "rmat:1.5"])
def test_a_bad_scale_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"(?i)scale"):
        load(name, tmp_path)
