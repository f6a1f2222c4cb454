import errno
import json
import os
import shutil
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from warpstore import graph
from warpstore.errors import FormatError
from warpstore.graph import build, text
from warpstore.graph.sources import convert, load

# Written by version 1 from TEXT. Never regenerate it: folders like it must stay readable.
VERSION_1 = Path(__file__).with_name("version1")
TEXT = "% sym posweighted\n30 10 0.5\n10 20 2\n"
EDGES = [(10, 30), (10, 20), (20, 10), (30, 10)]


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "g.txt").write_text(TEXT)
    return path


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("undirected", [False, True])
def test_version_1_is_read_in_place(edges_of, tmp_path, undirected):
    csr = load(str(VERSION_1), tmp_path, weights="auto", undirected=undirected)
    assert (edges_of(csr), csr.weights.read().tolist()) == (EDGES, [0.5, 2, 2, 0.5])
    assert csr.undirected
    assert not list(tmp_path.iterdir())


def test_text_and_folders_convert_to_version_1(source, tmp_path):
    graph.convert(source, tmp_path / "a")
    graph.convert(VERSION_1, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(VERSION_1)
    assert {file.stat().st_mode for file in (tmp_path / "a").iterdir()} == {source.stat().st_mode}


def test_a_bel_set_converts(write_bel, edges_of, tmp_path):
    graph.convert(write_bel([0, 0, 2, 2], [2, 0], np.array([7, 8], "uint32")), tmp_path / "a")
    csr = load(str(tmp_path / "a"), tmp_path, weights="auto")
    assert (edges_of(csr), csr.weights.read().tolist()) == ([(1, 2), (1, 0)], [7, 8])


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_nothing_is_overwritten(source, tmp_path, make):
    make(taken := tmp_path / "taken")
    with pytest.raises(FileExistsError):
        graph.convert(source, taken)
    assert set(tmp_path.iterdir()) == {source, taken}


@pytest.mark.parametrize("interrupted", ["Grouping edges", "Sorting edges", "Saving"])
def test_an_unfinished_folder_is_never_a_graph(source, tmp_path, interrupted):
    def interrupt(stage, done, total):
        if stage == interrupted:
            (staging,) = set(tmp_path.iterdir()) - {source}  # as a kill would leave it
            with pytest.raises(FormatError, match="not a converted graph"):
                graph.load(staging)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(str(source), tmp_path / "a", undirected=False, weights="auto", progress=interrupt)
    assert list(tmp_path.iterdir()) == [source]


def test_memory_does_not_grow_with_the_edges(source, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "BLOCK_EDGES", 1 << 14)
    monkeypatch.setattr(text, "MAX_LINE", 1 << 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    graph.convert(source, tmp_path / "compiled")
    thousand = "".join(f"{i} {i * i % 1000} 1.5\n" for i in range(1000))
    peaks = []
    for repeats in (50, 500):
        source.write_text(thousand * repeats)
        tracemalloc.start()
        try:
            graph.convert(source, tmp_path / str(repeats))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] - peaks[0] < 450_000  # a byte for each added edge


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"version": 2, "edges": None}, "version 2, and this warpstore reads up to version 1"),
        ({"version": "1"}, "has no version"),
        ({"format": "other"}, "does not have the format"),
        ({"undirected": "no"}, "'undirected' is missing or not of type bool"),
        ({"vertices": 2}, r"offsets.npy: its shape is \(4,\)"),
        ({"edges": 5}, "offsets end at 4"),
    ],
)
def test_a_bad_manifest_is_refused(folder, change, problem):
    manifest = folder / "graph.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(FormatError, match=problem):
        graph.load(folder)


@pytest.mark.parametrize(
    ("name", "values", "dtype", "problem"),
    [
        ("offsets", [0, 3, 2, 4], "int64", "fall from 3 to 2"),
        ("offsets", [-1, 2, 3, 4], "int64", "start at -1"),
        ("offsets", [0, 2, 3, 4], "int32", "holds int32, not int64"),
        ("neighbours", [2, 1, 0, 3], "uint32", "edge 3 leads to vertex 3"),
        ("neighbours", [2, 1, 0, 0], ">u4", "endian"),
        ("neighbours", [2, 1, 0], "uint32", "its shape is"),
        ("ids", [10, 30, 30], "uint64", "ids do not rise"),
        ("weights", [1, 1, 1, 1], "int64", "holds int64"),
        ("weights", [1, 1, -1, 1], "float64", "edge 2 is negative"),
    ],
)
def test_a_bad_array_is_refused(folder, name, values, dtype, problem):
    np.save(folder / f"{name}.npy", np.array(values, dtype))
    with pytest.raises(FormatError, match=f"{name}.npy.*{problem}"):
        graph.sssp(folder)


@pytest.mark.parametrize("name", sorted(contents(VERSION_1)))
def test_a_cut_or_missing_file_is_named(folder, name):
    file = folder / name
    for size in (file.stat().st_size - 4, 20, 0, None):
        file.unlink() if size is None else os.truncate(file, size)
        with pytest.raises(FormatError, match=name):
            graph.load(folder)


def test_a_file_system_that_cannot_sync_a_folder(tmp_path, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    graph.convert("rmat:4", tmp_path / "saved")
    with graph.load(tmp_path / "saved") as saved:
        assert saved.num_vertices == 16
