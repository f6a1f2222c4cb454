import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import pick, same_bytes, saved

import warpstore as ws
from warpstore.arrays import gather

MASK = np.arange(50) % 3 == 0
KEYS = [
    7, -1, np.int16(-50), np.array(3), slice(None), slice(5, 40, 7), slice(None, None, -3),
    slice(30, 10), slice(-500, 500), slice(3, 4, 2**70), Ellipsis, (), [], [4, 4, -2], range(3, 9),
    [[1, 2], [3, 4]], np.zeros((2, 0), "int8"), np.arange(40)[::-4], np.array([1, 49], ">u2"),
    MASK, MASK.tolist(), (2, slice(None)), ([5, 6], Ellipsis),
]  # fmt: skip


@pytest.fixture
def cache(dev):
    with ws.Cache("32KiB", device=dev) as cache:
        yield cache


def test_an_array_indexes_as_numpy_does(cache, path):
    data = saved(path, (50, 7, 3), "float32")
    x = cache.open(path)
    assert (x.shape, x.dtype, len(x)) == (data.shape, data.dtype, 50)
    for key in KEYS:
        assert same_bytes(x[key], data[key]), key


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "bool"])
def test_indices_on_the_device(dev, cache, path, dtype):
    data = saved(path, (250, 9))
    values = [0, 127, 249, 128] if dtype[0] == "u" else [-1, -128, 127, 0]
    indices = np.arange(250) % 7 == 0 if dtype == "bool" else np.array(values, dtype).reshape(2, 2)
    assert same_bytes(cache.open(path)[dev.asarray(indices)], data[indices])


@pytest.mark.parametrize(
    "key",
    [50, -51, 2**70, [0, 50], [-51], [1, 2**70], [-1, 2**63], np.array([2**64 - 1], "u8"), 1.0,
     [1.5], "a", MASK[:-1], np.ones((50, 6), bool), (1, 7), (..., ...), (slice(None),) * 3],
)  # fmt: skip
def test_a_bad_index_on_the_host_is_refused_at_once(cache, path, key):
    saved(path, (50, 7))
    with pytest.raises(IndexError):
        cache.open(path)[key]


@pytest.mark.parametrize(("index", "dtype"), [(50, "i4"), (-51, "i8"), (2**64 - 1, "u8")])
def test_a_bad_index_on_the_device_is_raised_by_the_next_call(dev, cache, path, index, dtype):
    data = saved(path, (50, 7))
    x = cache.open(path)
    out = dev.asarray(np.ones((3, 7), "u4"))
    x.take(dev.asarray(np.array([1, index, 2], dtype)), out=out)
    with pytest.raises(
        IndexError, match=f"index {index} is out of range for the 50 rows"
    ) as caught:
        out.numpy()
    assert isinstance(caught.value, ws.KernelError)
    assert np.array_equal(out.numpy(), [data[1], [0] * 7, data[2]])


def test_narrow_negative_indices_on_the_host(cache, path):
    data = saved(path, (300, 2))
    indices = np.array([-128, -1, 127], "int8")
    assert same_bytes(cache.open(path)[indices], data[indices])


def test_take_fills_out(dev, cache, path):
    data = saved(path, (50, 7))
    x, out = cache.open(path), dev.zeros((2, 7), "uint32")
    assert x.take([3, 1], out=out) is out
    assert same_bytes(out, data[[3, 1]])
    with pytest.raises(ValueError, match="shape"):
        x.take([3], out=out)
    with pytest.raises(TypeError, match="holds int32"):
        x.take([3, 1], out=dev.zeros((2, 7), "int32"))
    with pytest.raises(TypeError, match="Buffer"):
        x.take([3, 1], out=np.zeros((2, 7), "uint32"))


