"""One array's slow I/O, or its failure, does not reach the threads that use others."""

import contextlib
import errno
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support import copy_into, pick, same_bytes, saved
from system import members

import warpstore as ws
from warpstore.arrays import array, gather, multifile_writer
from warpstore.io import gc_pause, watch
from warpstore.runtime.resource_table import ResourceTable

SHAPE = 64, 128  # a row to a page, and eight times the cache
PATIENCE = 60
MOMENT = 0.2  # for another thread to get as far as it can


@pytest.fixture
def other():
    """One thread, which stays alive between its calls."""
    with ThreadPoolExecutor(1) as pool:
        yield pool


@contextlib.contextmanager
def held_in_sync(system, other, call):
    """Run a block while another thread's call is in its first fdatasync."""
    entered, released, timed_out = threading.Event(), threading.Event(), threading.Event()

    def slow(real, descriptor):
        entered.set()
        if not released.wait(PATIENCE):
            timed_out.set()
        return real(descriptor)

    system.replace("fdatasync", slow)
    running = other.submit(call)
    try:
        assert entered.wait(PATIENCE)
        yield
    finally:
        released.set()
    running.result()
    assert not timed_out.is_set(), "the block waited for the sync"


@pytest.mark.parametrize("layout", [None, "replicate"])
@pytest.mark.parametrize("slow", ["flush", "close", "cache.flush", "create", "drop"])
def test_a_slow_sync_stalls_no_other_container(dev, cache, system, other, tmp_path, slow, layout):
    writers = [cache.create(members(tmp_path, layout), SHAPE, "int32", layout=layout)]
    writers[0][:3] = 1
    new = [tmp_path / "a", tmp_path / "b"] if layout else tmp_path / "a"
    calls = {
        "flush": lambda: writers[0].flush(),
        "close": lambda: writers[0].close(),
        "cache.flush": cache.flush,
        "create": lambda: cache.create(new, SHAPE, "int32", layout=layout).close(),
        "drop": writers.clear,
    }
    index = ws.SkipList(device=dev)
    with ws.Cache("32KiB", device=dev) as second:
        arrays = [
            e.create(tmp_path / f"z{n}", SHAPE, "int32") for n, e in enumerate([cache, second])
        ]
        with held_in_sync(system, other, calls[slow]):
            for z in arrays:
                z[np.arange(63, 0, -2)] = 7
                assert z[:, 0].numpy().tolist() == [0, 7] * 32
                assert z.stats().evictions or z is arrays[1]
            assert cache.stats().misses
            index.insert([3], [4])
            assert len(index) == 1


@pytest.mark.parametrize("layout", [None, "stripe", "replicate"])
def test_a_write_during_a_sync_is_left_for_the_next_flush(cache, system, disk, other, layout):
    y = cache.create(members(disk.folder, layout), SHAPE, "int32", layout=layout)
    y[:] = 1
    entered, released = threading.Event(), threading.Event()

    def slow(real, descriptor):
        status = disk.fdatasync(real, descriptor)  # what is written from here on is not on the disk
        entered.set()
        released.wait(PATIENCE)
        return status

    system.replace("fdatasync", slow)
    flushing = other.submit(y.flush)
    assert entered.wait(PATIENCE)
    y[:] = 2  # most of it is evicted, and the rest stays dirty
    y[0].numpy()
    released.set()
    flushing.result()
    assert cache.open(members(disk.crash(), layout))[:].numpy().all()
    y.flush()
    assert (cache.open(members(disk.crash(), layout))[:].numpy() == 2).all()


def test_an_array_takes_no_write_while_its_close_syncs(cache, system, other, path):
    y = cache.create(path, SHAPE, "int32")
    y[0] = 1
    with held_in_sync(system, other, y.close), pytest.raises(ValueError, match="closed"):
        y[0] = 2
    assert (np.load(path)[0] == 1).all()


@pytest.mark.parametrize("call", ["flush", "close", "drop"])
def test_a_view_that_opens_an_array_does_not_deadlock_with_a_sync(
    cache, system, other, path, tmp_path, call
):
    saved(path, SHAPE)
    x, writers = cache.open(path), [cache.create(tmp_path / "y.npy", SHAPE, "int32")]
    writers[0][0] = 1
    is_viewing = threading.Event()

    def open_in_a_view():
        with x.view():
            is_viewing.set()
            cache.open(path)

    slow = writers.clear if call == "drop" else lambda: getattr(writers[0], call)()
    with ThreadPoolExecutor(2) as pool:
        with held_in_sync(system, other, slow):
            calls = [pool.submit(cache.flush)]
            wait(calls, MOMENT)
            calls.append(pool.submit(open_in_a_view))
            assert is_viewing.wait(PATIENCE if call == "flush" else MOMENT) == (call == "flush")
        for each in calls:
            each.result()
    cache.flush()


