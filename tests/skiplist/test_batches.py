"""Batch calls at sizes that reach every part of the sort, the merge and the search layers."""

import threading
from pathlib import Path

import numpy as np
import pytest
from lists import assert_valid, compact, half_compacted, items

import warpstore as ws
from warpstore.primitives import scan
from warpstore.runtime.queue import Queue
from warpstore.skiplist import key_types


def random_keys(dtype, count, seed=0):
    raw = np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize)
    keys = np.frombuffer(raw, dtype)
    return np.where(np.isnan(keys), keys.dtype.type(0), keys)


@pytest.fixture
def launches(monkeypatch):
    """The names of the internal kernels, and their threads."""
    seen, run = [], Queue.run

    def recording(self, name, threads, *args, **options):
        seen.append((name, threads))
        run(self, name, threads, *args, **options)

    monkeypatch.setattr(Queue, "run", recording)
    return seen


@pytest.mark.parametrize("dtype", key_types.KEY_DTYPES, ids=str)
def test_every_key_type_is_kept_in_order(dev, dtype):
    keys = random_keys(dtype, 7000 if dev.name == "cpu" else 1_000_003)
    index = ws.SkipList(key=dtype, value="int32", device=dev)
    index.insert(keys, np.arange(len(keys)))
    expected, firsts = np.unique(keys, return_index=True)
    held, values = index.range()
    assert np.array_equal(held, expected)
    assert np.array_equal(values, firsts)
    asked = np.concatenate([keys[:500], random_keys(dtype, 500, 1)])
    above = np.searchsorted(expected, asked)
    held, _, found = index.lower_bound(asked)
    assert np.array_equal(found, above < len(expected))
    assert np.array_equal(held, np.append(expected, dtype.type(0))[above])
    assert np.array_equal(index.contains(asked), np.isin(asked, keys))
    assert_valid(index)


@pytest.mark.parametrize("count", [300, 7000], ids=["linked", "merged"])
def test_of_equal_keys_the_first_is_inserted_and_the_last_assigned(dev, count, monkeypatch):
    monkeypatch.setattr(scan, "_SHORT_ROW", 2)
    keys = np.random.default_rng(0).integers(0, 100, count)
    index, model = half_compacted(dev, np.arange(40), capacity=0), {k: k for k in range(40)}
    index.erase([2, 3])
    del model[2], model[3]
    added = index.insert(keys, 100 + np.arange(count)).numpy()
    firsts = [model.setdefault(k, 100 + at) == 100 + at for at, k in enumerate(keys.tolist())]
    assert (added.tolist(), items(index)) == (firsts, sorted(model.items()))
    index.assign(keys + 50, np.arange(count))
    model.update(zip((keys + 50).tolist(), range(count), strict=True))
    assert items(index) == sorted(model.items())
    assert sorted(keys[index.erase(keys).numpy()]) == sorted(set(keys))
    assert_valid(index)


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_runs_that_end_at_the_edges_of_their_layers(dev, dtype):
    largest = np.iinfo(dtype).max
    for count in (0, 1, 3, 4, 7, 8, 9, 31, 32, 63, 64, 65, 511, 512, 1024):
        keys = (largest - 2 * np.arange(count, dtype=dtype))[::-1]
        index = ws.SkipList(key=dtype, value=None, device=dev)
        index.insert(keys)
        assert_valid(compact(index))
        assert index.contains(keys).numpy().all()
        assert np.array_equal(index.lower_bound(keys - 1)[0], keys)
        assert index.erase([0, largest]).numpy().tolist() == [False, count > 0]
        assert largest not in index


def test_a_range_begins_and_ends_anywhere_among_tombstones_and_nodes(dev):
    rng, index = np.random.default_rng(0), ws.SkipList(key="int32", value=None, device=dev)
    index.insert(np.arange(0, 40000, 2))
    index.erase(erased := 2 * rng.choice(20000, 400))
    index.insert(linked := rng.choice(40000, 400))
    expected = np.union1d(np.setdiff1d(np.arange(0, 40000, 2), erased), linked)
    for lo, hi in [(64, 128), (63, 65), (9, 9), (50, 20), (16383, 39999), (-5, 16385)]:
        assert np.array_equal(index.range(lo, hi)[0], expected[(lo <= expected) & (expected < hi)])
    assert index._state._counts().tombstones


