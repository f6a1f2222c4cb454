"""Arrays in CUDA graphs, whose replays the host does not see."""

import gc
import os
import time

import numpy as np
import pytest
from cuda_graphs import capturing, overwrite
from support import copy_into, run_script, same_bytes, saved

import warpstore as ws

SHAPE = 300, 20  # six times the cache


class Step:
    """A graph that writes `values` to the rows of `y` at `indices`."""

    def __init__(self, dev, y, write=ws.Array.__setitem__):
        self.indices, self.values = dev.zeros(3, "int64"), dev.zeros((3, *y.shape[1:]), y.dtype)
        with capturing(dev) as self.graph:
            write(y, self.indices, self.values)

    def __call__(self, indices, values):
        overwrite(self.indices, indices)
        overwrite(self.values, values)
        self.graph.replay()

    def destroy(self):
        dev, graphs = self.indices.device, self.indices.device._runtime.captures.by_id
        number = max(graphs)
        del self.graph
        while number in graphs:  # the driver says so from a thread of its own
            time.sleep(0.001)
            dev.synchronize()


@pytest.fixture
def y(cache, path):
    return cache.create(path, SHAPE, "int32")


@pytest.fixture
def joined(cache, tmp_path):
    """Two writable parts, and their concatenation."""
    parts = [cache.create(tmp_path / f"{n}.npy", SHAPE, "int32") for n in range(2)]
    return *parts, cache.concatenate(parts)


def test_gathers_are_replayed_with_misses_and_evictions(served, path):
    data, rng = saved(path, SHAPE), np.random.default_rng(0)
    rows, columns = served.zeros(40, "int64"), served.zeros(40, "int32")
    out = served.zeros((40, 20), "uint32")

    def keys(rows, columns):
        return rows, (rows, slice(3)), (rows, columns), np.s_[:, ::-7], 7, [9, 2], np.int8(-1)

    with ws.Cache(8 * 512, page_size=512, device=served) as cache:
        x = cache.open(path)
        with capturing(served) as graph:
            results = [x[key] for key in keys(rows, columns)]
            x.take(rows, out=out)
        assert x.stats().misses == 0
        for _ in range(3):
            new = rng.integers(-300, 300, 40), rng.integers(20, size=40)
            overwrite(rows, new[0])
            overwrite(columns, new[1])
            graph.replay()
            for result, key in zip([*results, out], [*keys(*new), new[0]], strict=True):
                assert same_bytes(result, data[key])
            stats = x.stats(reset=True)
            assert min(stats.misses, stats.evictions) > 0


def test_writes_are_replayed_with_new_indices_and_values(dev, y, path):
    model, rng = np.zeros(SHAPE, "int32"), np.random.default_rng(0)
    rows, values = dev.zeros(50, "int64"), dev.zeros((50, 20), "int32")
    with capturing(dev) as graph:
        y[rows] = values
        y.add_at((rows, slice(None, None, 3)), 1000)
        y[[5, 2], 1:3] = [7, 8]
    for _ in range(3):
        overwrite(rows, chosen := rng.integers(300, size=50))
        overwrite(values, new := rng.integers(100, size=(50, 20)))
        graph.replay()
        model[chosen] = new
        np.add.at(model, (chosen, slice(None, None, 3)), 1000)
        model[[5, 2], 1:3] = [7, 8]
        y.flush()
        assert np.array_equal(np.load(path), model)


@pytest.mark.parametrize("is_destroyed", [False, True])
@pytest.mark.parametrize("ending", ["flush", "close", "cache.flush", "cache.close"])
def test_what_a_replay_writes_after_a_flush_is_flushed(dev, cache, y, path, ending, is_destroyed):
    step = Step(dev, y)
    y.flush()
    step([1, 2, 3], 5)
    if is_destroyed:
        step.destroy()
    getattr(cache if "." in ending else y, ending.removeprefix("cache."))()
    assert np.load(path)[:5, 0].tolist() == [0, 5, 5, 5, 0]


def test_a_dropped_array_is_flushed_once_its_graph_is_gone(dev, cache, path):
    step = Step(dev, cache.create(path, SHAPE, "int32"))
    cache.flush()
    step([1, 2, 3], 5)
    step.destroy()
    gc.collect()
    assert np.load(path)[1:4].all()