def test_a_view_that_opens_an_array_does_not_deadlock_with_closing_a_dropped_one(
    cache, other, path, monkeypatch
):
    saved(path, SHAPE)
    x, real, calls = cache.open(path), cache._page_cache._close_dropped, []

    def open_in_a_view():
        with x.view():
            cache.open(path)

    def view_first():
        if not calls:
            calls.append(other.submit(open_in_a_view))
            wait(calls, MOMENT)
        real()

    cache.open(path)  # which the next open closes
    monkeypatch.setattr(cache._page_cache, "_close_dropped", view_first)
    cache.open(path)
    calls[0].result()


def test_a_view_may_open_just_as_a_dropped_array_is_closed(
    cache, other, path, tmp_path, monkeypatch
):
    saved(path, SHAPE)
    x, y = cache.open(path), cache.create(tmp_path / "y.npy", SHAPE, "int32")
    y[0] = 1
    is_viewing, real, views = threading.Event(), ResourceTable._close, []

    def open_in_a_view():
        with x.view():
            is_viewing.set()
            time.sleep(MOMENT)
            cache.open(path)

    def view_first(*arguments):
        views.append(other.submit(open_in_a_view))
        assert is_viewing.wait(PATIENCE)
        real(*arguments)

    monkeypatch.setattr(ResourceTable, "_close", view_first)
    del y
    views[0].result()
    cache.flush()
    assert (np.load(tmp_path / "y.npy")[0] == 1).all()


def test_a_flush_does_not_count_on_an_assignment_that_is_under_way(
    cache, system, other, path, monkeypatch
):
    y, real, flushes = cache.create(path, SHAPE, "int32"), array.scatter, []
    system.fail("pwrite", errno.ENOSPC)
    y[:] = 1
    with pytest.raises(ws.StorageError):
        y.flush()
    system.restore()

    def flush_first(*arguments, **options):
        flushes.append(other.submit(y.flush))
        wait(flushes, MOMENT)
        real(*arguments, **options)

    monkeypatch.setattr(array, "scatter", flush_first)
    with pytest.raises(ValueError, match="broadcast"):
        y[:] = [1, 2]
    for flush in (flushes[0].result, y.close):
        with pytest.raises(ws.StorageError, match="writes were lost"):
            flush()


def test_marking_a_healthy_replica_undoes_no_kernels_flush(
    dev, cache, other, path, tmp_path, monkeypatch
):
    paths, data = members(tmp_path, "replicate"), saved(path, SHAPE)
    x, y = cache.open(path), cache.create(paths, SHAPE, "uint32", layout="replicate")
    copy_into(y, x, flush=True)
    dev.synchronize()  # so that the replica fails after that flush
    real, copies = multifile_writer._relabel, []

    def flush_first(*arguments, **changes):
        copies.append(other.submit(lambda: copy_into(y, x, flush=True) or y.stats()))
        wait(copies, MOMENT)
        real(*arguments, **changes)

    y._opened().files[0].mark_faulty()
    with monkeypatch.context() as patch:
        patch.setattr(multifile_writer, "_relabel", flush_first)
        y.flush()
    copies[0].result()
    y.close()
    assert same_bytes(cache.open(paths)[:], data)


def test_another_thread_gets_the_error_of_a_gather_in_two_parts(
    cache, system, other, path, monkeypatch
):
    system.forbid_mappings()
    saved(path, SHAPE)
    x = cache.open(path)
    x[0].numpy()
    system.fail("pread", errno.EIO, path)
    monkeypatch.setattr(gather, "_INDEX_BYTES_FOR_TWO_PARTS", 8)
    rows = other.submit(x.take, np.array([0] * 15 + [40])).result()
    with pytest.raises(ws.StorageError):
        rows.numpy()
    with pytest.raises(ws.StorageError):
        other.submit(x.stats).result()


