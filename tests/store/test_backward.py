"""Batches and other threads: PyTorch's backward passes, and writers that a batch waits for."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from stores import GET, PUT, as_dict, fill, items, play, stored
from support import run_script

from warpstore.store import watchdog

DEEP = 62  # reentrant passes, of which PyTorch hands the last to a worker thread


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def backward(device, call, depth=0):
    """Run `call` in a backward pass, and return the thread that ran it."""
    import torch

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(context, x, depth):
            context.depth = depth
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            if context.depth:
                start(context.depth - 1)
            else:
                threads.append(threading.current_thread())
                call()
            return gradient, None

    def start(depth):
        with torch.enable_grad():
            Step.apply(torch.ones((), device=device, requires_grad=True), depth).backward()

    threads = []
    start(depth)
    return threads[0]


@pytest.fixture(params=["own thread", "worker"])
def in_backward(request, dev, torch):
    def run(call):
        if request.param == "own thread":
            assert backward(dev.name, call) is threading.current_thread()
            return
        with torch.autograd.set_multithreading_enabled(True):
            thread = backward(dev.name, call, DEEP if dev.name == "cpu" else 0)
        assert thread is not threading.current_thread()

    return run


def test_a_backward_pass_joins_the_batch(store, path, torch, in_backward):
    def hook():
        assert (items(store), store.tag) == (wanted, 5)
        wanted.update(fill(store, [2]))
        assert store.get([2])[0].numpy().tobytes() == wanted[2]
        wanted.update(as_dict([3], play(store, PUT, [3])[0].numpy()))
        store.commit(tag=6)
        assert items(store) == wanted
        wanted.update(as_dict([4], play(store, PUT, [4])[0].numpy()))
        with pytest.raises(ValueError, match="inside a batch"):
            store.compact()

    with store.batch(tag=5):
        wanted = fill(store, [1])
        in_backward(hook)
    assert torch.autograd.is_multithreading_enabled()
    assert store.tag == 6
    store.close()
    assert stored(path)[0] == wanted


def test_an_error_in_a_backward_pass_discards_the_batch(store, in_backward):
    def hook():
        fill(store, [2]), play(store, PUT, [3])
        raise KeyError

    with pytest.raises(KeyError), store.batch():
        in_backward(hook)
    store.commit()
    assert not len(store)


@pytest.mark.parametrize("depth", [0, DEEP])
def test_another_threads_backward_pass_stays_out(store, dev, torch, depth):
    def other_hook():
        assert has_written.wait(60)
        seen.append(len(store))
        has_read.set()
        wanted.update(fill(store, [2]))

    def own_hook():
        other = thread.submit(backward, dev.name, other_hook, depth)
        fill(store, [1])
        has_written.set()
        assert has_read.wait(60)
        seen.extend([len(store), other])

    has_written, has_read, seen, wanted = threading.Event(), threading.Event(), [], {}
    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyError), store.batch():  # noqa: PT012
        backward(dev.name, own_hook, depth)
        raise KeyError
    seen.pop().result()
    assert (seen, items(store), list(wanted)) == ([0, 1], wanted, [2])


@pytest.mark.slow
def test_pytorch_is_first_imported_inside_the_batch(dev, path, torch):
    script = f"""
import sys, threading, warpstore as ws
from stores import *
sys.path.append({str(__file__.rpartition("/")[0])!r})
from test_backward import DEEP, backward
dev = ws.device()
with create(sys.argv[1], dev) as store, store.batch(tag=1):
    assert "torch" not in sys.modules
    thread = backward(dev.name, lambda: fill(store, [1]), DEEP if dev.name == "cpu" else 0)
    assert thread is not threading.current_thread()
"""
    done = run_script(script, dev, path)
    assert done.returncode == 0, done.stderr
    assert len(stored(path)[0]) == 1


@pytest.mark.parametrize("polls", [False, True])
def test_a_writer_that_the_batch_waits_for_gets_an_error(store, monkeypatch, polls):
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 0.4)
    with ThreadPoolExecutor(1) as thread, store.batch():
        wanted, writing = fill(store, [1]), thread.submit(fill, store, [2])
        while polls and not writing.done():
            time.sleep(0.05)
        with pytest.raises(ValueError, match="may be waiting for this thread"):
            writing.result()
    assert items(store) == wanted


@pytest.mark.parametrize("work", ["calls", "launches", "computing", "suspended", "nothing"])
def test_a_batch_that_makes_progress_has_not_stalled(store, monkeypatch, work):
    def look(seconds=0):
        clock[0] += seconds
        with ThreadPoolExecutor(1) as thread:
            looking = thread.submit(dog.has_stalled, store._state.scope)
            return looking.result()

    clock = [0.0]
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 2.0)
    if work != "computing":
        monkeypatch.setattr(watchdog, "_cpu_seconds", lambda block: 0.0)
    dog = watchdog.Watchdog()
    with store.batch():
        assert not look()
        start = time.thread_time()
        while work == "computing" and time.thread_time() < start + 0.2:
            pass
        if work == "calls":
            len(store)
        if work == "launches":
            play(store, GET, [1])
        looks = [look(3600)] if work == "suspended" else [look(1), look(1)]
        assert any(looks) == (work == "nothing")
