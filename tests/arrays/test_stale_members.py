"""Sets with a member that is behind the others, and sets whose writer crashed."""

import errno
import itertools
import os
import shutil
import struct
import tempfile
import time
import weakref

import numpy as np
import pytest
from support import copy_into, same_bytes, saved
from system import members

import warpstore as ws
from warpstore.arrays import multifile, replicas

COUNT = 3000
SETS = ["stripe", "replicate"]
MODES = ["r", "r+"]


@pytest.fixture
def cache(dev):
    with ws.Cache("32KiB", device=dev) as cache:
        yield cache


def contents(paths):
    return [each.read_bytes() for each in paths]


def laid_out(folder, images):
    """Files with these contents, as a writer that was killed would leave them."""
    folder.mkdir()
    paths = members(folder, "several", len(images))
    for path, image in zip(paths, images, strict=True):
        path.write_bytes(image)
    return paths


def later():
    time.sleep(0.02)  # than a tick of the file system's clock


def closed_replicas(cache, folder):
    paths = members(folder, "replicate")
    with cache.create(paths, COUNT, "uint32", layout="replicate") as y:
        y[:] = 1
    return paths


def test_a_set_takes_no_dtype(cache, tmp_path):
    with pytest.raises(ValueError, match="a set describes itself, so it takes no dtype"):
        cache.open(closed_replicas(cache, tmp_path), dtype="uint32")


@pytest.mark.parametrize("flusher", ["python", "kernel"])
@pytest.mark.parametrize("layout", SETS)
def test_a_copy_from_before_any_flush_is_refused(served, tmp_path, path, layout, flusher):
    paths, data = members(tmp_path, layout), saved(path, COUNT)
    with ws.Cache("32KiB", device=served) as cache:
        y, x = cache.create(paths, COUNT, "uint32", layout=layout), cache.open(path)
        moments = [contents(paths)]
        for _ in range(2):
            copy_into(y, x, flush=flusher == "kernel")
            served.synchronize() if flusher == "kernel" else y.flush()
            moments.append(contents(paths))
        y.close()
        moments.append(contents(paths))
        cases = itertools.product(itertools.combinations(moments, 2), (0, 1), MODES)
        for number, ((old, new), stale, mode) in enumerate(cases):
            images = [(old if n == stale else new)[n] for n in (0, 1)]
            mixed = laid_out(tmp_path / f"mixed{number}", images)
            with pytest.raises(ws.FormatError, match="different times"):
                cache.open(mixed, mode=mode)
            assert contents(mixed) == images
        for number, moment in enumerate(moments[1:]):
            assert same_bytes(cache.open(laid_out(tmp_path / f"whole{number}", moment))[:], data)


@pytest.mark.parametrize("layout", SETS)
def test_a_power_cut_in_any_flush_keeps_the_last_one(cache, disk, layout):
    paths = members(disk.folder, layout)
    with cache.create(paths, COUNT, "uint32", layout=layout) as y:
        images = {}
        for step in (1, 2):
            disk.history.clear()
            y[:] = step
            y.flush()
            for synced, held in disk.history:
                choices = itertools.product(*([synced[p.name], held[p.name]] for p in paths))
                images |= dict.fromkeys(choices, step - 1)
    assert len(images) > 12
    for image, promised in images.items():
        after = members(disk.crash(dict(zip(("0.npy", "1.npy"), image, strict=True))), layout)
        with cache.open(after, mode="r+") as x:
            assert x[:].numpy().min() >= promised


def test_a_flush_costs_two_syncs_a_member_and_none_if_nothing_was_written(cache, disk):
    y = cache.create(members(disk.folder, "stripe"), COUNT, "uint32", layout="stripe")
    disk.history.clear()
    y[0] = 1
    y.flush()
    y.flush()
    assert len(disk.history) == 4


@pytest.mark.parametrize("stale", [0, 1])
def test_a_copy_that_overlapped_the_last_flush_does_not_count(cache, tmp_path, stale):
    """cp reads the data first and the label last."""
    paths = members(tmp_path, "replicate")
    with cache.create(paths, COUNT, "uint32", layout="replicate") as y:
        y[:] = 1
        y.flush()
        before = paths[stale].read_bytes()
        y[:] = 2
        y.flush()
        crashed = laid_out(tmp_path / "crashed", contents(paths))
    later()
    crashed[stale].write_bytes(before[:-64] + crashed[stale].read_bytes()[-64:])
    for mode in MODES:
        with cache.open(crashed, mode=mode) as x:
            assert (x[:].numpy() == 2).all()
    assert all((np.load(each) == 2).all() for each in crashed)
    # What the repair overwrote is kept.
    [undo] = crashed[0].parent.glob(f".warpstore-{stale}.npy-*.undo")
    records, rebuilt = undo.read_bytes(), bytearray(crashed[stale].read_bytes())
    while records:
        position, length = struct.unpack_from("<2Q", records)
        rebuilt[position : position + length] = records[16 : 16 + length]
        records = records[16 + length :]
    assert rebuilt[:-64] == before[:-64]