def test_replays_are_flushed_at_exit(dev, path):
    script = """
import sys, warpstore as ws
from cuda_graphs import capturing
y = ws.Cache("32KiB").create(sys.argv[1], 9, "uint32")
with capturing(ws.device()) as graph:
    y[2:] = 5
y.flush()
graph.replay()
"""
    done = run_script(script, dev, path)
    assert (done.returncode, done.stderr) == (0, "")
    assert np.load(path).tolist() == [0, 0] + [5] * 7


@pytest.mark.parametrize(
    "write",
    [ws.Array.__setitem__, ws.Array.add_at, lambda y, i, _: y.add_at((i, slice(0, 20, 2)), 5)],
)
def test_a_bad_index_stops_its_own_replay_and_no_later_one(dev, y, path, write):
    step = Step(dev, y, write)
    for row in (1, 4):
        step([0, 300, 9], 5)
        with pytest.raises(IndexError, match="index 300"):
            dev.synchronize()
        step([row, row + 1, row + 2], 5)
    y.flush()
    assert np.load(path)[:10, 0].tolist() == [0, 5, 5, 5, 5, 5, 5, 0, 0, 0]


def test_a_replay_reads_a_rewritten_file_after_any_other_launch(dev, cache, path):
    saved(path, SHAPE)
    x = cache.open(path)
    with capturing(dev) as graph:
        row = x[0]
    for value in (1, 2):
        graph.replay()
        dev.synchronize()
        np.load(path, mmap_mode="r+")[:] = value
        os.utime(path, ns=(value, value))
        x._opened().paged.watch.next_poll = x._opened().quiet_until = 0
        x[-1]
        graph.replay()
        assert (row.numpy() == value).all()


def test_a_changed_file_can_be_captured_with_another(dev, cache, y, tmp_path):
    saved(other := tmp_path / "other.npy", SHAPE)
    x = cache.open(other)
    x[0].numpy()
    np.load(other, mmap_mode="r+")[:] = 7
    os.utime(other, ns=(1, 1))
    x._opened().paged.watch.next_poll = x._opened().quiet_until = 0
    with capturing(dev) as graph:
        y[0] = 1
        row = x[0]
    graph.replay()
    assert (row.numpy() == 7).all()


def test_calls_that_need_the_host_refuse_and_leave_the_capture_whole(dev, cache, y, path):
    mask, rows = dev.asarray(np.ones(300, bool)), dev.asarray(np.array([1, 2]))
    row = dev.zeros(20, "int32")
    calls = [
        lambda: y[np.array([1, 2])],
        lambda: y[rows, np.array([3, 1])],
        lambda: y[[np.array([1, 5])]],
        lambda: y[mask],
        lambda: y.__setitem__(rows, np.ones((2, 20))),
        lambda: y.add_at(rows, row),
        lambda: y.prefetch(rows),
        lambda: cache.open(path),
        lambda: cache.create(path.with_name("new"), 3, "int32"),
        lambda: cache.concatenate([y]),
        lambda: ws.Cache("32KiB", device=dev),
        *(y.flush, y.stats, cache.flush, cache.stats),
    ]
    with capturing(dev) as graph:
        for call in calls:
            with pytest.raises(ws.DeviceError, match="cannot be captured in a CUDA graph"):
                call()
        y.add_at(rows, 3)
    graph.replay()
    assert y[:4, 0].numpy().tolist() == [0, 3, 3, 0]


def test_a_cache_that_no_graph_uses_closes_during_a_capture(dev, cache, y, path):
    y[0] = 4
    with capturing(dev):
        dev.zeros(1, "int32")
        cache.close()
    assert np.load(path)[0].all()


def test_arrays_that_overlap_are_read_in_one_graph(dev, joined):
    first, second, whole = joined
    second[0] = 4
    with capturing(dev) as graph:
        results = first[0, 0], whole[300, 0], second[0, 0]
    graph.replay()
    assert [each.numpy() for each in results] == [0, 4, 4]
    with pytest.raises(ws.DeviceError, match="cannot be written while a CUDA graph uses"):
        second[0] = 5


def test_a_part_follows_the_replays_that_write_its_concatenation(dev, cache, joined, tmp_path):
    first, second, whole = joined
    first[0], second[0]
    step = Step(dev, whole)
    later = cache.open(tmp_path / "1.npy", dtype="int32", offset=4096, shape=5)
    for value in (1, 2):
        step([0, 300, 301], value)
        assert [first[0, 0].numpy(), second[0, 0].numpy(), later[0].numpy()] == [value] * 3
    with pytest.raises(ws.DeviceError, match="cannot be written while a CUDA graph uses"):
        first[0] = 9
    with capturing(dev):
        dev.zeros(1, "int32")
        with pytest.raises(ws.DeviceError, match="cannot be captured while a CUDA graph writes"):
            first[0]


