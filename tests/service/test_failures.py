"""The service, when a file, the system or its own threads fail."""

import contextlib
import errno
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import pick, same_bytes, saved

import warpstore as ws
from warpstore.io import datafile
from warpstore.io.volume import Segment, Volume
from warpstore.service import backoff, layout, service
from warpstore.service.layout import Geometry

ROWS = (64, 1024)


@pytest.fixture
def cache(served):
    with ws.Cache("64KiB", device=served) as cache:
        yield cache


@pytest.fixture
def replace_pread(system):
    """Files cannot be mapped, and `replacement(real, nbytes, position)` stands in for pread."""
    system.forbid_mappings()

    def install(replacement):
        def pread(real, descriptor, target, nbytes, at):
            return replacement(lambda count: real(descriptor, target, count, at), nbytes, at)

        system.replace("pread", pread)

    return install


def test_short_and_interrupted_reads_are_continued(replace_pread, cache, path):
    data, calls = saved(path, ROWS), []

    def stumble(real, nbytes, position):
        calls.append(position)
        return -errno.EINTR if len(calls) % 3 == 0 else real(min(nbytes, 1000))

    replace_pread(stumble)
    assert same_bytes(cache.open(path)[:], data)
    assert len(calls) > 5 * len(data)


@pytest.mark.parametrize("row_words", [1024, 64])
def test_a_read_error_fails_its_own_row_and_is_not_cached(replace_pread, cache, path, row_words):
    data = saved(path, (400, row_words))
    bad = 128 + 32 * data[0].nbytes
    replace_pread(lambda real, nbytes, at: -errno.EIO if at == bad else real(nbytes))
    x, indices = cache.open(path), np.arange(0, 400, 16)
    rows = x[indices]
    with pytest.raises(ws.StorageError, match=f"byte {bad}: Input/output error") as caught:
        rows.numpy()
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(path))
    assert same_bytes(rows, data[indices] * (indices != 32)[:, None])
    replace_pread(lambda real, nbytes, at: real(nbytes))
    assert same_bytes(x[indices], data[indices])


@pytest.mark.parametrize("kept", [0, 128 + 10 * 4096 + 40, 64 * 4096 + 100])
def test_a_file_cut_short_while_open(cache, path, kept):
    """Within a page of the system's, a mapping shows the cut as zeros and gives no signal."""
    data = saved(path, ROWS)
    x = cache.open(path)
    os.truncate(path, kept)
    whole = max(kept - 128, 0) // 4096
    for read in (lambda: x[whole], lambda: pick(x, [whole * 1024 + 1000]), lambda: x[:]):
        with pytest.raises(ws.StorageError, match=rf"cut short.* to {kept}.*x\.npy"):
            read().numpy()
    assert same_bytes(x[:whole], data[:whole])


def test_a_cut_that_no_copy_runs_into(cache, path):
    saved(path, (6400, 16))
    x = cache.open(path)
    os.truncate(path, 128 + 64 * 1000 + 8)
    with pytest.raises(ws.StorageError, match="cut short"):
        x[[1000, *range(0, 900, 45)]].numpy()


def test_a_deleted_file_stays_readable(cache, path):
    data = saved(path, ROWS)
    x = cache.open(path)
    path.unlink()
    assert same_bytes(x[:], data)


@pytest.mark.no_memcheck("it gives kernels a time limit of under a second")
def test_a_slow_read_is_progress(replace_pread, cache, path, monkeypatch):
    monkeypatch.setattr(backoff, "HOST_TIMEOUT_SECONDS", 0.1)
    data = saved(path, ROWS)
    replace_pread(lambda real, nbytes, at: time.sleep(0.6) or real(nbytes))
    assert same_bytes(cache.open(path)[3], data[3])


@pytest.mark.no_memcheck("it gives kernels a time limit of under a second")
def test_a_kernel_gives_up_on_a_silent_host(dev, path, monkeypatch):
    monkeypatch.setattr(backoff, "HOST_TIMEOUT_SECONDS", 0.1)
    stopped = service.Service(dev._runtime, Geometry(1, 16, 8192), threaded=True)
    monkeypatch.setitem(service._services, dev._runtime, stopped)
    data = saved(path, ROWS)
    with ws.Cache("64KiB", device=dev) as cache:
        x = cache.open(path)
        stopped._stop()
        rows = x[:]
        with pytest.raises(ws.KernelError, match="service threads"):
            rows.numpy()
        assert not rows.numpy().any()
        stopped._start()  # they answer the abandoned requests, which must not pass for new ones
        assert same_bytes(x[::-1], data[::-1])


def test_a_close_that_is_interrupted_does_not_break_the_next_cache(cache, path, monkeypatch):
    data = saved(path, ROWS)

    def interrupt(address):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(service.futex, "wake", interrupt)
        cache.close()
    with ws.Cache("64KiB", device=cache._page_cache.device) as second:
        assert same_bytes(second.open(path)[:], data)


def test_a_request_that_makes_no_sense_is_refused(cpu, path):
    saved(path, ROWS)
    own = service.Service(cpu._runtime, Geometry(1, 16, 8192), threaded=False)
    with (
        contextlib.closing(datafile.DataFile(path)) as file,
        contextlib.closing(Volume([Segment((file,), 128, 4096)])) as volume,
    ):
        number = volume.number
        mailbox = own._words[own._offsets[layout.MAILBOXES] // 4 :]
        mailbox[:20] = np.ravel([
            [0, 0, 4096, number],
            [1, 0, 4096, number],  # past the array
            [0, 2**31, 16, number],  # before it
            [0, 0, 4096, number | 769 << 16],  # past the staging areas
            [0, 0, 16, 65535],  # no such volume
        ])  # fmt: skip
        own._per_channel(layout.DOORBELLS)[0] = 5
        assert own.drain()
        assert mailbox[layout.COMPLETION // 4 :][:2].tolist() == [5, 0b11110]
        assert mailbox[layout.STATUSES // 4 :][1:5].tolist() == [errno.EINVAL] * 4
        own._per_channel(layout.DOORBELLS)[0] = layout.WRITE << 6 | 1
        assert own.drain()
        assert mailbox[layout.STATUSES // 4] == errno.EROFS


def test_idle_threads_sleep_and_wake_again(dev, path, monkeypatch):
    threaded = service.Service(dev._runtime, Geometry(2, 16, 8192), threaded=True)
    monkeypatch.setitem(service._services, dev._runtime, threaded)
    data = saved(path, ROWS)

    def asleep(thread):
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_text()
        return status.rpartition(")")[2].split()[0] == "S"

    with ws.Cache("64KiB", device=dev) as cache:
        x = cache.open(path)
        threads = [thread for thread in threading.enumerate() if thread.name == "warpstore"]
        assert len(threads) == 3
        for _ in range(2):
            assert same_bytes(x[:], data)
            deadline = time.monotonic() + 60
            while not all(map(asleep, threads)):
                assert time.monotonic() < deadline
                time.sleep(0.01)
