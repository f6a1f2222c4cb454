"""Writing from Python."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import full_grid, same_bytes, saved

import warpstore as ws
from warpstore.arrays import values

PAGE_WORDS = 128
ROWS = 60
PADDED = np.dtype({"names": ["a", "b"], "formats": ["u1", "f4"], "offsets": [0, 8], "itemsize": 20})
INDICES = {
    "integer": -3,
    "run": slice(7, 41),
    "everything": ...,
    "backwards": slice(50, 3, -7),
    "empty slice": slice(5, 5),
    "empty list": [],
    "list": [9, -1, 0],
    "rising list": [4, 5, 6],
    "mask": np.arange(ROWS) % 3 == 1,
    "grid": np.array([[3, 1, -2], [8, 20, 30]], "int8"),
    "whole axes": ([2, 11], slice(None)),
}


def noise(shape):
    return np.random.default_rng(1).integers(2**32, size=shape, dtype="uint32")


def holds(y, path, expected):
    """In the cache, and then in the file."""
    cached = same_bytes(y[:], expected)
    y.flush()
    return cached and np.load(path).tobytes() == expected.tobytes()


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_indexing_and_broadcasting_are_numpys(dev, cache, path, index):
    data = saved(path, (ROWS, 5, 9))
    y, shape = cache.open(path, mode="r+"), data[index].shape
    for turn, given in enumerate([shape, (5, 9), (9,), (5, 1), (), (1, *shape), (*shape[:-1], 1)]):
        rows = noise(given) ^ np.uint32(turn)
        for wrap in (np.asarray, dev.asarray):
            rows = ~rows
            y[index], data[index] = wrap(rows), rows
            assert same_bytes(y[:], data)
    assert holds(y, path, data)


def test_values_that_lose_nothing_are_cast(cache, path):
    data = saved(path, (ROWS, 3), "int16")
    y = cache.open(path, mode="r+")
    for index, rows in enumerate([7, 2.0, True, [1, 2, 3], np.array([1.0, -2, 7]), noise(3) >> 17]):
        y[[index, index + 20]] = data[[index, index + 20]] = rows
    assert holds(y, path, data)


@pytest.mark.parametrize(
    ("dtype", "rows", "error", "message"),
    [
        ("uint16", np.array([1, 70000]), ValueError, "the value 70000 does not fit uint16"),
        ("uint16", np.int64(-1), ValueError, "-1 does not fit"),
        ("int32", [1, 2.5], TypeError, "float64"),
        ("float16", np.array([1, 1e5], "f4"), ValueError, "100000.0 does not fit float16"),
        ("float32", np.array([1, 1j]), TypeError, "complex128"),
        ("float32", np.ma.array([1, 2], mask=[0, 1]), ValueError, "masked"),
    ],
)
def test_a_value_that_would_change_is_refused(cache, path, dtype, rows, error, message):
    y = cache.create(path, 2, dtype)
    for write in (y.__setitem__, y.add_at):
        with pytest.raises(error, match=message):
            write([0, 1], rows)
    assert holds(y, path, np.zeros(2, dtype))


def test_a_bad_value_at_the_end_of_a_mapping_stops_its_first_batch(
    cache, path, tmp_path, monkeypatch
):
    monkeypatch.setattr(values, "BATCH_BYTES", 1000)
    source = np.lib.format.open_memmap(tmp_path / "source.npy", "w+", "int64", (ROWS, 50))
    source[:], source[-1, -1] = 7, 2**16
    y = cache.create(path, source.shape, "uint16")
    with pytest.raises(ValueError, match="65536 does not fit"):
        y[:] = source
    assert holds(y, path, np.zeros(source.shape, "uint16"))
    source[-1, -1] = 9
    y[:] = source
    assert holds(y, path, source.astype("uint16"))


def test_numbers_are_not_written_as_the_bytes_of_a_void_array(cache, path):
    np.save(path, np.ones(2, bfloat16))
    y = cache.open(path, mode="r+")
    with pytest.raises(TypeError, match="dtype='bfloat16'"):
        y[:] = np.array([1.5, 2.5], "float32")
    y[:] = data = np.array([1.5, 2.5], bfloat16)
    assert holds(y, path, data.view("V2"))


def test_masked_indices_are_refused(cache, path):
    y = cache.create(path, 2, "int32")
    with pytest.raises(ValueError, match="indices are masked"):
        y[np.ma.array([0, 1], mask=[0, 1])] = 1


@pytest.mark.parametrize("width", [1, 200])
def test_the_last_duplicate_wins(dev, cache, path, width):
    data = saved(path, (ROWS, width))
    y, count = cache.open(path, mode="r+"), full_grid(dev) // 16
    indices = np.random.default_rng(0).integers(-ROWS, ROWS, count)
    rows = noise((count, width))
    y[dev.asarray(indices)] = rows
    for index, row in zip(indices, rows, strict=True):
        data[index] = row
    assert holds(y, path, data)


def test_host_rows_go_over_in_batches(cache, path, monkeypatch):
    monkeypatch.setattr(values, "BATCH_BYTES", 1000)
    data = saved(path, (ROWS, 50))
    y = cache.open(path, mode="r+")
    for index in (slice(2, 55), slice(None, None, -3), np.arange(40) % 13 * 2):
        y[index] = data[index] = rows = noise(data[index].shape)
        y.add_at(index, rows)
        np.add.at(data, index, rows)
        assert holds(y, path, data)


@pytest.mark.parametrize("dtype", ["int8", "float16", bfloat16, "complex64"])
def test_add_at_accumulates_duplicates(cache, path, dtype):
    # The sums are small whole numbers, so that their order does not matter.
    y, data = cache.create(path, (ROWS, 101), dtype), np.zeros((ROWS, 101), dtype)
    indices = np.random.default_rng(0).integers(-ROWS, ROWS, 300)
    rows = (noise((300, 101)) % 7).astype("int8") - 3
    rows = (rows * (1 + 2j) if data.dtype.kind == "c" else rows).astype(dtype)
    for given in (rows, rows[0], 2):
        y.add_at(indices, given)
        np.add.at(data, indices, np.broadcast_to(given, rows.shape).astype(dtype))
    assert holds(y, path, data)


def test_a_full_grid_adds_to_a_few_rows(dev, cache, path):
    y = cache.create(path, (11, PAGE_WORDS), "uint32")
    indices = np.random.default_rng(0).integers(0, 11, full_grid(dev) // 8)
    y.add_at(indices, 3)
    assert holds(y, path, np.outer(np.bincount(indices), [3] * PAGE_WORDS).astype("uint32"))


@pytest.mark.parametrize("dtype", ["?", "f2", bfloat16, "c8", "u1,f8,i2", "(175,)f4,u1"])
def test_rows_of_any_dtype(cache, path, tmp_path, dtype):
    source = saved(tmp_path / "source.npy", (ROWS, 3), "u1" if dtype == "?" else dtype)
    source = source % 2 == 0 if dtype == "?" else source
    y, data = cache.create(path, (ROWS, 3), dtype), np.zeros((ROWS, 3), dtype)
    for index, rows in [(slice(1, 50), source[:49]), ([9, 2], source[55]), ([3, 58], source[0, 1])]:
        y[index] = data[index] = rows
    assert holds(y, path, data)


def test_one_record_with_gaps_is_broadcast(cache, path):
    y = cache.create(path, ROWS, PADDED)
    y[1:] = (7, 2.5)
    assert y[:].numpy().tolist() == [(0, 0.0)] + [(7, 2.5)] * (ROWS - 1)


def test_a_write_that_is_refused_changes_nothing(dev, cache, path, tmp_path):
    data = saved(path, (ROWS, 4))
    y = cache.open(path, mode="r+")
    for index, rows, error, message in [
        ([0, ROWS], 1, IndexError, "out of range"),
        ((0, 99), 1, IndexError, "axis 1"),
        ([0, 1], noise((3, 4)), ValueError, "do not broadcast"),
        ([0, 1], dev.zeros((2, 4), "int32"), TypeError, "hold int32"),
        (0, -1, OverflowError, "out of bounds"),
    ]:
        with pytest.raises(error, match=message):
            y[index] = rows
    with pytest.raises(TypeError, match="cannot add float64"):
        y.add_at([0], 0.5)
    with pytest.raises(TypeError, match="not bool"):
        cache.create(tmp_path / "flags.npy", 3, bool).add_at([0], True)
    assert holds(y, path, data)


@pytest.mark.parametrize("method", ["__setitem__", "add_at"])
def test_one_bad_index_on_the_device_stops_the_whole_batch(dev, cache, path, method):
    data = saved(path, (ROWS, 4))
    y = cache.open(path, mode="r+")

    def write():
        getattr(y, method)(dev.asarray([*range(ROWS), -ROWS - 1]), 1)
        dev.synchronize()

    with pytest.raises(IndexError, match=f"index {-ROWS - 1} is out of range"):
        write()
    assert holds(y, path, data)


def test_a_read_only_array_is_not_written(cache, path):
    data = saved(path, ROWS)
    x = cache.open(path)
    with pytest.raises(ValueError, match="read-only"):
        x[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        x.add_at([0], 1)
    assert holds(x, path, data)


def test_only_written_pages_go_to_the_file_and_only_once(cache, path):
    data = saved(path, (ROWS, PAGE_WORDS))
    y = cache.open(path, mode="r+")
    assert holds(y, path, data)
    assert y.stats().bytes_written == 0
    y[[3, 30]] = data[[3, 30]] = 5
    assert holds(y, path, data)
    assert holds(y, path, data)
    assert y.stats().bytes_written == 2 * 512


def test_another_arrays_reads_push_dirty_pages_to_the_file(cache, path, tmp_path):
    data, other = saved(path, 4 * PAGE_WORDS), saved(tmp_path / "other.npy", (400, PAGE_WORDS))
    y = cache.open(path, mode="r+")
    y[::100] = data[::100] = 0
    assert same_bytes(cache.open(tmp_path / "other.npy")[:], other)
    assert np.array_equal(np.load(path), data)


@pytest.mark.parametrize("finish", ["flush", "close"])
@pytest.mark.parametrize("owner", ["array", "cache"])
def test_writes_stay_in_the_cache_until_a_flush_or_close(dev, cache, path, owner, finish):
    data = saved(path, 300)
    y = cache.open(path, mode="r+")
    y[:] = 9
    dev.synchronize()
    assert np.array_equal(np.load(path), data)
    getattr(y if owner == "array" else cache, finish)()
    assert np.load(path).tolist() == [9] * 300


@pytest.mark.parametrize("page_size", [512, 131072])
def test_a_page_that_is_overwritten_is_not_read(dev, path, tmp_path, page_size):
    words = page_size // 4
    with ws.Cache(8 * page_size, page_size=page_size, device=dev) as cache:
        data = saved(path, 20 * words + 5)
        y = cache.open(path, mode="r+")
        y[words - 1 :] = data[words - 1 :] = noise(19 * words + 6)
        assert y.stats().bytes_read == page_size
        assert holds(y, path, data)

        z, order = cache.create(tmp_path / "z.npy", (20, words), "u4"), np.arange(20) * 7 % 20
        z[order] = rows = noise((20, words))
        assert z.stats().bytes_read == 0
        assert holds(z, tmp_path / "z.npy", rows[np.argsort(order)])


def test_small_rows_that_bypass_the_cache_see_its_dirty_pages(dev, path):
    data = saved(path, (40_000, 3))
    # Row 341 ends on the second page and row 682 starts on it.
    indices = np.append([341, 682], np.arange(500, 40_000, 700))
    with ws.Cache("32KiB", device=dev) as cache:
        y = cache.open(path, mode="r+")
        flat = cache.open(path, mode="r+", dtype="u4", offset=path.stat().st_size - data.nbytes)
        flat[1024:2048] = data.reshape(-1)[1024:2048] = 0
        assert same_bytes(y[indices], data[indices])
        assert y.stats().bytes_read < 4 * 4096