def test_sorted_keys_are_not_sorted_again(dev, launches):
    index = ws.SkipList(device=dev)
    index.insert(np.arange(5000) // 2 * 999_983, 1)
    assert len(index) == 2500
    assert sum(threads for _, threads in launches) < 8 * 5000
    assert "primitives/radix_sort.scatter_by_digit" not in dict(launches)
    index.insert(np.arange(5000)[::-1], 1)
    assert "primitives/radix_sort.scatter_by_digit" in dict(launches)


def test_small_calls_do_not_pass_over_a_large_list(dev, launches):
    index = ws.SkipList(device=dev)
    index.insert(np.arange(20000), 1)
    launches.clear()
    for turn in range(5):
        index.assign([turn, 30000 + turn], 2)
        index.erase([100 + turn])
        assert len(index.range(90, 110)[0]) == 19 - turn
    assert max(threads for _, threads in launches) < 100


def test_apply_runs_equal_keys_together(dev):
    rng, index = np.random.default_rng(0), half_compacted(dev, np.arange(10), capacity=0)
    ops, keys = rng.integers(0, 3, 3000), rng.integers(0, 20, 3000)
    values, ok = (each.numpy() for each in index.apply(ops, keys, keys))
    assert np.array_equal(values, np.where(ok & (ops == ws.Op.FIND), keys, 0))
    assert_valid(index)
    change = np.bincount(keys, ok * np.array([1, -1, 0])[ops])
    assert np.array_equal(index.contains(range(20)), (np.arange(20) < 10) + change)


def test_numpy_reads_a_saved_list(dev, tmp_path):
    index = half_compacted(dev, [5, -3, 9], capacity=3, key="int64", value="float32")
    index.save(tmp_path / "list.npz")
    with np.load(tmp_path / "list.npz") as file:
        assert (file["keys"].tolist(), file["values"].tolist()) == ([-3, 5, 9], [-3.0, 5.0, 9.0])
    loaded = ws.SkipList.load(tmp_path / "list.npz", device=dev)
    loaded.reserve(77)
    assert (repr(loaded), items(loaded), loaded.capacity) == (repr(index), items(index), 77)


@pytest.mark.parametrize("name", ["map.npz", "set.npz"])
def test_files_of_version_1_load(dev, name):
    path = Path(__file__).with_name("version1") / name
    with np.load(path) as file:
        assert np.array_equal(ws.SkipList.load(path, device=dev).range()[0], np.sort(file["keys"]))


def test_a_file_that_repeats_a_key_is_refused(dev, tmp_path):
    np.savez(tmp_path / "list.npz", keys=np.array([1.0, 0.0, -0.0]))
    with pytest.raises(ws.FormatError, match="repeats 1 of its keys"):
        ws.SkipList.load(tmp_path / "list.npz", device=dev)


def test_python_threads_share_a_list(dev):
    index, right = ws.SkipList(device=dev), []

    def work_on(own):
        for size in (1500, 20, 1100, 3):
            keys = own + 4 * np.arange(size)
            added, (values, _) = index.insert(keys, keys), index.find(keys)
            right.append(added.numpy().all() and np.array_equal(values, keys))
            right.append(index.erase(keys).numpy().all())

    threads = [threading.Thread(target=work_on, args=[own]) for own in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (right, len(index)) == ([True] * 32, 0)


def test_tensors_on_a_side_stream_with_work_pending(dev):
    if dev.name == "cpu":
        pytest.skip("streams overlap only on a GPU")
    torch = pytest.importorskip("torch")
    index = ws.SkipList(key="uint64", value="float32", device=dev)
    for count in (1 << 20, 100):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            keys = torch.randperm(count, device="cuda")
            index.assign(keys, keys.float() + count)
            torch.cuda._sleep(50_000_000)
            values, found = map(torch.from_dlpack, index.find(keys.flip(0)))
            assert found.all()
            assert torch.equal(values, keys.flip(0).float() + count)


def test_a_limit_gives_the_first_keys_of_a_range(dev):
    index = half_compacted(dev, np.arange(600), capacity=600)
    index.erase(np.arange(10, 200, 3))
    keys = index.range()[0].numpy()
    for lo, hi, limit in [
        (None, None, 0),
        (5, None, 1),
        (9, 590, 300),
        (580, None, 2**70),
        (3, 9, 50),
    ]:
        wanted = keys[(keys >= (lo or 0)) & (keys < (hi or 600))][: min(limit, 600)]
        found, values = index.range(lo, hi, limit=limit)
        assert found.numpy().tolist() == wanted.tolist()
        assert values.numpy().tolist() == index.find(wanted)[0].numpy().tolist()
        assert np.from_dlpack(found, device="cpu").tolist() == wanted.tolist()
    with pytest.raises(ValueError, match="cannot be negative"):
        index.range(limit=-1)
