"""Kernels on a store, and its get, in CUDA graphs."""

import contextlib
import errno
import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_graphs import capturing, overwrite
from stores import as_dict, create, fill, flip, items, noise, reopen, stored

import warpstore as ws
from warpstore.arrays import append_file
from warpstore.compiler import numba_cuda
from warpstore.store import index

cuda = numba_cuda.load()

BUMP = """#include <warpstore.cuh>
__global__ void bump(ws::Store<unsigned> store, const unsigned long long* keys, bool* done) {
  unsigned row[16];
  (void)store.get(keys[threadIdx.x], row);
  for (unsigned& value : row) ++value;
  done[threadIdx.x] = store.put(keys[threadIdx.x], row);
}"""


@ws.jit
def bump_in_python(store, keys, done):
    at = cuda.threadIdx.x
    row = cuda.local.array(16, np.uint32)
    store.get(keys[at], row)
    for column in range(16):
        row[column] += 1
    done[at] = store.put(keys[at], row)


class CapturedGet:
    def __init__(self, dev, store, count=4):
        self.keys = dev.zeros(count, "int64")
        store.get(self.keys)
        with capturing(dev) as self.graph:
            self.rows, self.found = store.get(self.keys)

    def replay(self, keys):
        overwrite(self.keys, keys)
        self.graph.replay()

    def check(self, keys, wanted):
        self.replay(keys)
        assert self.rows.numpy().tobytes() == b"".join(wanted.get(k, bytes(64)) for k in keys)
        assert self.found.numpy().tolist() == [key in wanted for key in keys]

    def assert_nothing_found(self):
        assert not self.rows.numpy().any()
        assert not self.found.numpy().any()


def captured_bump(dev, store, keys, kernel=None):
    kernel, done = kernel or dev.compile(BUMP, "bump"), dev.zeros(len(keys), bool)
    keys = dev.asarray(np.array(keys, "uint64"))
    with capturing(dev) as graph:
        kernel.launch(1, len(keys), store, keys, done)
    return graph, done


def counts(store):
    keys, rows = store.range()
    return dict(zip(keys.numpy().tolist(), rows.numpy()[:, 0].tolist(), strict=True))


def test_a_get_is_replayed_after_puts_erases_growth_and_compaction(dev, store, monkeypatch):
    monkeypatch.setattr(append_file, "LEAST_REACH", 8192)
    get, keys = CapturedGet(dev, store), [1, 2, 700, 2999]
    get.check(keys, wanted := {})
    for seed, added in enumerate((range(3), range(1, 3), range(3000), range(600, 800))):
        wanted |= fill(store, added, seed)
        get.check(keys, wanted)
    store.erase(np.arange(2, 2500))
    wanted = {key: row for key, row in wanted.items() if not 2 <= key < 2500}
    get.check(keys, wanted)
    store.compact()
    get.check([0, 2500, 5, 2999], wanted)


def test_a_replayed_get_reports_damage_and_bad_keys_and_then_works(dev, store, path):
    wanted, get = fill(store, range(600)), CapturedGet(dev, store)
    flip(path / "rows", 70 * 64)
    for key, error, message in (
        (70, ws.CorruptionError, "row of the key 70"),
        (-3, ws.KernelError, "the key -3 does not fit"),
    ):
        get.replay(key)
        with pytest.raises(error, match=message):
            dev.synchronize()
        get.assert_nothing_found()
        get.check([1, 71, 599, 600], wanted)


@pytest.mark.parametrize("kernel", [None, bump_in_python], ids=["C++", "Python"])
def test_each_commit_takes_the_replays_since_the_last(dev, store, kernel):
    graph, _ = captured_bump(dev, store, [5, 6], kernel)
    store.put([5], np.full((1, 16), 10))  # nothing is pending until a replay
    for step in (1, 2):
        graph.replay()
        with pytest.raises(ws.Error, match="2 writes from kernels pending"):
            store.erase([9])
        store.commit(tag=step)
        store.erase([9])
    with store.batch():
        graph.replay()
    with pytest.raises(KeyError), store.batch():  # noqa: PT012
        graph.replay()
        raise KeyError
    store.compact()
    graph.replay()
    del graph
    store.commit()
    assert counts(store) == {5: 14, 6: 4}


def test_replays_that_fill_the_staging_area_lose_only_their_batch(dev, path):
    with create(path, dev, staging=3 * 73) as store:
        graph, _ = captured_bump(dev, store, [5, 6])
        graph.replay(), graph.replay()
        with pytest.raises(ws.CapacityError, match="staging area"):
            store.commit()
        graph.replay()
        store.commit()
        assert counts(store) == {5: 1, 6: 1}


def test_a_replay_after_closing_reads_zeros_and_writes_nothing(dev, store, path):
    wanted = fill(store, range(9))
    get, (graph, done) = CapturedGet(dev, store), captured_bump(dev, store, [5, 6])
    get.check([1, 2, 3, 4], wanted)
    graph.replay()
    with pytest.raises(ValueError, match="closed with 2 writes from kernels pending"):
        store.close()
    gc.collect()
    for each in (get.graph, graph):
        each.replay()
        with pytest.raises(ws.KernelError, match=r"replayed after the store .* had been closed"):
            dev.synchronize()
    get.assert_nothing_found()
    assert not done.numpy().any()
    assert stored(path)[0] == wanted


