"""The service, the pinned memory pool and what they use, with several Python threads at once."""

import contextlib
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from logs import append, stored
from support import same_bytes, saved

import warpstore as ws
from warpstore.io import file_table, gc_pause
from warpstore.io.datafile import DataFile
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import queue_for
from warpstore.service import layout, pinned, service
from warpstore.service.layout import Geometry

PREFETCH = """#include <warpstore.cuh>
__global__ void k(ws::Array<const unsigned> x) { x.prefetch(threadIdx.x * 1024); }"""


def in_threads(work):
    """Run `work(number)` in four threads that switch as often as Python lets them."""
    work(4)  # or each thread would compile the same kernels
    start, interval = threading.Barrier(4), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: (start.wait(), work(number)), range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_caches_and_logs_open_work_and_close_at_once(served, tmp_path):
    prefetch, threads_before = served.compile(PREFETCH, "k"), threading.active_count()

    def work(number):
        source, target, path = (tmp_path / f"{number}{end}" for end in (".npy", "y.npy", ".log"))
        data = saved(source, (32, 1024), seed=number)
        for step in range(5):
            io = ("auto", "direct")[(number + step) % 2]
            with ws.Cache("32KiB", io=io, device=served) as cache:
                x, y = cache.open(source), cache.create(target, 4, "int32", overwrite=True)
                assert same_bytes(x[step::3], data[step::3])
                y[:] = step
                prefetch.launch(1, 32, x)  # closing must drain it
            assert not cache._page_cache.has_leaked
            assert np.load(target).tolist() == [step] * 4
            options = {"durability": "on_commit", "overwrite": True, "device": served}
            with ws.Log.create(path, partitions=2, **options) as log:
                records = append(log, 100, commit=step % 2, seed=number)
            assert stored(path) == records

    in_threads(work)
    assert threading.active_count() <= threads_before
    assert gc.isenabled()


def test_no_pinned_buffer_has_two_users(dev):
    queue, addresses = queue_for(dev), set()

    def work(number):
        for _ in range(500):
            with pinned.buffers(queue, 12288, 2) as buffers:
                views = [as_numpy(each, np.int32) for each in buffers]
                for index, view in enumerate(views):
                    view[0] = 2 * number + index
                addresses.update(each.address for each in buffers)
                assert [view[0] for view in views] == [2 * number, 2 * number + 1]

    in_threads(work)
    assert len(addresses) <= 8


@pytest.mark.parametrize("first", [0, 2**32 - 256])
def test_a_drain_does_not_take_the_previous_answer_for_its_own(dev, monkeypatch, first):
    """A kernel can see an answer and post again before the thread has counted that answer."""
    idle = service.Service(dev._runtime, Geometry(1, 16, 8192), threaded=True)
    served, doorbells = map(idle._per_channel, (layout.SERVED, layout.DOORBELLS))
    served[0], *answers = ((first + 256 * n + 1) % 2**32 for n in range(3))
    doorbells[0] = answers[-1]
    monkeypatch.setattr(service.time, "sleep", lambda seconds: served.put(0, answers.pop(0)))
    assert idle.drain()
    assert not answers


def test_a_stuck_service_takes_no_new_user_and_leaves_its_successor(dev, monkeypatch):
    stuck, successor = (
        service.Service(dev._runtime, Geometry(1, 16, 8192), threaded=True) for _ in range(2)
    )
    monkeypatch.setitem(service._services, dev._runtime, successor)
    monkeypatch.setattr(service, "_DRAIN_SECONDS", 0.0)
    stuck._threads.append(threading.current_thread())
    with pytest.raises(ws.KernelError, match="stuck"):
        stuck.add_user(threading.Event())
    assert stuck._threads == [threading.current_thread()]
    assert service.service_for(dev._runtime) is successor


def test_racing_pauses_leave_the_collector_enabled(monkeypatch):
    def disable_after_another_threads_pause():
        monkeypatch.undo()
        with gc_pause.paused():
            pass
        gc.disable()

    monkeypatch.setattr(gc, "disable", disable_after_another_threads_pause)
    with gc_pause.paused():
        assert not gc.isenabled()
    assert gc.isenabled()


def test_the_sigbus_handler_sees_files_that_were_opened_at_once(path):
    """Another file is opened on entry to each function that the first one's opening calls."""
    path.touch()
    with contextlib.ExitStack() as stack:

        def open_file():
            return stack.enter_context(contextlib.closing(DataFile(path)))._number

        def trace(frame, event, argument):
            if frame.f_globals is vars(file_table):
                numbers.append(open_file())

        fresh = file_table.get(file_table.RECORDS_USED)
        numbers = [next(each for _ in itertools.count() if (each := open_file()) >= fresh)]
        sys.settrace(trace)
        try:
            open_file()
        finally:
            sys.settrace(None)
        assert file_table.get(file_table.RECORDS_USED) > max(numbers) > fresh
