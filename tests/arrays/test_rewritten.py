"""A reader whose file someone else changes gets the new data or an error, and never a mix."""

import errno
import json
import os
import time

import numpy as np
import pytest
from support import same_bytes, saved

import warpstore as ws
from warpstore.io import watch

ROWS = (12, 1024)


@pytest.fixture
def cache(dev):
    with ws.Cache("1MiB", device=dev) as cache:
        yield cache


@pytest.fixture
def wait(monkeypatch):
    """Moves the watch's clock on, and lets the file system's tick."""
    passed = [0.0]

    class Clock:
        time = staticmethod(time.time)

        @staticmethod
        def monotonic():
            return time.monotonic() + passed[0]

    def wait(seconds=1.0):
        passed[0] += seconds
        time.sleep(0.02)

    monkeypatch.setattr(watch, "time", Clock)
    return wait


def by_saving(path, data, dev):
    np.save(path, data)


def by_mapping(path, data, dev):
    np.load(path, mmap_mode="r+")[:] = data


def by_another_cache(path, data, dev):
    with ws.Cache("32KiB", device=dev) as cache:
        cache.open(path, mode="r+")[:] = data


def keeping_its_time(path, data, dev):
    status = path.stat()
    np.save(path, data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("rewrite", [by_saving, by_mapping, by_another_cache, keeping_its_time])
def test_the_new_data(dev, cache, path, wait, rewrite):
    data = saved(path, ROWS)
    x = cache.open(path)
    twice = cache.concatenate([x, x])
    assert same_bytes(x[:6], data[:6])
    assert same_bytes(twice[:6], data[:6])
    wait()
    rewrite(path, ~data, dev)
    wait()
    assert same_bytes(x[:], ~data)
    assert same_bytes(twice[:], np.vstack([~data] * 2))


def test_a_writer_that_has_only_read_is_a_reader(cache, path, wait):
    data = saved(path, ROWS)
    y = cache.open(path, mode="r+")
    y[:6].numpy()
    wait()
    np.save(path, ~data)
    wait()
    assert same_bytes(y[:], ~data)


def test_a_mapping_that_is_written_again_with_no_change_of_time(cache, path, wait):
    saved(path, ROWS)
    x, mapping = cache.open(path), np.load(path, mmap_mode="r+")
    for value in (1, 2, 3):
        wait()
        mapping[:] = value
        wait()
        assert (x[:].numpy() == value).all()


@pytest.mark.parametrize("other", [np.zeros(ROWS, "float32"), np.zeros((24, 1024), "uint32")])
def test_another_array_is_an_error_until_the_file_is_opened_again(cache, path, wait, other):
    saved(path, ROWS)
    x = cache.open(path)
    x[:6].numpy()
    wait()
    np.save(path, other)
    wait()
    for reader in (x, x, cache.concatenate([x, x])):
        with pytest.raises(ws.StorageError, match="rewritten while open") as caught:
            reader[0]
        assert (caught.value.errno, caught.value.filename) == (errno.ESTALE, str(path))
    assert same_bytes(cache.open(path)[:], other)


@pytest.mark.parametrize("is_during", [True, False])
def test_a_launch_that_reads_on_after_the_change_is_an_error(
    served, system, path, monkeypatch, is_during
):
    data, changes = saved(path, (40, 1024)), []

    def change():
        time.sleep(0.02)
        changes.append(by_mapping(path, ~data, served))
        time.sleep(0.3)

    def pread(real, *arguments):
        if is_during and not changes:
            changes.append(None)
            change()
        return real(*arguments)

    with ws.Cache("32KiB", device=served) as cache:
        system.forbid_mappings()
        x = cache.open(path)
        x[:].numpy()  # which compiles
        system.replace("pread", pread)
        monkeypatch.setattr(watch, "_STALE_SECONDS", 0.2 if is_during else 1.0)
        rows = x[:] if is_during else x[0]
        served._runtime.backend.synchronize()
        if is_during:
            with pytest.raises(ws.StorageError, match="mix of old and new"):
                rows.numpy()
        else:
            change()
            time.sleep(0.8)
            assert same_bytes(rows, data[0])
        assert same_bytes(x[:], ~data)


def test_an_open_view_keeps_its_pages_so_only_a_write_is_an_error(cache, path, wait):
    data = saved(path, ROWS)
    x, y = cache.open(path), cache.create(path.with_name("y.npy"), 9, "uint32")
    with x.view(), y.view():
        path = path.rename(path.with_name("moved.npy"))
        wait()
        assert same_bytes(x[0], data[0])
        np.save(path, ~data)
        wait()
        with pytest.raises(ws.StorageError, match="end the cache's views"):
            x[0]
    assert same_bytes(x[:], ~data)


def test_an_idle_writers_close_does_not_hide_a_change(cache, path, wait):
    data = saved(path, ROWS)
    x = cache.open(path)
    with cache.open(path, mode="r+"):
        x[:].numpy()
        wait()
        np.save(path, ~data)
    wait()
    assert same_bytes(x[:], ~data)


def test_a_tensor_is_not_disturbed_by_a_write_to_the_one_before_it(cache, tmp_path, wait):
    path, spans = tmp_path / "m.safetensors", {"a": (0, 99_000), "b": (99_000, 99_009)}
    fields = {
        n: {"dtype": "U8", "shape": [e - b], "data_offsets": [b, e]} for n, (b, e) in spans.items()
    }
    header = json.dumps(fields).encode()
    start = len(header).to_bytes(8, "little") + header
    path.write_bytes(start + b"1" * 99_009)
    b = cache.open(path, name="b")
    b[:].numpy()
    wait()
    path.write_bytes(start + b"2" * 99_009)
    wait()
    assert b[:].numpy().tobytes() == b"2" * 9


def test_renaming_appending_and_deleting_are_no_error(cache, path, wait):
    data = np.arange(5000, dtype="uint32")
    data.tofile(path)
    x, moved = cache.open(path, dtype="uint32"), path.with_name("moved")
    with path.open("ab", buffering=0) as file:
        for change in (lambda: path.rename(moved), lambda: file.write(b"more"), moved.unlink):
            assert same_bytes(x[:], data)
            change()
            wait()
    assert same_bytes(x[:], data)


def test_the_caches_own_writes_cost_its_readers_no_pages(cache, path, wait):
    saved(path, ROWS)
    x = cache.open(path)
    wait()
    with cache.open(path, mode="r+") as y:
        y[:] = 7
    for _ in range(2):
        wait()
        assert (x[:].numpy() == 7).all()
    assert x.stats().misses == 0


@pytest.mark.parametrize("layout", ["stripe", "replicate"])
def test_an_old_copy_over_one_member_is_never_read(cache, tmp_path, wait, layout):
    paths = [tmp_path / "a", tmp_path / "b"]
    with cache.create(paths, ROWS, "uint32", layout=layout) as y:
        old = paths[0].read_bytes()
        y[:] = 7
    x = cache.open(paths)
    wait()
    paths[0].write_bytes(old)
    wait()
    if layout == "stripe":
        with pytest.raises(ws.StorageError, match="different times"):
            x[:]
    else:
        assert (x[:].numpy() == 7).all()
