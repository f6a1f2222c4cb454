"""A log's I/O and errors leave other containers alone, and theirs leave it whole."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from logs import DURABILITIES, KINDS, Call, Script, append, contents, held_sync, stored
from support import pick, same_bytes, saved

import warpstore as ws

COPY = """#include <warpstore.cuh>
__global__ void copy(ws::Array<const unsigned> x, ws::Log log, int index, bool* done) {
  done[0] = log.append(x[0]);
  unsigned word = x[index];
  done[1] = log.append(word);
  done[2] = log.commit();
}"""


@pytest.fixture
def array_path(tmp_path):
    return tmp_path / "x.npy"


@pytest.mark.parametrize("name", ["commit", "clear", "close"])
def test_a_held_sync_stalls_no_other_container(served, system, path, array_path, tmp_path, name):
    data, index = saved(array_path, (64, 256)), ws.SkipList(device=served)

    def use_others():
        with ws.Cache("32KiB", device=served) as second:
            assert same_bytes(second.open(array_path)[::2], data[::2])
        assert same_bytes(x[:], data)
        with ws.Log.create(tmp_path / "other", partitions=2, device=served) as other:
            assert append(other, 4) == stored(tmp_path / "other")
            other.clear()
        index.insert([4], [40])
        assert index.find(4)[0].numpy() == 40
        served.synchronize()

    with (
        ws.Cache("32KiB", device=served) as cache,
        ws.Log.create(path, partitions=2, durability="on_commit", device=served) as log,
    ):
        x = cache.open(array_path)
        append(log, 4, commit=True)
        append(log, 4)
        with ThreadPoolExecutor(2) as pool, held_sync(system, path) as has_begun:
            held = pool.submit(getattr(log, name))
            assert has_begun.wait(60)
            pool.submit(use_others).result(150)
            assert not held.done()
        held.result()


def test_a_launch_that_waits_for_a_commit_stalls_no_gather(
    dev, cache, system, path, array_path, monkeypatch
):
    data, is_waiting = saved(array_path, 10), threading.Event()
    x, copy, done = cache.open(array_path), dev.compile(COPY, "copy"), dev.zeros(3, bool)
    with ws.Log.create(path, partitions=1, durability="on_commit", device=dev) as log:
        (record,) = append(log, 4)
        prepare = log._state.prepare
        monkeypatch.setattr(log._state, "prepare", lambda queue: is_waiting.set() or prepare(queue))
        with ThreadPoolExecutor(3) as pool, held_sync(system, path) as has_begun:
            committing = pool.submit(log.commit)
            assert has_begun.wait(60)
            launching = pool.submit(copy.launch, 1, 1, x, log, 1, done)
            assert is_waiting.wait(60)
            assert same_bytes(pool.submit(x.__getitem__, slice(None)).result(60), data)
            assert not launching.done()
        committing.result()
        launching.result()
    assert stored(path) == [record + data[:2].tobytes()]


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_arrays_error_stops_appends_between_calls(
    ring_dev, cache, path, array_path, kind, durability
):
    """The log's own record stays clear, so nothing repairs it, and nothing must need to."""
    data, options = saved(array_path, 10), {"kind": kind, "durability": durability}
    x, copy, done = cache.open(array_path), ring_dev.compile(COPY, "copy"), ring_dev.zeros(3, bool)
    with ws.Log.create(path, partitions=1, device=ring_dev, **options) as log:
        copy.launch(1, 1, x, log, 10, done)
        with pytest.raises(IndexError, match="index 10"):
            log.commit()
        assert done.numpy().tolist() == [True, False, False]
        assert not log._state.record.failures
        assert not log._state.ring.has_unanswered()
        copy.launch(1, 1, x, log, 5, done)
        assert done.numpy().all()
        assert stored(path) == contents(log) == [data[np.array([0, 0, 5])].tobytes()]


def test_only_the_logs_own_error_keeps_a_second_view_from_opening(dev, cache, path, array_path):
    """The check for an abandoned commit must wait for the kernels of the first view."""
    saved(array_path, 10)
    x = cache.open(array_path)
    with ws.Log.create(path, partitions=1, device=dev) as log, log.view():
        with pytest.raises(IndexError, match="index 10"):
            pick(x, [10]).numpy()
        with log.view():
            pass
        with pytest.raises(IndexError, match="partition 1"):
            Script(Call.SIZE, 0, 1).start(log).results()
        with pytest.raises(ValueError, match="a view of that is open"), log.view():
            pass
