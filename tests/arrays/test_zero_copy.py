"""Kernels read files that are in the OS cache by themselves, and safely."""

import errno
import gc
import os
import time

import numpy as np
import pytest
from blocking import blocked
from cuda_graphs import capturing, overwrite
from support import copy_into, pick, pin_again, pin_small_files, run_script, same_bytes, saved

import warpstore as ws
from warpstore import scratch
from warpstore.arrays import gather_plan, miss_list, pinning
from warpstore.arrays import zero_copy as module
from warpstore.arrays.array import handle_of
from warpstore.io import mapping, watch
from warpstore.io.datafile import DataFile
from warpstore.service import layout, service

pytestmark = pytest.mark.usefixtures("zero_copy")

SHAPE = 2048, 128  # 1 MiB, in 17 pieces
ROWS = np.random.default_rng(0).permutation(SHAPE[0])[:300]


@pytest.fixture
def cache(dev):
    with ws.Cache("64KiB", device=dev) as cache:
        yield cache


@pytest.fixture
def no_waits(monkeypatch):
    """Each launch refreshes the pinning, and polls the files."""
    monkeypatch.setattr("warpstore.arrays.page_cache._ADMITTED_SECONDS", -1)
    monkeypatch.setattr(module, "QUIET_SECONDS", 0)
    monkeypatch.setattr(watch, "_PAUSE_PER_POLL", 0)


def zero_copy_share(x):
    stats = x.stats(reset=True)
    assert stats.bytes_read - stats.bytes_zero_copy == sum(
        e.bytes_read for e in stats.paths.values()
    )
    return stats.bytes_zero_copy / stats.bytes_read


def mappings_of(path):
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        return sum(str(path) in line for line in maps)


def test_gathers_and_kernels_ask_the_host_for_nothing(cache, path):
    data = saved(path, SHAPE)
    x = cache.open(path)
    assert x.stats().bytes_pinned == cache.stats().bytes_pinned == data.nbytes
    for key in (ROWS, ROWS[:9], slice(None), np.s_[ROWS, 5:9], -1):
        assert same_bytes(x[key], data[key])
    assert same_bytes(pick(x, ROWS * 128), data[ROWS, 0])
    assert zero_copy_share(x) == 1


