"""What the cache reads, keeps and counts."""

import shutil

import numpy as np
import pytest
from support import full_grid, pick, same_bytes, saved

import warpstore as ws


def test_concurrent_misses_make_one_read(dev, path):
    data = saved(path, 20 * 1024)
    indices = np.random.default_rng(0).integers(0, len(data), full_grid(dev))
    with ws.Cache("1MiB", device=dev) as cache:
        assert same_bytes(pick(cache.open(path), indices), data[indices])
        stats = cache.stats()
    assert (stats.misses, stats.evictions, stats.bytes_read) == (20, 0, data.nbytes)


def test_lanes_that_want_one_page_make_one_lookup(dev, path):
    saved(path, (64, 16))
    with ws.Cache("1MiB", device=dev) as cache:
        x = cache.open(path)
        x[0]
        cache.stats(reset=True)
        pick(x, np.arange(1024))
        # The CPU device splits warps at random, as a GPU may.
        assert 32 <= cache.stats().hits <= (512 if dev.name == "cpu" else 32)


@pytest.mark.parametrize(("slots", "hot"), [(32, 8), (400, 200)])
def test_pages_in_use_outlast_a_scan(dev, path, slots, hot):
    saved(path, (4 * slots, 128))
    with ws.Cache(slots * 512, page_size=512, device=dev) as cache:
        favourite, scanned = cache.open(path), cache.open(shutil.copy(path, f"{path}2"))
        favourite[:hot]
        for start in range(0, len(scanned), slots // 8):
            favourite[:hot]
            scanned[start : start + slots // 8]
        assert scanned.stats().evictions >= 3 * slots
        assert favourite.stats().misses <= hot * 1.05


def test_scattered_small_rows_do_not_drag_whole_pages_in(dev, path):
    data = saved(path, (80_000, 100))
    indices = np.random.default_rng(0).choice(len(data), 3000, replace=False)
    with ws.Cache("1MiB", device=dev) as cache:
        assert same_bytes(cache.open(path)[indices], data[indices])
        assert 3000 * 400 <= cache.stats().bytes_read <= 3000 * 440


def test_small_rows_that_keep_coming_back_are_cached(dev, path):
    data = saved(path, (80_000, 100))
    random = np.random.default_rng(0)
    with ws.Cache("1MiB", device=dev) as cache:
        x = cache.open(path)
        for _ in range(8):
            cache.stats(reset=True)
            indices = random.integers(5000, 6000, 1000)
            assert same_bytes(x[indices], data[indices])
        assert cache.stats().hits > 20 * cache.stats().misses


def test_counts_by_array_and_their_resets(dev, path):
    saved(path, (16, 1024))
    with ws.Cache("32KiB", device=dev) as cache:
        x, y = cache.open(path), cache.open(shutil.copy(path, f"{path}2"))
        x[:8], y[:2], y[:2]
        counts = [(s.hits, s.misses, s.evictions) for s in (x.stats(reset=True), y.stats())]
        assert counts == [(0, 8, 2), (2, 2, 0)]
        assert (x.stats().misses, cache.stats().misses) == (0, 10)
        x.close()
        total = cache.stats(reset=True)
        assert (total.bytes_read, total.bytes_written) == (10 * 4096, 0)
        assert (cache.stats().misses, y.stats().hits) == (0, 0)
