"""An open view, among other calls, other threads, errors, Ctrl-C and forks."""

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_script, saved

import warpstore as ws
from warpstore.runtime import view_lease
from warpstore.runtime.kernel import loaded

SOURCE = """
#include <warpstore.cuh>
extern "C" __global__ void copy(ws::Array<unsigned> x, unsigned* out) {
  for (unsigned i = 0; i < x.size(); ++i) out[i] = x[i];
}"""


@pytest.fixture
def read(dev):
    kernel = dev.load_ptx(loaded(dev.compile(SOURCE, "copy")).compiled.ptx, "copy")

    def read(view):
        kernel[1, 1](bytes(view), out := dev.zeros(2000, "uint32"))
        return out.numpy()

    return read


@pytest.fixture
def x(cache, path):
    saved(path, 2000)
    return cache.open(path)


@pytest.fixture
def store(dev, tmp_path):
    small = {"cache": "1MiB", "staging": "1MiB"}
    with ws.Store.create(tmp_path / "store", dtype="uint32", device=dev, **small) as store:
        store.put([1], [2])
        yield store


@pytest.fixture
def other():
    with ThreadPoolExecutor(1) as thread:
        yield thread


def refused():
    return pytest.raises(ValueError, match="a view of that is open")


def test_a_dropped_array_keeps_its_writes_until_the_view_has_ended(cache, x, path, read):
    dropped = path.with_name("dropped.npy")
    cache.create(dropped, 4, "int32")[:] = 77
    with x.view() as view:
        cache.open(path)
        assert (read(view) == np.load(path)).all()
    cache.open(path)
    assert (np.load(dropped) == 77).all()


def test_a_refused_opening_leaves_the_cache_usable(cache, x, path):
    with x.view():
        with refused():
            cache.open(path, mode="r+")
        assert x[5].numpy() == np.load(path)[5]


def test_refused_writes_leave_a_store_and_its_batch_as_they_were(store):
    with store.view():
        for _ in range(2):
            with refused():
                store.erase([1])
    with store.batch():
        store.put([3], [4])
        with store.view(), refused():
            store.commit()
    assert store.range()[1].numpy().tolist() == [2, 4]


def test_a_view_that_opens_as_an_array_is_about_to_close_is_waited_for(cache, store, path, other):
    y, pool = cache.create(path, 4, "int32"), cache._page_cache
    y[0] = 9
    waited, opened, real = threading.Event(), threading.Event(), pool.wait_for_launches

    def pause_after(*arguments):
        del pool.wait_for_launches
        real(*arguments)
        waited.set()
        opened.wait()

    pool.wait_for_launches = pause_after
    closing = other.submit(y.close)
    waited.wait()
    with store.view(), y.view():  # a close keeps out the views of a thread that has none
        opened.set()
        time.sleep(0.05)
        assert y[0].numpy() == 9
    closing.result()
    assert np.load(path)[0] == 9


def test_a_call_that_waits_for_a_view_lets_the_block_go_on(store, other):
    with store.view():
        listing = other.submit(store.range)
        time.sleep(0.05)
        assert store.get([1])[0].numpy() == 2
    assert listing.result()[0].numpy() == 1


def test_views_one_after_another_do_not_starve_a_flush(cache, x, other):
    flushing = None
    for _ in range(50):
        with x.view():
            flushing = flushing or other.submit(cache.flush)
            time.sleep(0.02)
            with x.view():  # which must not wait for the flush that waits for this thread
                if was_served := flushing.done():
                    break
    flushing.result()
    assert was_served


def test_another_thread_may_launch_with_the_view(x, path, read, other):
    with x.view() as view:
        assert (other.submit(read, view).result() == np.load(path)).all()


def test_a_view_outlasts_a_kernel_that_is_stopped(dev, x, path, read):
    if dev.name != "cpu":
        pytest.skip("a GPU does not outlast it")
    stray = dev.compile('extern "C" __global__ void stray(int* p) { *p = 1; }', "stray")
    with x.view() as view:
        read(view)
        with pytest.raises(ws.KernelError):
            stray[1, 1](None)
        assert (read(view) == np.load(path)).all()
    with x.view() as later:
        assert bytes(later) == bytes(view)


@pytest.mark.parametrize("function", ["leave", "close"])
def test_ctrl_c_as_the_block_ends_does_not_leave_the_view_open(x, function):
    def interrupt(frame, event, argument):
        if frame.f_code.co_name == function:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught, x.view():
        sys.settrace(interrupt)
    x.close()
    assert caught.traceback


def test_a_view_is_used_once(x):
    with contextlib.ExitStack() as stack:
        stack.enter_context(view := x.view())
        with pytest.raises(ValueError, match="used once"):
            stack.enter_context(view)
        with refused():
            x.close()
    x.close()


def test_a_forked_child_does_not_wait_for_another_threads_view(cpu):
    script = f"""
import os, threading, warnings, warpstore as ws, {view_lease.__name__} as view_lease
warnings.simplefilter("ignore")
view_lease._PATIENCE_SECONDS = 0.1
index = ws.SkipList(capacity=8)
view = index.view()
(thread := threading.Thread(target=view.__enter__)).start()
thread.join()
if not os.fork():
    print(len(index), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_script(script, cpu).stdout == "0\n"