def test_a_slow_open_stalls_no_gather(cache, path, tmp_path, monkeypatch):
    data = saved(path, SHAPE)
    saved(tmp_path / "slow.npy", SHAPE)
    x, main, real, reads = cache.open(path), threading.current_thread(), os.pread, []
    with ThreadPoolExecutor(1) as opener:

        def gather_first(*arguments):
            if threading.current_thread() is main:
                reads.append(opener.submit(lambda: same_bytes(x[5], data[5])).result(PATIENCE))
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, "pread", gather_first)
            cache.open(tmp_path / "slow.npy", mode="r+")
    assert set(reads) == {True}


def test_a_bad_index_costs_another_threads_array_nothing(cache, other, path, tmp_path):
    bad = cache.create(tmp_path / "bad.npy", SHAPE, "uint32")
    y, data = cache.create(path, SHAPE, "uint32"), saved(tmp_path / "data.npy", SHAPE)
    y[:4] = data[:4]

    def fail():
        bad[:6] = 1  # which evicts pages of y
        pick(bad, [bad.size])

    other.submit(fail).result()
    y[4:] = data[4:]  # and this evicts those of the array that has failed
    y.flush()
    assert np.array_equal(np.load(path), data)
    with pytest.raises(IndexError):
        other.submit(bad.flush).result()
    other.submit(bad.flush).result()
    assert np.load(tmp_path / "bad.npy")[:, 0].sum() == 6


def test_a_page_that_cannot_be_evicted_fails_only_its_own_array(cache, system, other, tmp_path):
    full, data = tmp_path / "full.npy", saved(tmp_path / "data.npy", SHAPE)
    bad, y = cache.create(full, SHAPE, "uint32"), cache.create(tmp_path / "y", SHAPE, "uint32")
    other.submit(bad.__setitem__, slice(4), 1).result()
    system.fail("pwrite", errno.ENOSPC, full)
    y[:] = data
    assert same_bytes(y[:], data)
    y.flush()
    assert np.array_equal(np.load(tmp_path / "y"), data)
    with pytest.raises(ws.StorageError, match="No space"):
        other.submit(bad.flush).result()
    system.restore()
    other.submit(bad.close).result()
    assert np.load(full)[:4].all()


def test_a_cache_with_nothing_to_evict_fails_the_read_too(cache, system, other, path, tmp_path):
    saved(path, SHAPE)
    x, bad = cache.open(path), cache.create(tmp_path / "full.npy", SHAPE, "uint32")
    other.submit(lambda: bad.__setitem__(slice(8), 1) or bad.stats()).result()
    system.fail("pwrite", errno.ENOSPC)
    with pytest.raises(ws.StorageError, match=r"No space.*full\.npy"):
        x[3].numpy()
    system.restore()
    with pytest.raises(ws.StorageError, match="No space"):
        other.submit(bad.flush).result()


@pytest.mark.parametrize("failing", [0, 1])
def test_a_flush_of_several_arrays_sees_each_ones_failure(cache, system, other, tmp_path, failing):
    paths = tmp_path / "a.npy", tmp_path / "b.npy"
    arrays = [cache.create(each, SHAPE, "uint32") for each in paths]
    other.submit(lambda: [each.__setitem__(0, 1) for each in arrays]).result()
    system.fail("pwrite", errno.ENOSPC, paths[failing])
    with pytest.raises(ws.StorageError, match="No space"):
        cache.flush()
    system.restore()
    cache.flush()
    assert all(np.load(each)[0].all() for each in paths)


def test_a_file_is_not_closed_while_another_thread_checks_it(cache, other, path, monkeypatch):
    saved(path, SHAPE)
    x = cache.open(path)
    paged, real = x._opened().paged, watch._Status.of
    entered, stopping = threading.Event(), threading.Event()

    def slow(file):
        entered.set()
        assert stopping.wait(PATIENCE)
        assert not closed.wait(0.05)
        return real(file)

    closed, stop = threading.Event(), paged.watch.stop
    monkeypatch.setattr(paged.watch, "stop", lambda: stopping.set() or stop())
    monkeypatch.setattr(watch._Status, "of", slow)
    monkeypatch.setattr(watch, "_STALE_SECONDS", 0)
    checking = other.submit(paged.watch.verify_launches, lambda: float("inf"))
    assert entered.wait(PATIENCE)
    x.close()
    closed.set()
    assert checking.result() is None


def test_the_collector_stays_paused_until_the_last_pause_ends():
    first = contextlib.ExitStack()
    first.enter_context(gc_pause.paused())
    with gc_pause.paused():
        first.close()
        assert not gc.isenabled()
    assert gc.isenabled()