@pytest.mark.parametrize("whole_set_copied", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("alone", [0, 1])
def test_a_replica_that_was_written_alone_is_refused(
    cache, tmp_path, alone, mode, whole_set_copied
):
    paths = closed_replicas(cache, tmp_path)
    if whole_set_copied:
        paths = laid_out(tmp_path / "copy", contents(paths))
    mapped = np.load(paths[alone], mmap_mode="r+")
    mapped[-1] = 9
    mapped.flush()
    before = contents(paths)
    with pytest.raises(ws.FormatError, match="written alone"):
        cache.open(paths, mode=mode)
    assert contents(paths) == before


def test_only_replicas_that_may_have_changed_are_compared(cache, tmp_path, monkeypatch):
    paths, reads = closed_replicas(cache, tmp_path), []
    real = replicas._read
    monkeypatch.setattr(replicas, "_read", lambda *given: reads.append(given) or real(*given))
    monkeypatch.setattr(replicas, "_TICK_NS", 10**12)  # however loaded the machine is
    paths[0] = paths[0].rename(tmp_path / "moved")
    paths[1] = shutil.copy2(paths[1], tmp_path / "copied")
    for mode in MODES:
        cache.open(paths, mode=mode).close()
    assert not reads
    os.utime(paths[0])
    cache.open(paths, mode="r+").close()
    assert len(reads) == 2
    assert (cache.open(paths)[:].numpy() == 1).all()
    assert len(reads) == 2


@pytest.mark.parametrize("call", ["pwrite", "fdatasync"])
@pytest.mark.parametrize("failing", [0, 1])
def test_a_replica_that_failed_does_not_count(cache, system, tmp_path, call, failing):
    paths = closed_replicas(cache, tmp_path)
    y = cache.open(paths, mode="r+")
    old = paths[failing].read_bytes()
    y[:] = 2
    system.fail(call, errno.EIO, paths[failing])
    with pytest.raises(ws.StorageError):
        y.flush()
    images = contents(paths)
    with pytest.raises(ws.StorageError):
        y.close()
    system.restore()
    images[failing] = old[:-64] + images[failing][-64:]  # the disk kept none of its data
    crashed = laid_out(tmp_path / "crashed", images)
    later()
    crashed[1 - failing].chmod(0o644)  # so that its ctime does not speak for it
    for mode in MODES:
        with cache.open(crashed, mode=mode) as x:
            assert (x[:].numpy() == 2).all()


@pytest.mark.parametrize("layout", SETS)
def test_a_flush_does_not_vouch_for_a_member_restored_under_the_writer(cache, tmp_path, layout):
    paths = members(tmp_path, layout)
    y = cache.create(paths, COUNT, "uint32", layout=layout)
    old = paths[0].read_bytes()
    y[:] = 1
    y.flush()
    with paths[0].open("r+b") as file:
        file.write(old)
    y[:] = 2
    with pytest.raises(ws.StorageError, match=r"0\.npy"):
        y.close()
    with pytest.raises(ws.FormatError, match="different times"):
        cache.open(paths)


@pytest.mark.parametrize("flushes", [1, 1000])
@pytest.mark.parametrize("layout", SETS)
def test_a_reader_opens_while_a_writer_steps_the_stamps(
    dev, cache, tmp_path, monkeypatch, layout, flushes
):
    paths = members(tmp_path, layout)
    y = cache.create(paths, COUNT, "uint32", layout=layout)
    real, turns = multifile.read_member, itertools.count()

    def read_after_a_flush(file):
        if 0 < next(turns) <= flushes:
            y[0] = 7
            y.flush()
        return real(file)

    with ws.Cache("32KiB", device=dev) as other, monkeypatch.context() as patch:
        patch.setattr(multifile, "read_member", read_after_a_flush)
        assert other.open(paths)[0].numpy() == 7


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("count", "stale"), [(2, 0), (2, 1), (3, 1)])
def test_a_copy_that_overlapped_the_close_is_refused(cache, tmp_path, count, stale, mode):
    """shutil.copy2 reads the data, then the label, and only then the modification time."""
    paths, backup = members(tmp_path, "replicate", count), tmp_path / "backup"
    with cache.create(paths, COUNT, "uint32", layout="replicate") as y:
        y[:] = 1
        y.flush()
        before = paths[stale].read_bytes()
        y[:] = 2
    backup.write_bytes(before[:-64] + paths[stale].read_bytes()[-64:])
    shutil.copystat(paths[stale], backup)
    later()
    shutil.copy2(backup, paths[stale])
    with pytest.raises(ws.FormatError, match="restored from a copy"):
        cache.open(paths, mode=mode)