def test_a_part_can_be_written_once_the_graph_is_gone(dev, joined):
    first, _, whole = joined
    step = Step(dev, whole)
    step([0, 1, 2], 1)
    step.destroy()
    first[1] = 2
    assert whole[:3, 0].numpy().tolist() == [1, 2, 1]


def test_closing_a_captured_concatenation_costs_its_parts_nothing(dev, joined, tmp_path):
    first, _, whole = joined
    step = Step(dev, whole)
    step([0, 1, 2], 1)
    whole.close()
    first[1] = 2
    first.flush()
    assert np.load(tmp_path / "0.npy")[:3, 0].tolist() == [1, 2, 1]


@pytest.mark.parametrize("closes_cache", [False, True])
def test_a_replay_after_a_close_reaches_no_file(dev, path, tmp_path, closes_cache):
    data = saved(path, SHAPE, "int32")
    cache = ws.Cache(8 * 512, page_size=512, device=dev)
    y, rows = cache.open(path, mode="r+"), dev.asarray(np.array([0, 200]))
    with capturing(dev) as graph:
        out = y[rows]
        y[rows] = 0
    y[rows].numpy()
    (cache if closes_cache else y).close()
    with ws.Cache(8 * 512, page_size=512, device=dev) if closes_cache else cache as other:
        others = saved(tmp_path / "other.npy", SHAPE, "int32", seed=1)
        heir = other.open(tmp_path / "other.npy", mode="r+")  # it takes the volume's number
        heir[rows].numpy()
        for _ in range(2):
            graph.replay()
            with pytest.raises(ws.KernelError, match=r"replayed after .*x\.npy.* closed"):
                dev.synchronize()
            assert not out.numpy().any()
        assert same_bytes(heir[:], others)
    assert np.array_equal(np.load(path), data)
    assert np.array_equal(np.load(tmp_path / "other.npy"), others)


def test_a_replay_gives_no_other_file_the_pages_of_a_failed_close(dev, cache, y, tmp_path):
    def fail(*arguments):
        raise ws.KernelError("no launch")

    data = saved(innocent := tmp_path / "innocent.npy", SHAPE)
    saved(tmp_path / "read.npy", SHAPE)
    x = cache.open(tmp_path / "read.npy")
    with capturing(dev) as graph:
        x[:]
    y[:20] = 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warpstore.arrays.volumes.Volumes._run", fail)
        with pytest.raises(ws.KernelError, match="no launch"):
            y.close()
    with cache.open(innocent, mode="r+"):
        graph.replay()
        with pytest.raises(ws.StorageError, match="refused"):
            dev.synchronize()
    assert np.array_equal(np.load(innocent), data)


def test_zeros_from_a_closed_array_are_not_written_to_another(dev, cache, path, tmp_path):
    data = saved(path, 2000)
    x, y = cache.open(path), cache.create(tmp_path / "y.npy", 2000, "uint32")
    with capturing(dev) as graph:
        copy_into(y, x)
    graph.replay()
    x.close()
    graph.replay()
    with pytest.raises(ws.KernelError, match="closed"):
        dev.synchronize()
    y.close()
    assert np.array_equal(np.load(tmp_path / "y.npy"), data)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_closed_writer_writes_nothing_while_its_bytes_stay_open(dev, cache, y, path, mode):
    other, step = cache.open(path, mode=mode), Step(dev, y)
    step([0, 1, 2], 1)
    y.close()
    step([0, 1, 2], 2)
    with pytest.raises(ws.KernelError, match="closed"):
        dev.synchronize()
    assert (other[:3].numpy() == 1).all()
    other.close()
    assert (np.load(path)[:3] == 1).all()


def test_a_graph_outlives_the_recovery_from_a_stopped_kernel(cpu, path):
    data = saved(path, SHAPE)
    source = "__global__ void k(ws::Array<const unsigned> x) { if (x[0]) __trap(); }"
    stop = cpu.compile(f"#include <warpstore.cuh>\n{source}", "k")
    with ws.Cache(8 * 512, page_size=512, device=cpu) as cache:
        x = cache.open(path)
        with capturing(cpu) as graph:
            rows = x[::9]
        graph.replay()
        with pytest.raises(ws.KernelError):
            stop.launch(1, 1, x), cpu.synchronize()
        graph.replay()
        assert same_bytes(rows, data[::9])