@pytest.mark.parametrize("row_bytes", [1, 6, 400, 512, 688, 2050, 4096, 10_000, 70_001])
@pytest.mark.parametrize("page_size", [512, 4096, 65536])
def test_a_batch_far_larger_than_a_cache_of_eight_pages(dev, path, row_bytes, page_size):
    data = saved(path, (1_200_000 // row_bytes, row_bytes), "uint8")
    indices = np.random.default_rng(1).integers(0, len(data), min(len(data), 2000))
    with ws.Cache(8 * page_size, page_size=page_size, device=dev) as cache:
        assert same_bytes(cache.open(path)[indices], data[indices])


def test_the_largest_page(dev, path):
    data = saved(path, (5000, 1000), "uint8")
    with ws.Cache("16MiB", page_size="2MiB", device=dev) as cache:
        indices = [4999, 0, 2097, 4194]
        assert same_bytes(cache.open(path)[indices], data[indices])
        assert cache.stats().bytes_read == data.nbytes


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    rows=st.integers(1, 300),
    row_bytes=st.integers(1, 1500),
    offset=st.integers(0, 5000),
    page_shift=st.integers(9, 13),
    seed=st.integers(0, 99),
)
def test_any_row_size_at_any_offset(dev, tmp_path, rows, row_bytes, offset, page_shift, seed):
    random = np.random.default_rng(seed)
    raw = random.integers(0, 256, offset + rows * row_bytes + seed, dtype="uint8")
    raw.tofile(tmp_path / "raw")
    data = raw[offset:][: rows * row_bytes].reshape(rows, row_bytes)
    seeded = ws.device(dev.name, seed=seed % 3)
    with ws.Cache((8 + seed % 5) << page_shift, page_size=1 << page_shift, device=seeded) as cache:
        x = cache.open(tmp_path / "raw", dtype="uint8", offset=offset, shape=data.shape)
        for _ in range(2):
            indices = random.integers(-rows, rows, 150)
            assert same_bytes(x[indices], data[indices])


def test_arrays_with_nothing_in_them(cache, tmp_path):
    for name, shape in [("none", (0, 4)), ("thin", (4, 0))]:
        np.save(tmp_path / name, np.zeros(shape, "f4"))
        assert cache.open(tmp_path / f"{name}.npy")[:].numpy().shape == shape
    np.save(tmp_path / "scalar", np.float32(3))
    with pytest.raises(IndexError, match="no axes"):
        cache.open(tmp_path / "scalar.npy")[0]


@pytest.mark.parametrize(("nbytes", "page_size"), [(2**40, 4096), (2**41, 512)])
def test_sparse_terabytes_and_page_numbers_past_32_bits(dev, path, nbytes, page_size):
    shape = (nbytes // 512 + 5, 128)
    far = [0, 2**23, 2**31 - 1, shape[0] - 1]
    expected = np.arange(1, 513, dtype="uint32").reshape(4, 128)
    with ws.Cache("32KiB", page_size=page_size, device=dev) as cache:
        try:
            np.lib.format.open_memmap(path, "w+", "uint32", shape)[far] = expected
            x = cache.open(path)
        except (OSError, ws.CapacityError) as error:
            pytest.skip(f"no room for the file or its table: {error}")
        finally:
            path.unlink()
        assert same_bytes(x[far], expected)
        assert same_bytes(pick(x, np.array(far) * 128 + 5), expected[:, 5])
        assert x._opened().paged._table.nbytes == 4 * -(-shape[0] * 512 // page_size)


def test_a_cached_row_whose_slot_is_taken_meanwhile_is_copied_again(dev, path):
    data = saved(path, (24, 1024), "uint32")
    # Warps that only hit take turns with warps that evict.
    rows = np.random.default_rng(0).integers(0, 24, (96, 1)).repeat(32, axis=1)
    with ws.Cache("32KiB", device=dev) as cache:
        assert same_bytes(cache.open(path)[rows], data[rows])


@pytest.mark.parametrize("row_shape", [(), (3,)])
def test_a_host_batch_that_goes_up_in_two_parts(dev, path, row_shape, monkeypatch):
    data = saved(path, (500, *row_shape), "int16")
    count = gather._INDEX_BYTES_FOR_TWO_PARTS // 8 // 7 + 1
    indices = np.random.default_rng(0).integers(-500, 500, (count, 7)).astype(">i8").T
    with ws.Cache("32KiB", device=dev) as cache:
        x = cache.open(path)
        sizes, plan = [], gather.plan_gather
        monkeypatch.setattr(
            gather,
            "plan_gather",
            lambda *a, **options: sizes.append(a[2].taken) or plan(*a, **options),
        )
        out = x[indices]
        assert sizes == [indices.size // 8, indices.size - indices.size // 8]
        assert same_bytes(out, data[indices])
        spoilt = indices[::-1].copy()
        spoilt[-1, -1] = 500
        with pytest.raises(IndexError, match="index 500"):
            x.take(spoilt, out=out)
        assert same_bytes(out, data[indices])
        assert x.take(indices[::-1], out=out) is out
        assert same_bytes(out, data[indices[::-1]])
