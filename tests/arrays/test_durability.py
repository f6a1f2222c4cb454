"""New files, and what is on the disk after a flush, a close, an exit or an error."""

import errno
import gc
import os
import stat

import numpy as np
import pytest
from support import copy_into, run_script, same_bytes, saved
from system import holdings, members

import warpstore as ws
from warpstore.arrays import volumes

ROWS = (12, 1024)
DATA = np.arange(1, 1 + 12 * 1024, dtype="uint32").reshape(ROWS)
LAYOUTS = [None, "stripe", "replicate"]


@pytest.fixture
def cache(dev):
    with ws.Cache("64KiB", device=dev) as cache:
        yield cache


def names(folder):
    return sorted(each.name for each in folder.iterdir())


def raising(error):
    def call(*arguments, **options):
        raise error

    return call


def interrupt_the_next_write_back(monkeypatch):
    real = volumes.Volumes.write_back

    def interrupt(*arguments):
        monkeypatch.setattr(volumes.Volumes, "write_back", real)
        raise KeyboardInterrupt

    monkeypatch.setattr(volumes.Volumes, "write_back", interrupt)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_array_is_zeros_and_is_on_the_disk_at_once(cache, disk, layout):
    y = cache.create(members(disk.folder, layout), ROWS, "uint32", layout=layout)
    assert same_bytes(y[:], 0 * DATA)
    assert same_bytes(cache.open(members(disk.crash(), layout))[:], 0 * DATA)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_an_empty_array(cache, tmp_path, layout, shape):
    paths = members(tmp_path, layout)
    with cache.create(paths, shape, "uint32", layout=layout) as y:
        y[:] = 1
        y.flush()
    assert same_bytes(cache.open(paths, mode="r+")[:], np.zeros(shape, "uint32"))


def test_overwriting_must_be_asked_for_and_keeps_links_modes_and_readers(cache, path):
    old, link = saved(path, ROWS), path.with_name("link.npy")
    path.chmod(0o600)
    link.symlink_to(path)
    reader = cache.open(path)
    with pytest.raises(FileExistsError, match="overwrite"):
        cache.create(path, 3, "int8")
    assert np.array_equal(np.load(path), old)
    cache.create(link, 3, "int8", overwrite=True).close()
    assert np.load(path).tolist() == [0, 0, 0]
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o600)
    assert same_bytes(reader[:], old)
    assert names(path.parent) == ["link.npy", "x.npy"]


@pytest.mark.parametrize(
    ("paths", "shape", "layout", "error", "message"),
    [
        ("a", -1, None, ValueError, "lengths"),
        ("a", (2**40, 2**40), None, ws.StorageError, "no file can hold"),
        ("a", 1, "stripe", ValueError, "list of paths"),
        ("no/a", 1, None, FileNotFoundError, "no/a"),
        (["a", "b"], 1, None, ValueError, "need layout"),
        (["a", "./a"], 1, "stripe", ValueError, "different files"),
        (["a", "no/b"], 1, "replicate", FileNotFoundError, "no/b"),
        ([], 1, "stripe", ValueError, "empty"),
    ],
)
def test_a_create_that_raises_makes_nothing(
    cache, tmp_path, monkeypatch, paths, shape, layout, error, message
):
    monkeypatch.chdir(tmp_path)
    before = holdings()
    with pytest.raises(error, match=message):
        cache.create(paths, shape, "uint32", layout=layout)
    assert not names(tmp_path)
    assert holdings() <= before


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.EIO, "bad disk")])
def test_an_overwrite_that_fails_at_its_last_step_puts_the_old_files_back(
    cache, tmp_path, monkeypatch, links, error
):
    if not links:
        monkeypatch.setattr(os, "link", raising(PermissionError(errno.EPERM, "no links")))
    paths = members(tmp_path, "stripe")
    with cache.create(paths, ROWS, "uint32", layout="stripe") as y:
        y[:] = DATA
    before = holdings()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raising(error))
        with pytest.raises(type(error)):
            cache.create([*paths, tmp_path / "new"], 5, "int8", layout="stripe", overwrite=True)
    assert names(tmp_path) == ["0.npy", "1.npy"]
    assert holdings() <= before
    assert same_bytes(cache.open(paths)[:], DATA)


@pytest.mark.parametrize("links", [True, False])
def test_a_name_that_is_taken_during_a_create_is_left_alone(
    cache, path, system, monkeypatch, links
):
    if not links:
        monkeypatch.setattr(os, "link", raising(PermissionError(errno.EPERM, "no links")))
    system.replace("fdatasync", lambda real, descriptor: path.write_text("theirs") * 0)
    with pytest.raises(FileExistsError):
        cache.create(path, 5, "int8")
    assert (names(path.parent), path.read_text()) == (["x.npy"], "theirs")


