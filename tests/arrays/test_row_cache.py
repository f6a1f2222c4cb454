"""Hot rows are cached without their pages, and a repeated index is read once."""

import shutil

import numpy as np
import pytest
from support import pin_small_files, same_bytes, saved

import warpstore as ws


@pytest.fixture(autouse=True, params=["service", "miss list", "sorted by block"])
def way_of_reading(request, monkeypatch):
    if request.param == "service":
        return monkeypatch.setattr("warpstore.arrays.zero_copy.LEAST_BYTES", 2**63)
    pin_small_files(monkeypatch)
    least = 1 if request.param == "miss list" else 2**63
    return monkeypatch.setattr("warpstore.arrays.gather_plan.LEAST_LISTED_ROWS", least)


def zipf_batches(rows, count, size):
    random = np.random.default_rng(0)
    weights = 1 / np.arange(1, rows + 1)
    return random.permutation(rows)[random.choice(rows, (count, size), p=weights / weights.sum())]


@pytest.mark.parametrize(
    ("shape", "dtype", "page_size"),
    [
        ((4000, 128), "uint32", 4096),
        ((4000, 100), "uint32", 4096),
        ((9000, 33), "uint8", 512),
        ((9000, 8), "uint32", 4096),
        ((900, 500), "uint32", 4096),
        ((900, 1024), "uint32", 65536),
        ((4000, 128), "uint32", 512),
        ((40_000,), "uint32", 512),
    ],
)
def test_skewed_batches_through_a_small_cache(dev, path, shape, dtype, page_size):
    data = saved(path, shape, dtype)
    with ws.Cache(8 * page_size, page_size=page_size, device=dev) as cache:
        x = cache.open(path)
        for turn, batch in enumerate(
            zipf_batches(len(data), 6, 400 if dev.name == "cpu" else 9000)
        ):
            indices = dev.asarray(batch[: 50 if turn == 3 else None] - len(data) * (turn % 2))
            assert same_bytes(x[indices], data[indices.numpy()])
            assert same_bytes(x[turn : turn + 9], data[turn : turn + 9])


def test_a_skewed_load_reads_little_more_than_an_ideal_cache(dev, path):
    data = saved(path, (8192, 128))
    batches, popular = zipf_batches(len(data), 40, 256), 1 / np.arange(1, len(data) + 1)
    with ws.Cache(data.nbytes // 8, device=dev) as cache:
        x = cache.open(path)
        for number, batch in enumerate(batches):
            if number == 30:
                x.stats(reset=True)
            assert same_bytes(x[batch], data[batch])
        ideal = popular[len(data) // 8 :].sum() / popular.sum()
        assert x.stats().bytes_read < 1.4 * ideal * data[batches[30:]].nbytes


@pytest.mark.parametrize("repeats", [10, 200])
def test_a_repeated_index_is_read_once(dev, path, repeats):
    data = saved(path, (8192, 128))
    indices = np.random.default_rng(0).permutation(np.repeat([5, 900, 901, 8191], repeats))
    with ws.Cache("512KiB", device=dev) as cache:
        x = cache.open(path)
        assert same_bytes(x[indices], data[indices])
        stats = x.stats()
    assert (stats.misses, stats.bytes_read, stats.hits) == (4, 4 * 512, len(indices) - 4)


def test_hot_rows_outlast_a_scan_of_cold_ones(dev, path):
    data = saved(path, (16384, 128))
    order = np.random.default_rng(0).permutation(len(data))
    hot, cold = order[:100], order[100:2100]
    with ws.Cache("256KiB", device=dev) as cache:
        x = cache.open(path)
        for batch in [hot] * 6 + np.split(cold, 10):
            x[batch]
        x.stats(reset=True)
        assert same_bytes(x[hot], data[hot])
        # Ageing is random, and costs up to a tenth of them. Rows that were read once lose 99.
        assert x.stats().misses <= 20


def test_two_tables_share_a_cache(dev, path):
    first, second = saved(path, (8192, 128)), saved(other := path.with_name("y.npy"), (8192, 64))
    hot = np.random.default_rng(0).choice(8192, 200, replace=False)
    with ws.Cache("512KiB", device=dev) as cache:
        x, y = cache.open(path), cache.open(other)
        for _ in range(12):
            cache.stats(reset=True)
            assert same_bytes(x[hot], first[hot])
            assert same_bytes(y[hot], second[hot])
        assert cache.stats().misses <= 80  # of 400


@pytest.mark.parametrize("through", ["the same bytes", "a concatenation"])
def test_cached_rows_follow_the_caches_own_writes(dev, path, through):
    data = saved(path, (4096, 128))
    hot = np.random.default_rng(0).choice(len(data), 120, replace=False)
    with ws.Cache("256KiB", device=dev) as cache:
        x = cache.open(path)
        for value in (1, 2):
            assert same_bytes(x[hot], data[hot])
            parts = [cache.open(path, mode="r+")]
            if through == "a concatenation":
                parts.append(cache.open(shutil.copy(path, f"{path}{value}"), mode="r+"))
                parts.append(cache.concatenate(parts))
            for some in np.split(hot, 2):
                assert same_bytes(x[hot], data[hot])
                parts[-1][some] = data[some] = value
                assert same_bytes(x[hot], data[hot])
            for part in parts:
                part.close()
        for _ in range(4):  # a row that meets another in its set may be kept only the next time
            x.stats(reset=True)
            assert same_bytes(x[hot], data[hot])
        assert x.stats().hits > 60


def test_a_bad_index_among_repeats_gives_zeros_and_the_rest_arrive(dev, path):
    data = saved(path, (4096, 128))
    indices = np.tile([7, 4096, 3000, -1], 50)
    expected = data[indices % 4096] * (indices != 4096)[:, None]
    with ws.Cache("64KiB", device=dev) as cache:
        rows = cache.open(path)[dev.asarray(indices)]
        with pytest.raises(IndexError, match="index 4096"):
            dev.synchronize()
        assert same_bytes(rows, expected)
