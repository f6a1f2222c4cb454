"""Closing gives memory back at once, and not at the next full collection."""

import gc
import weakref

import pytest
from support import saved

import warpstore as ws


def concatenate(cache, folder):
    with (
        cache.open(folder / "x.npy") as x,
        cache.concatenate([x, x]) as twice,
    ):
        twice[:].numpy()


def leave_open(cache, folder):
    with ws.Cache("32KiB", device=cache._page_cache.device) as own:
        own.concatenate([own.open(folder / "x.npy")] * 2)


def commit(cache, folder):
    ws.Log.create(
        folder / "x.log", partitions=1, overwrite=True, device=cache._page_cache.device
    ).close()


def put(cache, folder):
    options = {"cache": "32KiB", "overwrite": True, "device": cache._page_cache.device}
    with ws.Store.create(folder / "store", dtype="u4", **options) as store:
        store.put([1], [2])


@pytest.mark.parametrize("use", [concatenate, leave_open, commit, put])
def test_nothing_on_the_device_waits_for_the_collector(dev, cache, tmp_path, monkeypatch, use):
    saved(tmp_path / "x.npy", 10)
    use(cache, tmp_path)  # what is made only once
    allocate, alive = dev._runtime.backend.allocate, weakref.WeakSet()

    def tracked(*arguments, **options):
        alive.add(memory := allocate(*arguments, **options))
        return memory

    monkeypatch.setattr(dev._runtime.backend, "allocate", tracked)
    gc.disable()
    try:
        use(cache, tmp_path)
        dev.synchronize()
        assert not len(alive)
    finally:
        gc.enable()


def drop_list(cache, folder):
    ws.SkipList(device=cache._page_cache.device).insert([1], [2])


@pytest.mark.parametrize("use", [leave_open, commit, put, drop_list])
def test_streams_are_reused_with_no_collection(dev, cache, tmp_path, monkeypatch, use):
    saved(tmp_path / "x.npy", 10)
    gc.collect()
    monkeypatch.setattr(dev._runtime, "spare_streams", [])
    gc.disable()
    try:
        use(cache, tmp_path)
        dev.synchronize()
        monkeypatch.setattr(dev._runtime.backend, "new_stream", lambda: pytest.fail("a new stream"))
        use(cache, tmp_path)
    finally:
        gc.enable()
