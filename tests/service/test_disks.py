"""How files are read: mapped, queued through the OS cache, or direct."""

import contextlib
import errno
import fcntl
import gc
import os
import threading

import numpy as np
import pytest
from support import same_bytes, saved
from system import has_direct, holdings, need_io_uring

import warpstore as ws
from warpstore.io import datafile, file_table, job_queue, jobs, read_mode, uring

ROWS = (256, 1024)
SCATTERED = np.arange(0, 256, 2)


def read_mode_of(x):
    return x._opened().files[0].get(file_table.READ_MODE)


def forbid_io_uring(monkeypatch):
    def ring(depth):
        raise PermissionError(errno.EPERM, "forbidden")

    monkeypatch.setattr(job_queue, "Ring", ring)
    gc.collect()  # a cache that lived on would keep its rings


def evict(path):
    """Twice, since looking at whether it worked reads some of the file again."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            whole = bytearray(path.stat().st_size)
            cold = os.preadv(file.fileno(), [whole], 0, os.RWF_NOWAIT) < len(whole)
        except OSError as error:
            cold = error.errno == errno.EAGAIN
        if not cold:
            pytest.skip("this file system does not show a file as cold")
        file.read()  # so that no read-ahead is under way
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_direct_reads_go_deep_through_io_uring(served, system, path):
    need_io_uring()
    data, batches = saved(path, ROWS), []
    system.replace("io_uring_enter", lambda real, *a: batches.append(a[2]) or real(*a))
    system.fail("pread", errno.EIO)
    with ws.Cache("2MiB", io="direct", device=served) as cache:
        x = cache.open(path)
        assert same_bytes(x[SCATTERED], data[SCATTERED])
        assert sum(batches) >= len(SCATTERED)
        assert max(batches) > 1
        if has_direct(path):
            descriptor = x._opened().files[0].get(file_table.DIRECT_DESCRIPTOR)
            assert read_mode_of(x) == file_table.DIRECT
            assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT


def test_a_wait_on_a_ring_lasts_until_an_operation_is_done():
    need_io_uring()
    (source, sink), target = os.pipe(), np.zeros(4, np.uint8)
    with contextlib.closing(uring.Ring(1)) as ring, os.fdopen(source), os.fdopen(sink, "w"):
        uring.push(ring.address, False, source, 0, 4, target.ctypes.data, 7)
        uring.submit(ring.address)
        threading.Timer(0.05, os.write, (sink, b"page")).start()
        uring.wait(ring.address)
        assert uring.pop(ring.address) == (7, 4)


def test_threads_stand_in_where_io_uring_is_forbidden(served, system, path, monkeypatch):
    forbid_io_uring(monkeypatch)
    seen = {"pread": set(), "pwrite": set()}
    before = holdings()
    with ws.Cache("1MiB", io="direct", device=served) as cache:
        y = cache.create(path, ROWS, "uint32")
        for name, calls in seen.items():

            def note(real, descriptor, *rest, calls=calls):
                direct = bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)
                calls.add((threading.current_thread(), direct))
                return real(descriptor, *rest)

            system.replace(name, note)
        y.add_at(SCATTERED, 5)
    assert np.array_equal(np.load(path)[:, 0], [5, 0] * 128)
    for name in seen if has_direct(path) else ["pread"]:
        assert len(seen[name]) > 1
        kinds = {(thread.name, thread.is_alive(), direct) for thread, direct in seen[name]}
        assert kinds == {("warpstore-io", False, has_direct(path))}
    assert holdings() <= before


@pytest.mark.parametrize("trouble", ["refused", "one at a time", "no threads", "no O_DIRECT"])
def test_direct_io_gets_by_with_less(dev, system, path, monkeypatch, trouble):
    def reopen(file, flags, real=datafile.DataFile.reopen):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(file, flags)

    def start(thread, real=threading.Thread.start):
        if thread.name == "warpstore-io":
            raise RuntimeError("can't start new thread")
        real(thread)

    if trouble == "refused":
        system.fail("io_uring_enter", errno.EAGAIN)
    elif trouble == "one at a time":
        system.replace("io_uring_enter", lambda real, *a: real(*a[:2], 1, *a[3:]))
    elif trouble == "no threads":
        forbid_io_uring(monkeypatch)
        monkeypatch.setattr(threading.Thread, "start", start)
    else:
        monkeypatch.setattr(datafile.DataFile, "reopen", reopen)
    with ws.Cache("256KiB", io="direct", device=dev) as cache:
        cache.create(path, ROWS, "uint32").add_at(SCATTERED, 5)
    assert np.array_equal(np.load(path)[:, 1023], [5, 0] * 128)


def test_a_direct_reader_gains_a_writer_and_sees_a_cut(served, path):
    data = saved(path, ROWS)
    with ws.Cache("32KiB", io="direct", device=served) as cache:
        x = cache.open(path)
        with cache.open(path, mode="r+") as y:
            y[:20] = data[:20] = 7
        assert same_bytes(x[:40], data[:40])
        os.truncate(path, 128 + 100 * 4096 + 8)
        with pytest.raises(ws.StorageError, match="cut short"):
            x[100].numpy()


@pytest.mark.parametrize("python", ["usual", "with no RWF_NOWAIT"])
def test_auto_copies_a_cached_file_with_no_system_call(dev, system, path, python, monkeypatch):
    if python != "usual":
        monkeypatch.delattr("os.RWF_NOWAIT", raising=False)
    data = saved(path, ROWS)
    system.fail("pread", errno.EIO)
    with ws.Cache("32KiB", device=dev) as cache:
        x = cache.open(path)
        assert read_mode_of(x) == file_table.MAPPED
        assert same_bytes(x[:20], data[:20])


def test_auto_queues_a_cold_file_and_maps_it_once_it_is_warm(dev, path, monkeypatch):
    monkeypatch.setattr("warpstore.arrays.page_cache._ADMITTED_SECONDS", 0)
    data = saved(path, (4096, 1024))
    evict(path)
    with ws.Cache("32KiB", device=dev) as cache:
        x = cache.open(path)
        assert read_mode_of(x) == file_table.BUFFERED
        assert same_bytes(x[1000:1020], data[1000:1020])
        assert cache._page_cache._service._queues
        path.read_bytes()
        monkeypatch.setattr(read_mode, "_REFRESH_SECONDS", 0)
        assert same_bytes(x[:20], data[:20])
        assert read_mode_of(x) == file_table.MAPPED


def test_auto_goes_past_the_os_cache_for_more_than_it_can_hold(dev, tmp_path, monkeypatch):
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    data = np.concatenate([saved(each, (4096, 1024)) for each in paths])
    if not has_direct(paths[0]):
        pytest.skip("this file system has no O_DIRECT")
    for path in paths:
        evict(path)
    monkeypatch.setattr(read_mode, "memory_bytes", lambda: data.nbytes * 3 // 4)
    with ws.Cache("32KiB", device=dev) as cache:
        parts = [cache.open(each) for each in paths]
        assert read_mode_of(parts[0]) == file_table.BUFFERED
        whole = cache.concatenate(parts)
        assert read_mode_of(whole) == file_table.DIRECT
        assert same_bytes(whole[4090:4100], data[4090:4100])


@pytest.mark.parametrize("cold", [True, False])
def test_another_users_file_is_not_judged_by_mincore(dev, path, monkeypatch, cold):
    data = saved(path, (4096, 1024))
    if cold:
        evict(path)
    # What such a user finds on a file system that has no RWF_NOWAIT.
    monkeypatch.delattr("os.RWF_NOWAIT", raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    monkeypatch.setattr(file_table.libc, "mincore", lambda *arguments: 0)
    with ws.Cache("32KiB", device=dev) as cache:
        with monkeypatch.context() as patch:
            patch.setattr(os, "access", lambda *arguments, **options: False)
            x = cache.open(path)
        assert read_mode_of(x) == (file_table.BUFFERED if cold else file_table.MAPPED)
        assert same_bytes(x[1000:1020], data[1000:1020])


def test_the_queues_fill_half_of_a_drives_own(served, path, tmp_path, monkeypatch):
    data, drive = saved(path, ROWS), tmp_path.stat().st_dev
    whole = tmp_path / "disk"
    for folder in ("queue", "mq/0", "mq/1", "partition"):
        (whole / folder).mkdir(parents=True)
    (whole / "queue/nr_requests").write_text("20\n")
    monkeypatch.setattr(job_queue, "_DRIVES", tmp_path)
    assert job_queue.queue_depth_for(drive) > job_queue.RING_DEPTH
    (tmp_path / f"{os.major(drive)}:{os.minor(drive)}").symlink_to(whole / "partition")
    assert job_queue.queue_depth_for(drive) == 20
    with ws.Cache("2MiB", io="direct", device=served) as cache:
        assert same_bytes(cache.open(path)[SCATTERED], data[SCATTERED])
        assert all(
            each._words[jobs.LIMIT // 8] <= 20 for each in cache._page_cache._service._queues
        )
