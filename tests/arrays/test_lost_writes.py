"""No flush or close succeeds once an error has stopped a write whose call had returned."""

import contextlib
import errno

import numpy as np
import pytest
from support import copy_into, saved

import warpstore as ws

ROWS = (24, 1024)
SOURCE = """
#include <warpstore.cuh>
__global__ void write(ws::Array<unsigned> y, ws::Array<const unsigned> x, int way, int from) {
  unsigned value = x[from] | 1;
  for (unsigned long long i = 0; i < y.size(); i += 1024) {
    if (way == 0) y.store(i, value);
    if (way == 1) y.atomic_add(i, value);
    if (way == 2) y.write(i, 1, &value, 1);
    if (way == 3) {
      auto page = y.pin(i);
      for (unsigned k = 0; k < min(page.size(), 1u); ++k) page.store(k, value);
    }
  }
}"""


@pytest.fixture
def cache(dev):
    with ws.Cache("32KiB", device=dev) as cache:
        yield cache


@pytest.fixture
def x(cache, tmp_path):
    saved(tmp_path / "source.npy", 10)
    return cache.open(tmp_path / "source.npy")


def write(y, x, way=0, source=0):
    y._device.compile(SOURCE, "write").launch(1, 1, y, x, way, source)


def assert_lost(cache, y):
    for flush in (y.flush, cache.flush, y.flush, y.close):
        with pytest.raises(ws.StorageError, match="writes were lost"):
            flush()


@pytest.mark.parametrize("way", [0, 1, 2, 3, "assign", "add_at"])
def test_after_a_full_disk(cache, x, system, path, way):
    y = cache.create(path, ROWS, "uint32")
    system.fail("pwrite", errno.ENOSPC)
    if way == "assign":
        y[:] = 1
    elif way == "add_at":
        y.add_at(slice(None, None, -1), 1)
    else:
        write(y, x, way)
    with pytest.raises(ws.StorageError, match=r"(?s)No space.*writes were lost") as caught:
        y.flush()
    assert caught.value.errno == errno.ENOSPC
    system.restore()
    assert_lost(cache, y)
    assert 0 < np.load(path).any(axis=1).sum() < len(y), "what reached the cache is still saved"


@pytest.mark.parametrize("way", range(4))
def test_after_an_error_on_another_array(dev, cache, x, path, way):
    y, innocent = cache.create(path, ROWS, "uint32"), cache.create(f"{path}.2.npy", 9, "uint32")
    innocent[:] = 5
    write(y, x, way, source=10)
    with pytest.raises(IndexError):
        dev.synchronize()
    innocent.flush()
    assert_lost(cache, y)


def test_a_kernels_flush_fails_too(dev, cache, x, path):
    y = cache.create(path, 10, "uint32")
    write(y, x, source=10)
    with pytest.raises(IndexError):
        dev.synchronize()
    copy_into(y, x, flush=True)
    with pytest.raises(ws.StorageError, match="writes were lost"):
        dev.synchronize()
    assert_lost(cache, y)


def test_only_writing_all_of_it_again_or_reopening_makes_up_for_the_loss(dev, cache, x, path):
    y, reader = cache.create(path, ROWS, "uint32"), cache.open(path)

    def lose():
        write(y, x, source=10)
        with pytest.raises(IndexError):
            dev.synchronize()

    lose()
    y[1:] = 2
    y.add_at(slice(None), 1)
    with pytest.raises(ValueError, match="broadcast"):
        y[:] = [1, 2]
    with pytest.raises(ws.StorageError, match="writes were lost"):
        y.flush()
    y[:] = 7
    y.flush()
    assert (np.load(path) == 7).all()
    lose()
    assert_lost(cache, y)
    cache.open(path, mode="r+").flush()
    reader.close()


@pytest.mark.parametrize("cause", ["kernel", "disk"])
def test_a_loss_through_a_concatenation_stays_with_its_parts(
    dev, cache, x, system, tmp_path, cause
):
    parts = [cache.create(tmp_path / f"{n}.npy", 9, "uint32") for n in range(2)]
    both = cache.concatenate(parts)
    write(both, x, source=10 if cause == "kernel" else 0)
    if cause == "disk":
        system.fail("pwrite", errno.ENOSPC)
    for call in (parts[1].flush, both.close):
        with pytest.raises(ws.Error, match="No space" if cause == "disk" else "writes were lost"):
            call()
    system.restore()
    for part in parts:
        assert_lost(cache, part)


@pytest.mark.parametrize("batch_bytes", [4096, 1 << 20])
def test_a_batch_with_a_bad_index_is_refused_whole_and_loses_nothing(
    dev, cache, path, monkeypatch, batch_bytes
):
    monkeypatch.setattr("warpstore.arrays.values.BATCH_BYTES", batch_bytes)
    with cache.create(path, ROWS, "uint32") as y, pytest.raises(IndexError, match="index 99"):  # noqa: PT012
        y[dev.asarray(np.array([0, 1, 99]))] = np.arange(1, 3073, dtype="u4").reshape(3, -1)
        dev.synchronize()
    assert not np.load(path).any()


@pytest.mark.parametrize("leaves", [True, False])
def test_a_with_block_keeps_the_error_that_caused_the_loss(dev, cache, x, path, leaves):
    def run():
        with cache.create(path, ROWS, "uint32") as y:
            write(y, x, source=10)
            with contextlib.suppress(() if leaves else IndexError):
                dev.synchronize()

    with pytest.raises(IndexError if leaves else ws.StorageError, match="writes were lost"):
        run()


def test_a_deleted_file_can_be_used_and_closed_but_not_flushed(cache, path):
    y = cache.create(path, ROWS, "uint32")
    moved = path.rename(path.with_name("moved.npy"))
    y[:] = 1
    y.flush()
    moved.unlink()
    y[:] = 2
    for flush in (y.flush, cache.flush):
        with pytest.raises(ws.StorageError, match="deleted or replaced"):
            flush()
    assert (y[:].numpy() == 2).all()
    y.close()