def test_service_threads_go_to_sleep_and_only_an_unpinned_array_wakes_them(
    served, path, monkeypatch
):
    if not (host := service.service_for(served._runtime))._threaded:
        pytest.skip("the scheduler serves the CPU device")
    monkeypatch.setattr(host, "_awake_until", 0)
    monkeypatch.setattr(service, "_AWAKE_SECONDS", -1)
    data, wakes = saved(path, SHAPE), host._words[layout.LAUNCHES // 4 :][:1]
    threads = host._records(layout.THREADS, layout.THREAD_BYTES, host._geometry.threads)
    for io in ("direct", "auto"):
        with ws.Cache("64KiB", io=io, device=served) as cache:
            x, before = cache.open(path), int(wakes[0])
            assert same_bytes(x[ROWS], data[ROWS])
            assert (wakes[0] != before) == (io == "direct")
            deadline = time.monotonic() + 20
            while not threads[:, layout.PARKED // 8].all():
                assert time.monotonic() < deadline
                time.sleep(1e-3)


def test_rows_of_whole_pages(dev, cache, path):
    data = saved(path, (300, 1024))
    x, indices = cache.open(path), dev.asarray(ROWS % 300)
    for _ in range(3):  # the second is planned for a pinned file
        assert same_bytes(x[indices], data[ROWS % 300])
    assert zero_copy_share(x) == 1


def test_with_the_default_limits_a_large_file_is_pinned_in_the_background(dev, path, monkeypatch):
    monkeypatch.undo()
    data, small = saved(path, (5000, 128)), saved(other := path.with_name("y.npy"), SHAPE)
    with ws.Cache("64KiB", device=dev) as cache:
        x, y = cache.open(path), cache.open(other)
        while handle_of(x).paged.zero_copy.is_busy:
            time.sleep(0.01)
        assert same_bytes(x[ROWS], data[ROWS])
        assert same_bytes(y[ROWS], small[ROWS])
        assert (zero_copy_share(x), zero_copy_share(y)) == (1, 0)


def test_reads_go_on_while_a_thread_pins_and_closing_stops_it(dev, path, monkeypatch):
    monkeypatch.undo()
    pin_small_files(monkeypatch, in_background=True)

    def pin_slowly(*arguments, real=pinning.Pinning._pin):
        time.sleep(0.02)
        with dev._runtime.backend.lock:  # a launch on the CPU device sees no memory newer than it
            real(*arguments)

    monkeypatch.setattr(pinning.Pinning, "_pin", pin_slowly)
    data = saved(path, SHAPE)
    with ws.Cache("64KiB", device=dev) as cache:
        x = cache.open(path)
        assert x.stats().bytes_pinned < data.nbytes
        while x.stats().bytes_pinned < data.nbytes:
            assert same_bytes(x[ROWS], data[ROWS])
        x.close()
        cache.open(path).close()
    dev.synchronize()
    assert not mappings_of(path)


@pytest.mark.parametrize(("offset", "is_pinned"), [(0, 1), (4, 1), (4104, 1), (70_000, 1), (3, 0)])
def test_any_offset_and_a_last_page_in_part(cache, path, offset, is_pinned):
    raw = np.random.default_rng(0).integers(1, 256, offset + 2000 * 101, "uint8")
    raw.tofile(path := path.with_suffix(".bin"))
    data = raw[offset:].reshape(2000, 101)
    x = cache.open(path, dtype="uint8", offset=offset, shape=data.shape)
    for key in (ROWS % 2000, [1999], slice(None)):
        assert same_bytes(x[key], data[key])
    assert zero_copy_share(x) == is_pinned


def test_a_concatenation_asks_only_for_what_crosses_files(cache, tmp_path):
    paths = [tmp_path / f"{n}.npy" for n in range(3)]
    data = np.vstack([saved(each, (701, 100), seed=n) for n, each in enumerate(paths)])
    x = cache.concatenate([cache.open(each) for each in paths])
    for key in (ROWS, np.arange(len(data)), slice(None)):
        assert same_bytes(x[key], data[key])
    assert x.stats().bytes_pinned == data.nbytes - 2 * 4096
    assert 0.95 < zero_copy_share(x) < 1


def test_only_what_is_in_the_os_cache_is_pinned_and_the_rest_once_it_is(
    cache, path, monkeypatch, no_waits
):
    data, cold = saved(path, SHAPE), {0, 5 << 16, 6 << 16}
    monkeypatch.setattr(mapping.Mapping, "cached_share", lambda _, first, end: first not in cold)
    x = cache.open(path)
    assert same_bytes(x[:], data)
    assert 0.75 < zero_copy_share(x) < 0.85
    cold.clear()
    assert same_bytes(x[:], data)
    assert x.stats().bytes_pinned == data.nbytes


def test_holes_are_not_pinned(cache, path):
    np.lib.format.open_memmap(path, "w+", "uint32", (8 << 20, 8))
    assert cache.open(path).stats().bytes_pinned < 64 << 20


def test_pinning_keeps_to_its_share_of_memory(cache, path, monkeypatch, no_waits):
    data, before = saved(path, SHAPE), pinning.pinned_bytes()
    monkeypatch.setattr(pinning, "room_to_pin", lambda pinned: before + (256 << 10) - pinned)
    x = cache.open(path)
    assert same_bytes(x[:], data)
    assert pinning.pinned_bytes() - before == 256 << 10
    assert 0.2 < zero_copy_share(x) <= 0.25
    monkeypatch.setattr(module, "must_unpin", lambda pinned: True)
    assert same_bytes(x[:], data)
    assert x.stats().bytes_pinned == 0


@pytest.mark.parametrize("pieces", [0, 3])
def test_what_the_driver_refuses_goes_through_the_service(dev, cache, path, monkeypatch, pieces):
    backend, left = dev._runtime.backend, [None] * pieces

    def pin(*arguments, real=backend.pin, **options):
        if not left:
            raise ws.DeviceError("operation not supported")
        left.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(backend, "pin", pin)
    data = saved(path, SHAPE)
    x = cache.open(path)
    for key in (ROWS, slice(None)):
        assert same_bytes(x[key], data[key])
    assert pieces / 20 <= zero_copy_share(x) <= pieces / 14


def test_direct_io_pins_nothing(dev, path):
    data = saved(path, SHAPE)
    with ws.Cache("64KiB", io="direct", device=dev) as cache:
        assert same_bytes(cache.open(path)[ROWS], data[ROWS])
        assert cache.stats().bytes_zero_copy == 0


def test_closing_gives_the_memory_back(dev, cache, path):
    gc.collect(), dev.synchronize()
    saved(path, SHAPE)
    before = pinning.pinned_bytes()
    with cache.open(path) as x:
        x[ROWS].numpy()
        assert pinning.pinned_bytes() - before >= x.nbytes
    if dev.name != "cpu":  # which other processes may keep busy
        dev.synchronize()
    assert (pinning.pinned_bytes(), mappings_of(path)) == (before, 0)


def test_closing_does_not_wait_for_other_work_on_the_gpu(dev, cache, path):
    if dev.name == "cpu":
        pytest.skip("its launches end before they return")
    torch = pytest.importorskip("torch")
    saved(path, SHAPE)
    with cache.open(path) as x:
        x[ROWS].numpy()  # which loads the kernels
    with blocked(dev, torch.cuda.Stream()), cache.open(path) as x:
        x[ROWS].numpy()
        assert zero_copy_share(x) == 1
    dev.synchronize()
    assert not mappings_of(path)


def test_processes_pin_the_same_pages(dev, cache, path):
    saved(path, (8192, 128))
    cache.open(path)[ROWS].numpy()
    script = """
import sys, time, warpstore as ws
with ws.Cache("64KiB") as cache:
    x = cache.open(sys.argv[1])
    while x.stats().bytes_pinned < x.nbytes:
        time.sleep(0.01)
    maps = open("/proc/self/smaps").read().split(sys.argv[1])[1:]
    sizes = [dict(line.split()[:2] for line in each.splitlines()[1:12]) for each in maps]
    print(max(int(e["Shared_Clean:"]) + int(e["Shared_Dirty:"]) for e in sizes) * 1024 >= x.nbytes)
"""
    with cache.open(path) as x:
        assert x.stats().bytes_pinned == x.nbytes
        done = run_script(script, dev, path)
        assert done.stdout.split() == ["True"], done.stderr


@pytest.mark.parametrize("is_coherent", [True, False])
def test_written_pages_are_read_back(cache, path, monkeypatch, is_coherent):
    if is_coherent and scratch.file_system(path) not in module._COHERENT_FILE_SYSTEMS:
        pytest.skip("writers do not pin on this file system")
    if not is_coherent:
        monkeypatch.setattr(scratch, "file_system", lambda path: "nfs4")
    data = saved(path, SHAPE)
    x = cache.open(path)
    assert same_bytes(x[ROWS], data[ROWS])
    y = cache.open(path, mode="r+")
    if is_coherent:
        pin_again(y)
    y.stats(reset=True)
    for turn in range(3):
        y.add_at(rows := [*ROWS[turn::2], -1], 1)
        np.add.at(data, rows, 1)
        assert same_bytes(x[ROWS], data[ROWS])
    assert same_bytes(x[:], data)
    assert zero_copy_share(y) == is_coherent


@pytest.mark.parametrize("writer", ["same bytes", "some bytes", "after a rewrite"])
def test_a_write_to_the_last_page_is_read_back(cache, path, monkeypatch, writer):
    data = saved(path, SHAPE)
    x = cache.open(path)
    if writer == "after a rewrite":  # from then on the cache opens it as another file
        monkeypatch.setattr(watch, "_UNTRUSTED_SECONDS", 0)
        os.utime(path, (1, 1))
        time.sleep(0.6)
    pin_again(x)
    part = {"dtype": "uint32", "offset": 128 + 512, "shape": (SHAPE[0] - 1, SHAPE[1])}
    y = cache.open(path, mode="r+", **(part if writer == "some bytes" else {}))
    monkeypatch.setattr(watch.FileWatch, "poll", lambda _: watch.Change.NONE)
    y[-1] = data[-1] = 7
    assert same_bytes(y[:9], data[1:10] if writer == "some bytes" else data[:9])
    assert same_bytes(x[-1], data[-1])
    for _ in range(2):  # the first evicts the page
        assert same_bytes(x[:], data)


def test_the_last_page_follows_a_write_that_moves_no_time(cache, path, monkeypatch, no_waits):
    saved(path, SHAPE)
    mapped = np.load(path, mmap_mode="r+")
    mapped[-1] = 1  # later stores to a dirty page leave the file's times alone
    x = cache.open(path)
    assert (x[-1].numpy() == 1).all()
    mapped[-1] = 2
    time.sleep(0.6)
    assert (x[-1].numpy() == 2).all()


def test_a_copy_of_the_last_page_that_races_a_cut_is_not_used(cache, path, monkeypatch):
    def read(self, position, nbytes, real=DataFile.read):  # as if the file grew back at once
        is_racing = position == data.nbytes and races
        return races.pop() if is_racing else real(self, position, nbytes)

    data, races = saved(path, SHAPE), [bytes(128)]
    monkeypatch.setattr(DataFile, "read", read)
    monkeypatch.setattr(module, "_COMPARE_SECONDS", 1e9)
    assert same_bytes(cache.open(path)[-1], data[-1])
    assert not races


@pytest.mark.parametrize("size", [0, 128, 300_001, 128 + 2**20 - 1])
def test_a_file_that_was_cut_is_an_error_and_its_zeros_are_never_stored(cache, path, size):
    data = saved(path, SHAPE)
    x, y = cache.open(path), cache.create(path.with_name("y.npy"), SHAPE, "uint32")
    y[:] = 1
    assert same_bytes(x[:9], data[:9])
    os.truncate(path, size)
    with pytest.raises(ws.StorageError, match="cut short") as caught:  # noqa: PT012
        copy_into(y, x)
        y._page_cache.device.synchronize()
    assert caught.value.errno == errno.ENODATA
    assert ((written := y[:].numpy()) == data).all(where=written != 1)
    y[:] = 0  # or closing it would report the writes that were dropped
    if size > 4096:
        assert same_bytes(x[:9], data[:9])
        assert x.stats().bytes_pinned == 0


def test_a_cut_under_a_launch_is_raised_after_it_and_nothing_stays_cached(
    dev, cache, path, monkeypatch
):
    data = saved(path, SHAPE)
    x, row = cache.open(path), 300_001 // 512
    x[:2].numpy()
    with monkeypatch.context() as patch:
        patch.setattr(module.ZeroCopy, "is_intact", lambda _: True)
        patch.setattr(watch.FileWatch, "poll", lambda _: watch.Change.NONE)
        os.truncate(path, 300_001)
        with pytest.raises(ws.StorageError, match="cut short"):
            x[row : row + 2].numpy()
    with pytest.raises(ws.StorageError, match="cut short"):
        x[row : row + 2].numpy()
    assert same_bytes(x[:9], data[:9])


def test_an_array_that_may_have_got_a_cuts_zeros_cannot_be_flushed(dev, cache, path, monkeypatch):
    saved(path, SHAPE)
    x, y = cache.open(path), cache.create(path.with_name("y.npy"), SHAPE, "uint32")
    monkeypatch.setattr(module.ZeroCopy, "is_intact", lambda _: True)  # as if it were queued
    monkeypatch.setattr(watch.FileWatch, "poll", lambda _: watch.Change.NONE)
    os.truncate(path, path.stat().st_size - 100)
    copy_into(y, x)
    with pytest.raises(ws.StorageError, match="cut short"):
        dev.synchronize()
    with pytest.raises(ws.StorageError, match="writes were lost"):
        y.flush()
    y[:] = 0
    y.flush()


def test_zeros_do_not_stay_cached_beside_dirty_pages(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_MOST_CHECKED_FIRST", 0)  # as for a long list of files
    saved(path := tmp_path / "x.npy", SHAPE)
    x = cache.open(path, mode="r+")
    x[0] = 1
    os.truncate(path, path.stat().st_size - 100)
    for _ in range(3):
        with pytest.raises(ws.StorageError, match="cut short"):
            x[-8:].numpy()
    with pytest.raises(ws.StorageError, match="cut short"):
        x.close()


def test_each_launch_that_may_have_read_a_cut_file_gets_the_error(cache, path):
    saved(path, SHAPE)
    x = cache.open(path)
    x[:2].numpy()
    os.truncate(path, 300_001)
    for _ in range(2):  # as when two threads' launches end at different times
        assert "cut short" in str(handle_of(x).paged.verify_reads())
    x[:2].numpy()
    assert handle_of(x).paged.verify_reads() is None


def test_replays_follow_a_rewritten_file_from_the_next_call_on(dev, cache, path):
    data = saved(path, SHAPE)
    x, indices = cache.open(path), dev.asarray(ROWS[:9])
    x[indices].numpy()
    with capturing(dev) as graph:
        rows = x[indices]
    time.sleep(0.02)
    np.save(path, ~data)
    dev.synchronize()
    overwrite(indices, ROWS[9:18])
    graph.replay()
    dev.synchronize()
    assert same_bytes(rows, ~data[ROWS[9:18]])


def test_a_device_that_is_never_idle_gets_no_second_pinning(
    dev, cache, path, monkeypatch, no_waits
):
    data = saved(path, SHAPE)
    x = cache.open(path)
    with monkeypatch.context() as patch:
        patch.setattr(dev._runtime, "free_retired", lambda *_: None)
        for turn in range(3):
            os.utime(path, (turn, turn))
            for _ in range(2):
                assert same_bytes(x[ROWS], data[ROWS])
        # The service's, and one pinning's with its two canaries.
        assert (mappings_of(path), x.stats().bytes_pinned) == (4, 0)
    dev.synchronize()
    x[ROWS]
    assert x.stats().bytes_pinned == data.nbytes


def test_a_writer_of_some_of_the_bytes_ends_a_pinning_that_it_could_outdate(
    cache, path, monkeypatch
):
    saved(path, SHAPE)
    x = cache.open(path)
    monkeypatch.setattr(scratch, "file_system", lambda path: "nfs4")
    cache.open(path, mode="r+", dtype="uint32", offset=128, shape=99).close()
    assert x.stats().bytes_pinned == 0


def test_ctrl_c_while_opening_leaves_the_file_unlocked(dev, cache, path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    saved(path, SHAPE)
    with monkeypatch.context() as patch:
        patch.setattr(module.ZeroCopy, "refresh", interrupt)
        with pytest.raises(KeyboardInterrupt):
            cache.open(path, mode="r+")
    with ws.Cache("64KiB", device=dev) as other:
        assert other.open(path, mode="r+").shape == SHAPE


def test_replays_read_pinned_pages_and_notice_a_cut(dev, cache, path):
    data = saved(path, SHAPE)
    x, indices = cache.open(path), dev.asarray(ROWS)
    x[indices].numpy()
    with capturing(dev) as graph:
        rows = x[indices]
    for chosen in (ROWS[::-1] // 2, ROWS, ROWS // 9):
        overwrite(indices, chosen)
        graph.replay()
        dev.synchronize()
        assert same_bytes(rows, data[chosen])
    assert zero_copy_share(x) == 1
    overwrite(indices, np.full(len(ROWS), 300_001 // 512 + 1))
    os.truncate(path, 300_001)
    for _ in range(2):
        graph.replay()
        with pytest.raises(ws.StorageError, match="cut short"):
            dev.synchronize()
    dev.synchronize()


def test_a_rewritten_file_gives_the_new_data_and_is_pinned_again(
    cache, path, monkeypatch, no_waits
):
    data = saved(path, SHAPE)
    x = cache.open(path)
    for _ in range(2):
        assert same_bytes(x[ROWS], data[ROWS])
        time.sleep(0.02)
        np.save(path, data := ~data)  # which truncates it, so the pinned pages are the old ones
        assert same_bytes(x[ROWS], data[ROWS])
    x.stats(reset=True)
    assert same_bytes(x[:], data)
    assert zero_copy_share(x) == 1


def test_a_launch_that_reads_on_after_a_write_is_an_error(cache, path, monkeypatch):
    saved(path, SHAPE)
    x = cache.open(path)
    x[:].numpy()
    time.sleep(0.2)
    np.load(path, mmap_mode="r+")[:] = 7
    monkeypatch.setattr(watch, "_STALE_SECONDS", 0.1)
    monkeypatch.setattr(watch.FileWatch, "poll", lambda _: watch.Change.NONE)  # as in a long launch
    with pytest.raises(ws.StorageError, match="mix of old and new"):
        x[:].numpy()


@pytest.mark.parametrize("limit", ["_MOST_CELLS", "_MOST_STAGED_BYTES", "memory"])
def test_a_sorted_batch_past_each_limit(cache, path, monkeypatch, limit):
    if limit == "memory":
        monkeypatch.setattr(miss_list, "_COUNT_BYTES", 2**47)
    else:
        monkeypatch.setattr(miss_list, limit, {"_MOST_CELLS": 16}.get(limit, 20 * 512))
    data, indices = saved(path, SHAPE), np.tile(ROWS, 3)
    x = cache.open(path)
    for _ in range(2):
        assert same_bytes(x[indices], data[indices])


def test_rows_read_before_a_write_are_not_cached_after_it(cache, path, monkeypatch):
    data, writes = saved(path, SHAPE), [7]
    x, plan = cache.open(path), gather_plan.plan_gather

    def plan_with_a_write(*arguments, **options):
        made = plan(*arguments, **options)
        launch, fixed = made.later[-1]

        def write_first(*its):
            if writes:
                with cache.open(path, mode="r+") as y:
                    y[:] = writes.pop()
            return launch(*its)

        return made._replace(later=[*made.later[:-1], (write_first, fixed)])

    monkeypatch.setattr("warpstore.arrays.gather.plan_gather", plan_with_a_write)
    assert same_bytes(x[ROWS], data[ROWS])
    assert (x[ROWS].numpy() == 7).all()


@pytest.mark.parametrize(("window", "width"), [(None, 128), (None, 1500), (3, 33)])
def test_a_loader_reads_past_the_cache(cache, path, window, width):
    pytest.importorskip("torch")
    from warpstore.interop import Loader

    data = np.arange(1200 * width, dtype="int32").reshape(1200, width)
    np.save(path, data)
    x = cache.open(path)
    batches = np.concatenate([each.cpu().numpy() for each in Loader(x, 170, window=window)])
    samples = batches.reshape(len(batches), -1)
    assert np.array_equal(samples[samples[:, 0].argsort()].reshape(data.shape), data)
    stats = x.stats()
    assert (stats.bytes_zero_copy, stats.evictions) == (data.nbytes, 0)