@pytest.mark.parametrize("io", ["auto", "direct"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_flush_syncs_after_the_last_write(served, disk, io, layout):
    with ws.Cache("32KiB", io=io, device=served) as cache:
        y = cache.create(members(disk.folder, layout), ROWS, "uint32", layout=layout)
        crashes = []
        for step, flush in enumerate([y.flush, cache.flush, y.close]):
            y[:] = DATA + step
            flush()
            crashes.append(disk.crash())
        cache.open(members(disk.folder, layout), mode="r+").add_at(slice(None), 1)
    with ws.Cache("32KiB", device=served) as cache:
        for step, folder in enumerate([*crashes, disk.crash()]):
            assert same_bytes(cache.open(members(folder, layout))[:], DATA + step)


@pytest.mark.parametrize("flush", [True, False])
def test_a_kernel_flushes(served, disk, path, flush):
    data, paths = saved(path, 3000), members(disk.folder, "replicate")
    with ws.Cache("64KiB", device=served) as cache:
        y = cache.create(paths, 3000, "uint32", layout="replicate")
        copy_into(y, cache.open(path), flush=flush)
        served.synchronize()
        for replica in members(disk.crash(), "replicate"):
            assert np.array_equal(np.load(replica), data * flush)


def test_a_flush_syncs_pages_that_were_evicted_before_it(dev, disk, path):
    saved(path, (200, 1024))
    with ws.Cache("32KiB", device=dev) as cache:
        y, x = cache.create(disk.folder / "y.npy", ROWS, "uint32"), cache.open(path)
        y[3] = 7
        x[:].numpy()
        assert y.stats().bytes_written
        assert not np.load(disk.crash() / "y.npy").any()
        y.flush()
        assert (np.load(disk.crash() / "y.npy")[3] == 7).all()


@pytest.mark.parametrize("dropped", ["cache", "array"])
def test_what_is_collected_is_flushed_and_unlocked_by_the_next_open(dev, cache, disk, dropped):
    owner = cache if dropped == "array" else ws.Cache("64KiB", device=dev)
    owner.create(disk.folder / "y.npy", ROWS, "uint32")[:] = DATA
    del owner
    dev._runtime.backend.synchronize()
    gc.collect()
    cache.open(disk.folder / "y.npy", mode="r+")
    assert np.array_equal(np.load(disk.crash() / "y.npy"), DATA)


def test_exit_flushes_each_cache_and_says_which_it_could_not(dev, tmp_path):
    script = """
import atexit, errno, pathlib, sys, weakref
import warpstore as ws
from system import System
folder = pathlib.Path(sys.argv[1])
arrays = [ws.Cache("32KiB").create(folder / f"{n}.npy", 9, "uint32") for n in range(3)]
arrays.append(ws.Cache("32KiB").create([folder / "a", folder / "b"], 9, "u4", layout="replicate"))
for y in arrays:
    y[:] = 5
System(None).fail("pwrite", errno.ENOSPC, folder / "1.npy")
atexit.register(weakref.finalize._exitfunc)  # as when the first finalizer is newer than the device
"""
    done = run_script(script, dev, tmp_path)
    assert [np.load(each)[8] for each in sorted(tmp_path.iterdir())] == [5, 0, 5, 5, 5], done.stderr
    (line,) = done.stderr.splitlines()
    assert all(words in line for words in ("may be lost", "No space", "1.npy"))


def test_exit_stops_a_writer_that_never_ends_and_keeps_what_it_wrote(dev, path):
    data = saved(path, (500, 1024))
    script = """
import sys, threading
import warpstore as ws
from support import copy_into
from warpstore.runtime import exit_hook
exit_hook._GRACE_SECONDS = 0.1
cache = ws.Cache("64KiB")
x, y = cache.open(sys.argv[1]), cache.create(sys.argv[1] + ".copy", 128, "uint32")
threading.Thread(target=copy_into, args=(y, x), kwargs={"forever": True}, daemon=True).start()
while x._opened().files[0].io_counters()[0] < 1000:
    threading.Event().wait(0.01)
"""
    done = run_script(script, dev, path)
    assert "still running at exit" in done.stderr
    assert np.array_equal(np.load(f"{path}.copy"), data[0, :128]), done.stderr


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_pages_that_the_disk_refuses_stay_dirty_until_it_takes_them(served, system, path, code):
    saved(path.with_name("other.npy"), (100, 1024))
    with ws.Cache("32KiB", device=served) as cache:
        y, other = cache.create(path, ROWS, "uint32"), cache.open(path.with_name("other.npy"))
        y[:4] = DATA[:4]
        served.synchronize()
        system.fail("pwrite", code)
        for needs_a_write in (y.flush, cache.flush, lambda: other[:].numpy(), y.flush):
            with pytest.raises(ws.StorageError, match="writing byte") as caught:
                needs_a_write()
            assert (caught.value.errno, caught.value.filename) == (code, str(path))
        assert same_bytes(y[:4], DATA[:4])
        system.restore()
        y.flush()
        assert np.array_equal(np.load(path)[:4], DATA[:4])


def test_a_close_that_loses_writes_says_so_and_saves_the_other_files(dev, system, disk):
    before, paths = holdings(), members(disk.folder, "several")
    cache = ws.Cache("64KiB", device=dev)
    arrays = [cache.create(each, 9, "uint32") for each in paths]
    for y in arrays:
        y[:] = 5
    system.fail("pwrite", errno.ENOSPC, paths[0])
    with pytest.raises(ws.StorageError, match=r"(?s)No space.*0\.npy.*may be lost"):
        cache.close()
    assert [np.load(each)[8] for each in members(disk.crash(), "several")] == [0, 5]
    assert holdings() <= before


def test_a_collected_caches_failure_is_not_hidden_by_another_error(dev, cache, system, path):
    y = ws.Cache("32KiB", device=dev).create(path, 9, "uint32")
    x = cache.create(path.with_name("short.npy"), 1, "uint32")
    y[:] = 5
    copy_into(y, x)
    dev._runtime.backend.synchronize()
    system.fail("pwrite", errno.ENOSPC)
    del y
    with pytest.raises(IndexError):
        x[0]
    with pytest.raises(ws.StorageError, match=r"(?s)No space.*may be lost"):
        x[0]


def test_a_failed_sync_is_never_retried_as_though_it_had_worked(served, system, path, monkeypatch):
    saved(path.with_name("source.npy"), 9)
    advice = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: advice.append(arguments[1:]))
    with ws.Cache("32KiB", device=served) as cache:
        y, x = cache.create(path, 9, "uint32"), cache.open(path.with_name("source.npy"))
        y[:] = 5
        system.fail("fdatasync", errno.EIO)
        with pytest.raises(ws.StorageError, match="a sync failed"):
            y.flush()
        system.restore()

        def from_a_kernel():
            copy_into(y, x, flush=True)
            served.synchronize()

        for flush in (y.flush, cache.flush, from_a_kernel, y.close):
            with pytest.raises(ws.StorageError, match="a sync failed"):
                flush()
    assert advice == [(0, 0, os.POSIX_FADV_DONTNEED)]


def test_a_write_never_hides_that_the_file_was_cut_short(cache, path):
    y = cache.create(path, ROWS, "uint32")
    y[11] = 5
    os.truncate(path, 5000)
    with pytest.raises(ws.StorageError, match="cut short"):
        y.close()
    assert path.stat().st_size == 5000


def test_another_kernels_error_does_not_cost_a_closing_array_its_writes(cache, path, monkeypatch):
    y = cache.create(path, ROWS, "uint32")
    y[:] = DATA
    real = volumes.Volumes.write_back

    def fail_once(*arguments):
        monkeypatch.setattr(volumes.Volumes, "write_back", real)
        raise ws.KernelError("another's")

    monkeypatch.setattr(volumes.Volumes, "write_back", fail_once)
    with pytest.raises(ws.KernelError, match="another's"):
        y.close()
    assert np.array_equal(np.load(path), DATA)


@pytest.mark.parametrize("interruptions", [1, 2])
def test_ctrl_c_in_a_close_leaves_the_writes_for_the_next(dev, path, monkeypatch, interruptions):
    before, cache = holdings(), ws.Cache("64KiB", device=dev)
    y = cache.create(path, ROWS, "uint32")
    y[:] = DATA
    for _ in range(interruptions):
        interrupt_the_next_write_back(monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            cache.close()
    y.close()
    assert np.array_equal(np.load(path), DATA)
    assert holdings() <= before


def test_pages_that_a_failed_close_left_never_reach_another_file(dev, system, tmp_path):
    lost, innocent = members(tmp_path, "several")
    data = saved(innocent, (100, 1024))
    with ws.Cache("32KiB", device=dev) as cache:
        y = cache.create(lost, ROWS, "uint32")
        y[:4] = DATA[:4]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(volumes.Volumes, "_run", raising(ws.KernelError("no launch")))
            with pytest.raises(ws.KernelError, match="no launch"):
                y.close()
        assert same_bytes(cache.open(innocent, mode="r+")[::-1], data[::-1])
    assert np.array_equal(np.load(innocent), data)


def test_a_slow_request_of_another_cache_does_not_keep_a_flushed_file_locked(
    cache, path, monkeypatch
):
    y = cache.create(path, 9, "uint32")
    y[:] = 5
    handle = y._opened()
    with monkeypatch.context() as patch:
        patch.setattr(cache._page_cache._service, "drain", lambda *seconds: False)
        y.close()
    assert cache.open(path, mode="r+")[8].numpy() == 5
    for leaked in (handle.paged.volume, *handle.files):
        leaked.close()
