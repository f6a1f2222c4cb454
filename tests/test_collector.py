"""A finaliser that closes a container must not run on a thread that the lock's holder waits for."""

import contextlib
import gc
import os
import threading

import pytest

from warpstore.io import gc_pause
from warpstore.io.parallel import in_background, overlapped


def side_by_side(call, done):
    list(overlapped([call, done.wait], 2))


def in_the_background(call, done):
    with in_background(call, use_thread=True):
        done.wait()


@pytest.mark.parametrize("run", [side_by_side, in_the_background])
def test_no_collection_runs_on_a_worker(run):
    done, collections = threading.Event(), []

    def litter():
        before = gc.get_stats()
        heap = [[] for _ in range(3 * gc.get_threshold()[0])]
        collections.append(gc.get_stats() != before)
        done.set()
        return heap

    run(litter, done)
    assert gc.isenabled()
    litter()
    assert collections == [False, True]


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_is_left_as_it_was(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with contextlib.suppress(KeyboardInterrupt), gc_pause.paused():
            with gc_pause.paused():
                pass
            assert not gc.isenabled()
            raise KeyboardInterrupt
        assert gc.isenabled() == was_on
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_collects():
    with gc_pause.paused():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