def test_a_restored_copy_does_not_count_though_it_is_a_step_ahead(cache, tmp_path):
    paths = members(tmp_path, "replicate")
    with cache.create(paths, COUNT, "uint32", layout="replicate") as y:
        before = paths[0].read_bytes()
        y[:] = 2
        y.flush()
        crashed = laid_out(tmp_path / "crashed", contents(paths))
    label = multifile.Label(*multifile._FIELDS.unpack_from(crashed[0].read_bytes()[-64:]))
    ahead = label._replace(stamp=label.stamp ^ 1 << 40, previous_stamp=label.stamp)
    later()
    crashed[0].write_bytes(before[:-64] + multifile.pack(ahead, before[:4096]))
    with cache.open(crashed, mode="r+") as x:
        assert (x[:].numpy() == 2).all()


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2, shutil.move])
@pytest.mark.parametrize("layout", SETS)
def test_a_set_that_was_copied_or_moved_slowly_opens(cache, tmp_path, layout, copy):
    paths = members(tmp_path, layout, 3)
    with cache.create(paths, COUNT, "uint32", layout=layout) as y:
        y[:] = 1
    for number, path in enumerate(paths):
        later()
        paths[number] = copy(path, tmp_path / f"copy{number}")
    for mode in MODES:
        with cache.open(paths, mode=mode) as x:
            assert (x[:].numpy() == 1).all()


def test_closing_gives_a_new_modification_time(cache, tmp_path):
    """Or rsync, which goes by the time, would keep the label of an unfinished set."""
    paths = members(tmp_path, "replicate")
    with cache.create(paths, COUNT, "uint32", layout="replicate") as y:
        y[:] = 1
        y.flush()
        flushed = max(each.stat().st_mtime_ns for each in paths)
        later()
    assert all(each.stat().st_mtime_ns > flushed for each in paths)


def unequal_after_a_crash(cache, folder):
    paths = members(folder, "replicate")
    with cache.create(paths, COUNT, "uint32", layout="replicate") as y:
        y[:] = 1
        y.flush()
        images = contents(paths)
    images[1] = images[1][:4096] + b"\7" + images[1][4097:]
    return laid_out(folder / "crashed", images)


def test_a_set_in_a_read_only_folder_is_repaired(cache, tmp_path, monkeypatch):
    crashed = unequal_after_a_crash(cache, tmp_path)
    folder = crashed[0].parent
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not os.geteuid():  # whom no mode stops
        monkeypatch.setattr(os, "access", lambda path, *_, **__: path != folder.resolve())
    folder.chmod(0o555)
    try:
        cache.open(crashed, mode="r+").close()
    finally:
        folder.chmod(0o755)
    assert np.array_equal(*map(np.load, crashed))
    assert len(list(tmp_path.glob(".warpstore-*.undo"))) == 1


def test_a_repair_that_finds_the_disk_full_leaves_nothing(cache, tmp_path, monkeypatch):
    crashed = unequal_after_a_crash(cache, tmp_path)
    before = contents(crashed)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(ws.StorageError, match="No space"):
            cache.open(crashed, mode="r+")
    assert (sorted(crashed[0].parent.iterdir()), contents(crashed)) == (crashed, before)


def test_the_stamps_outlive_the_cache_if_a_request_is_stuck(dev, tmp_path, monkeypatch):
    cache = ws.Cache("32KiB", device=dev)
    y = cache.create(members(tmp_path, "stripe"), COUNT, "uint32", layout="stripe")
    page_cache = cache._page_cache
    [state] = [weakref.ref(each._state) for each in page_cache.sources._set_writers.values()]

    def stuck(handles):
        raise ws.KernelError("stuck")

    with monkeypatch.context() as patch:
        patch.setattr(page_cache, "write_and_sync", stuck)
        patch.setattr(page_cache._service, "drain", lambda *_: False)
        with pytest.raises(ws.KernelError):
            y.close()
    cache.close()
    page_cache.sources._set_writers.clear()  # as when the cache is collected
    assert state() is not None


@pytest.mark.parametrize("layout", SETS)
def test_members_open_under_any_suffix(cache, tmp_path, layout):
    paths = members(tmp_path, layout)
    cache.create(paths, COUNT, "uint32", layout=layout).close()
    paths = [paths[0].rename(tmp_path / "a.bin"), paths[1].rename(tmp_path / "b.safetensors")]
    with cache.open(paths, mode="r+") as y:
        y[:] = 3
    assert (cache.open(paths)[:].numpy() == 3).all()
