import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import pick, same_bytes, saved

import warpstore as ws


def resources(path):
    mapped = str(path) in Path("/proc/self/maps").read_text()
    held = any(str(path) == os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
    return mapped, held, any(thread.name == "warpstore" for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        ("28KiB", {}, "from 8"),
        ("1MiB", {"page_size": 256}, "power of two"),
        ("1GiB", {"page_size": "4MiB"}, "power of two"),
        ("1MiB", {"page_size": 1000}, "power of two"),
        ("lots", {}, "not a size"),
        ("1MiB", {"io": "fast"}, "io"),
    ],
)
def test_a_bad_cache(dev, size, options, message):
    with pytest.raises(ValueError, match=message):
        ws.Cache(size, device=dev, **options)


def test_what_an_array_cannot_do_is_said_plainly(dev, path):
    saved(path, 10)
    with ws.Cache("32KiB", device=dev) as cache:
        x = cache.open(path)
        with pytest.raises(ValueError, match="read-only"):
            x[0] = 1
        with pytest.raises(TypeError, match="ask for its rows"):
            np.asarray(x)
        for misleading in (lambda: bool(x), lambda: x == 0, lambda: x != 0):
            with pytest.raises(TypeError, match="an Array"):
                misleading()
        assert x in [None, x]
        assert x in {x}
        for thing in (dev, cache, x, x[0]):
            with pytest.raises(TypeError, match="open it again"):
                pickle.dumps(thing)


def test_closing_waits_for_launches_and_frees_everything(dev, path):
    data = saved(path, (500, 1024))
    with ws.Cache("32KiB", device=dev) as cache:
        x = cache.open(path)
        assert resources(path)[:2] == (True, True)
        rows = x[::-1]
    assert resources(path) == (False, False, False)
    assert same_bytes(rows, data[::-1])
    for use in (lambda: x[0], x.stats, cache.stats, lambda: cache.open(path), lambda: pick(x, [0])):
        with pytest.raises(ValueError, match="closed"):
            use()
    x.close()
    cache.close()


def test_an_array_keeps_its_cache_alive_and_no_longer(dev, path):
    data = saved(path, (50, 1024))
    x = ws.Cache("32KiB", device=dev).open(path)
    gc.collect()
    rows = x[:]
    del x
    assert same_bytes(rows, data)
    dev.synchronize()
    assert resources(path) == (False, False, False)


def test_a_dropped_array_is_closed_by_a_later_open(dev, tmp_path):
    first, second = tmp_path / "first.npy", tmp_path / "second.npy"
    saved(first, 9), saved(second, 9)
    with ws.Cache("32KiB", device=dev) as cache:
        cache.open(first)[:].numpy()
        cache.open(second)
        assert resources(first)[:2] == (False, False)


def test_a_new_array_never_sees_a_closed_ones_pages(dev, tmp_path, path):
    kept = saved(tmp_path / "kept.npy", (20, 1024), seed=99)
    with ws.Cache("32KiB", device=dev) as cache:
        other = cache.open(tmp_path / "kept.npy")
        for seed in range(6):
            data = saved(path, (5, 1024), seed=seed)
            with cache.open(path) as x:
                assert same_bytes(x[:], data)
            assert same_bytes(other[seed : seed + 6], kept[seed : seed + 6])


@pytest.mark.parametrize("call", ["numpy", "dlpack", "zeros", "take", "stats", "array", "cache"])
def test_the_next_call_raises_and_clears_a_kernels_error(dev, path, call):
    saved(path, 10)
    with ws.Cache("32KiB", device=dev) as cache:
        x = cache.open(path)
        out = pick(x, [10])
        dev._runtime.backend.synchronize()
        calls = {
            "numpy": out.numpy,
            "dlpack": out.__dlpack__,
            "zeros": lambda: dev.zeros(1, "f4"),
            "take": lambda: x[0],
            "stats": cache.stats,
            "array": x.close,
            "cache": cache.close,
        }
        with pytest.raises(ws.KernelError, match="index 10"):
            calls[call]()
        assert resources(path)[1] == (call not in ("array", "cache"))
        assert out.numpy()[0] == 0


def test_threads_open_read_and_close_in_one_cache(dev, tmp_path):
    def work(seed):
        data = saved(tmp_path / f"{seed}.npy", (300, 100), seed=seed)
        indices = np.random.default_rng(seed).integers(0, 300, (5, 200))
        with cache.open(tmp_path / f"{seed}.npy") as x:
            return all(same_bytes(x[some], data[some]) for some in indices)

    with ws.Cache("32KiB", device=dev) as cache, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(12)))
