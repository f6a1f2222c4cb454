"""A kernel's error stays with its container, and with the threads that had launches on it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import copy_into, pick, saved

import warpstore as ws
from warpstore.runtime import error_state

APPEND = """
#include <warpstore.cuh>
__global__ void append(ws::Log log, bool* done) { *done = log.append(7); }"""


@pytest.fixture
def other():
    with ThreadPoolExecutor(1) as pool:
        yield lambda call, *args: pool.submit(call, *args).result()


@pytest.fixture
def x(cache, path):
    saved(path, 10)
    return cache.open(path)


def fail_quietly(x):
    """Launch a kernel with a bad index, and let it end with no call that would raise."""
    out = pick(x, [10])
    out.device._runtime.backend.synchronize()
    return out


def test_other_threads_go_on_with_other_containers(dev, cache, x, tmp_path, other):
    y, index = cache.create(tmp_path / "y.npy", 8, "int32"), ws.SkipList(device=dev)
    append, done = dev.compile(APPEND, "append"), dev.zeros(1, bool)
    options = {"dtype": "int32", "cache": "32KiB", "staging": "1MiB", "device": dev}
    with (
        ws.Log.create(tmp_path / "log", partitions=1, device=dev) as log,
        ws.Store.create(tmp_path / "store", **options) as store,
    ):
        other(fail_quietly, x)
        y[[1, 3]] = 5
        y.flush()
        index.insert([4], [40])
        append.launch(1, 1, log, done)
        store.put([2], [20])
        dev.synchronize()
        assert np.load(tmp_path / "y.npy").tolist() == [0, 5, 0, 5, 0, 0, 0, 0]
        assert index.find(4)[0].numpy() == 40
        assert done.numpy()
        assert log.read(0, "int32").tolist() == [7]
        assert store.get(2)[0].numpy() == 20
        with pytest.raises(IndexError, match="index 10"):
            other(dev.synchronize)
    other(dev.synchronize)


def test_a_thread_that_used_the_array_earlier_is_left_alone(dev, x, other):
    pick(x, [1]).numpy()
    other(fail_quietly, x)
    dev.zeros(1, "int32").numpy()
    dev.synchronize()
    with pytest.raises(IndexError):
        other(dev.synchronize)
    assert pick(x, [1]).numpy()


def test_the_failing_threads_own_writes_are_still_stopped(dev, cache, x, tmp_path):
    y = cache.create(tmp_path / "y.npy", 11, "uint32")
    y[:] = 9
    copy_into(y, x)  # which reads x[10], and would write the zero that it gets
    with pytest.raises(IndexError, match="index 10"):
        dev.synchronize()
    assert y[10].numpy() == 9
    with pytest.raises(ws.StorageError, match="writes were lost"):
        y.close()


@pytest.mark.parametrize("use", ["result", "array", "synchronize"])
def test_an_error_whose_thread_has_ended_is_not_lost(dev, x, use):
    results = []
    (thread := threading.Thread(target=lambda: results.append(fail_quietly(x)))).start()
    thread.join()
    call = {"result": results[0].numpy, "array": lambda: x[0], "synchronize": dev.synchronize}[use]
    with pytest.raises(IndexError, match="index 10"):
        call()
    call()


def test_errors_on_two_containers_come_as_one(dev, cache, x, tmp_path):
    saved(tmp_path / "y.npy", 20)
    source = """#include <warpstore.cuh>
    __global__ void both(ws::Array<const unsigned> x, ws::Array<const unsigned> y, unsigned* out) {
        *out = y[x[10] + 20];
      }"""
    dev.compile(source, "both").launch(1, 1, x, cache.open(tmp_path / "y.npy"), dev.zeros(1, "u4"))
    with pytest.raises(IndexError, match="index 10") as caught:
        dev.synchronize()
    assert "index 20" in caught.value.__notes__[0]


def test_a_thread_past_the_limit_of_stop_words_still_gets_its_error(dev, x, monkeypatch, other):
    monkeypatch.setattr(error_state, "MOST_CALLERS", 1)
    other(fail_quietly, x)
    with pytest.raises(IndexError, match="index 10"):
        other(dev.synchronize)


def test_many_threads_fail_and_work_side_by_side(dev, cache, tmp_path):
    def work(number):
        y = cache.create(tmp_path / f"{number}.npy", 4, "uint32")
        for step in range(1, 15):
            if number % 2:
                with pytest.raises(IndexError, match=f"index {100 * number + step} "):
                    pick(y, [100 * number + step]).numpy()
            y[[step % 4]] = step
            assert pick(y, [step % 4]).numpy() == step
        y.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_rows_from_another_threads_failed_gather_are_not_stored(dev, cache, x, tmp_path, other):
    y = cache.create(tmp_path / "y.npy", 1, "uint32")
    y[:] = 9
    rows, first = other(fail_quietly, x), dev.zeros(1, "int64")
    with pytest.raises(IndexError, match="index 10"):
        y[first] = rows
    assert y[0].numpy() == 9
    with pytest.raises(IndexError):
        other(dev.synchronize)


def test_indices_that_threads_share_carry_no_error(dev, cache, x, tmp_path, other):
    data = saved(tmp_path / "y.npy", 20)
    y, indices = cache.open(tmp_path / "y.npy"), dev.asarray(np.array([15]))
    other(x.take, indices)
    assert y[indices].numpy() == data[15]
    with pytest.raises(IndexError):
        other(dev.synchronize)


def test_a_call_waits_for_the_thread_that_has_taken_its_errors_signal(dev, x, monkeypatch):
    errors, is_collecting, has_returned = dev._runtime.errors, threading.Event(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(errors, "poll", lambda: None)
        out = fail_quietly(x)

    def slowly(record, collect=errors._collect):
        if not is_collecting.is_set():
            is_collecting.set()
            has_returned.wait(0.3)
        collect(record)

    monkeypatch.setattr(errors, "_collect", slowly)
    (thread := threading.Thread(target=errors.poll)).start()
    is_collecting.wait()
    with pytest.raises(IndexError):
        out.numpy()
    has_returned.set()
    thread.join()