@pytest.mark.parametrize("ending", ["closed", "cannot reopen"])
def test_a_replay_that_cannot_read_writes_to_no_other_container(dev, store, path, system, ending):
    source = """#include <warpstore.cuh>
    __global__ void copy(ws::Store<const unsigned> from, ws::Store<unsigned> to, bool* done) {
      unsigned row[16];
      (void)from.get(1, row);
      *done = to.put(1, row);
    }"""

    def fail_and_delete(real, descriptor):
        (path / "keys").unlink(missing_ok=True)
        return -errno.EIO

    copy, done = dev.compile(source, "copy"), dev.asarray(np.ones(1, bool))
    fill(store, [1])
    with create(path.with_name("other"), dev) as other:
        with capturing(dev) as graph:
            copy.launch(1, 1, store, other, done)
        if ending == "cannot reopen":
            system.replace("fdatasync", fail_and_delete)
            with pytest.raises(ws.StorageError):
                fill(store, [2])
            system.restore()
        else:
            store.close()
        graph.replay()
        with pytest.raises(ws.KernelError, match="had been closed"):
            dev.synchronize()
        assert not done.numpy().any()
        with pytest.raises(ws.KernelError, match="discarded"):
            other.commit()
        assert not len(other)
    with contextlib.suppress(ws.StorageError):
        store.close()


def test_a_graph_keeps_a_store_that_was_dropped(dev, store, path):
    wanted = fill(store, range(9))
    store.close()
    get = CapturedGet(dev, reopen(path, dev, mode="r"))
    gc.collect()
    get.check([1, 2, 3, 9], wanted)


@pytest.mark.parametrize("failing", ["rows", "log", "index"])
def test_a_replay_does_not_see_a_commit_that_failed(dev, store, path, system, monkeypatch, failing):
    def apply_and_fail(*arguments, apply=index.apply):
        apply(*arguments)
        raise ws.CapacityError("no room")

    wanted, get = fill(store, range(3)), CapturedGet(dev, store)
    with monkeypatch.context() as patch:
        if failing == "index":
            patch.setattr(index, "apply", apply_and_fail)
        else:
            system.fail("fdatasync", errno.EIO, path / failing)
        with pytest.raises(ws.Error):
            fill(store, range(4), seed=1)
    system.restore()
    get.check([0, 1, 2, 3], wanted)
    wanted |= fill(store, [3], seed=2)
    get.check([0, 1, 2, 3], wanted)


def test_ctrl_c_as_a_store_reopens_shows_no_replay_the_failed_commit(dev, store, monkeypatch):
    def apply_and_fail(*arguments, apply=index.apply):
        apply(*arguments)
        patch.undo()
        sys.settrace(interrupt)
        raise ws.CapacityError("no room")

    def interrupt(frame, event, argument):
        if (frame.f_back.f_code.co_name, frame.f_code.co_name) == ("_reopen", "update_graphs"):
            raise KeyboardInterrupt

    wanted, get = fill(store, range(3)), CapturedGet(dev, store)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(index, "apply", apply_and_fail)
            with pytest.raises(KeyboardInterrupt):
                fill(store, range(4), seed=1)
    finally:
        sys.settrace(None)
    get.check([0, 1, 2, 3], wanted)


def test_other_calls_refuse_a_capture_and_leave_it_whole(dev, store, path):
    keys, rows = dev.asarray(np.array([1])), dev.asarray(noise(store, 1))
    store.put(keys, rows)
    other = create(path.with_name("other"), dev)
    with capturing(dev) as graph:
        for call in (
            lambda: store.put(keys, rows),
            lambda: store.add_at(keys, rows),
            lambda: store.erase(keys),
            lambda: store.batch().__enter__(),
            lambda: store.commit(tag=1),
            lambda: store.get([1]),
            lambda: create(path.with_name("new"), dev),
            store.range,
            store.compact,
        ):
            with pytest.raises(ws.DeviceError, match="cannot be captured in a CUDA graph"):
                call()
        other.close()
        found, _ = store.get(keys)
    graph.replay()
    assert as_dict([1], found.numpy()) == as_dict([1], rows.numpy()) == items(store)
    assert store.tag is None
    assert not path.with_name("new").exists()


@pytest.mark.parametrize(
    ("function", "entry"), [("update_graphs", 0), ("update_graphs", 2), ("lease", 0)]
)
def test_a_graphs_writes_are_committed_after_ctrl_c(dev, store, function, entry):
    def interrupt(frame, event, argument):
        if frame.f_code.co_name == function and next(entries) == entry:
            raise KeyboardInterrupt

    (graph, _), entries = captured_bump(dev, store, [5]), itertools.count()
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), store.batch():
            raise KeyError
    finally:
        sys.settrace(None)
    graph.replay()
    store.commit()
    assert counts(store) == {5: 1}


def test_writes_that_go_with_a_batch_whose_end_was_interrupted_are_reported(dev, store):
    def interrupt(frame, event, argument):
        raise KeyboardInterrupt

    graph, _ = captured_bump(dev, store, [5])
    with pytest.raises(KeyboardInterrupt), store.batch():
        sys.settrace(interrupt)
    graph.replay()
    with pytest.raises(ws.KernelError, match="discarded"):
        store.commit()
    graph.replay()
    store.commit()
    assert counts(store) == {5: 1}


def test_another_threads_failed_batch_loses_nothing_if_there_was_no_replay(dev, store):
    def fail():
        with contextlib.suppress(KeyError), store.batch():
            raise KeyError

    graph, _ = captured_bump(dev, store, [5])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(fail).result()
    graph.replay()
    store.commit()
    assert counts(store) == {5: 1}
