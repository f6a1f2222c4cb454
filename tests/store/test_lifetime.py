"""Opening, locks, closing, threads, forks and Ctrl-C."""

import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stores import ERASE, GET, PUT, as_dict, create, fill, items, play, reopen, stored
from support import run_script, start_script
from system import holdings

import warpstore as ws

PRELUDE = """
import os, sys, numpy as np, warpstore as ws
from stores import *
dev, path = ws.device(), Path(sys.argv[1])
"""


def elsewhere(call):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def test_one_writer_or_many_readers(store, path, dev):
    wanted = fill(store, range(9))
    for call in (
        reopen,
        lambda *given: reopen(*given, mode="r"),
        lambda *given: create(*given, overwrite=True),
    ):
        with pytest.raises(ws.StorageError, match="open for writing") as caught:
            call(path, dev)
        assert caught.value.filename == str(path)
    store.close()
    before = {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in path.iterdir()}
    script = (
        PRELUDE + "s = reopen(path, dev, mode='r'); print(len(items(s)), flush=True); os.pause()"
    )
    with start_script(script.replace("os.pause", "__import__('signal').pause"), dev, path) as other:
        try:
            assert other.stdout.readline() == "9\n"
            with reopen(path, dev, mode="r") as reader:
                assert items(reader) == wanted
                for call in (lambda: fill(reader, [1]), reader.commit, reader.compact):
                    with pytest.raises(ValueError, match=r"read-only; open it with mode='r\+'"):
                        call()
            with pytest.raises(ws.StorageError, match="open for reading"):
                reopen(path, dev)
        finally:
            other.kill()
    assert before == {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in before}


def test_only_a_store_is_overwritten_and_only_when_asked(store, path, dev, tmp_path):
    wanted = fill(store, range(999))
    store.close()
    with pytest.raises(FileExistsError, match="overwrite is False"):
        create(path, dev)
    with pytest.raises(ws.CapacityError):
        create(path, dev, overwrite=True, cache="4TiB")
    assert stored(path)[0] == wanted
    with create(path, dev, (3,), overwrite=True) as new:
        assert (len(new), new.shape, (path / "rows").stat().st_size) == (0, (3,), 0)
    (other := tmp_path / "other").mkdir()
    for name in ("keys", "rows"):
        (other / name).write_text("mine")
    ws.Log.create(other / "log", partitions=2, device=dev).close()
    for folder in (other, tmp_path):
        with pytest.raises(FileExistsError, match="only a store is overwritten"):
            create(folder, dev, overwrite=True)
    assert (other / "rows").read_text() == "mine"
    for place, error, message in (
        (other, ws.FormatError, "not a warpstore store"),
        (tmp_path, ws.FormatError, "not a warpstore store"),
        (other / "rows", ws.FormatError, "a store is a folder"),
        (tmp_path / "none", FileNotFoundError, "none"),
    ):
        with pytest.raises(error, match=message):
            reopen(place, dev)


def test_closing_or_dropping_it_gives_everything_back(dev, path):
    create(path, dev).close()
    before, store = holdings(), reopen(path, dev)
    wanted = fill(store, [1])
    store.close(), store.close()
    for call in (lambda: store.get([1]), lambda: len(store), lambda: play(store, GET, [1])):
        with pytest.raises(ValueError, match="is closed"):
            call()
    assert items(reopen(path, dev)) == wanted
    dev.synchronize()
    gc.collect()
    reopen(path, dev).close()
    assert not holdings() - before


def test_dropping_a_reader_does_not_swallow_an_error(store, path, dev):
    store.close()
    results = play(reopen(path, dev, mode="r"), PUT, [1])[1]
    gc.collect()
    with pytest.raises(ws.KernelError, match="read-only"):
        results.numpy()


def test_other_threads_read_whole_batches(store):
    def step(number):
        with store.batch(tag=number):
            for keys in np.split(np.random.default_rng(number).permutation(400), 2):
                store.put(keys, np.full((200, 16), number, "uint32"))
            assert elsewhere(lambda: (store.tag, store.get(7)[0].numpy()[0])) == (number - 1,) * 2

    def watch():
        seen = set()
        while not done.is_set():
            (number,) = np.unique(store.range()[1].numpy())
            seen.add(number)
        return seen

    with store.batch(tag=0):
        store.put(np.arange(400), np.zeros((400, 16), "uint32"))
    done = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            for number in range(1, 9):
                step(number)
                store.compact()
        finally:
            done.set()
        assert len(watching.result()) > 1


def test_threads_take_turns_to_write(store):
    def add(_):
        with store.batch():
            store.put([0], store.get([0])[0].numpy() + 1)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(add, range(12)))
    assert store.get(0)[0].numpy()[0] == 12


def test_a_thread_learns_that_another_has_discarded_its_kernels_writes(store):
    wanted = fill(store, [1])

    def fail():
        with pytest.raises(KeyError), store.batch():  # noqa: PT012
            begun.set(), launched.wait()
            play(store, ERASE, [1])
            raise KeyError

    begun, launched = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        failing = thread.submit(fail)
        begun.wait()
        play(store, PUT, [2])
        launched.set()
        failing.result()
    with pytest.raises(ws.KernelError, match="another thread's batch has failed"):
        store.commit(tag=1)
    store.commit()
    assert (items(store), store.tag) == (wanted, None)


def test_a_batch_keeps_its_kernels_writes_when_another_thread_launches_too(store):
    with store.batch():
        rows, _ = play(store, PUT, [2])
        elsewhere(lambda: play(store, GET, [2]))
    assert items(store) == as_dict([2], rows.numpy())


def test_an_error_that_only_the_device_has_yet_is_not_taken_for_missing_keys(
    store, dev, monkeypatch
):
    wanted, record = fill(store, [1]), dev._runtime.record
    one = np.ones(1, "uint32")
    dev._runtime.backend.upload(record.flags_address, one.ctypes.data, 4, 0)
    real = dev._runtime._events

    def as_the_failing_kernel_ends(wanted):
        if sys._getframe(1).f_code.co_name == "confirm":
            record._fields["cause"] = 1
        return real(wanted)

    monkeypatch.setattr(dev._runtime, "_events", as_the_failing_kernel_ends)
    with pytest.raises(ws.KernelError):
        fill(store, [1], seed=1)
    assert items(store) == wanted


def test_ctrl_c_in_any_of_the_stores_functions_leaves_all_of_a_batch_or_none(store, path):
    def interrupt(frame, event, argument):
        if "/warpstore/store/" in frame.f_code.co_filename and next(calls) == number:
            raise KeyboardInterrupt

    states, kept = {None: {}}, []
    for number in itertools.count(0, 3):
        calls, tag = itertools.count(), store.tag
        rows = np.full((2, 16), number, "uint32")
        states[number] = states[tag] | as_dict([1, 2], rows)
        try:
            with store.batch(tag=number):
                store.put([1, 2], rows)
                sys.settrace(interrupt)
                store.erase([3])
            break
        except KeyboardInterrupt as error:
            kept.append(error)  # as a handler or a prompt does, with all of its frames
        finally:
            sys.settrace(None)
        assert items(store) == states[store.tag]
    store.close()
    assert len(kept) > 15
    assert stored(path)[0] == states[number]


def test_ctrl_c_as_a_block_is_left_does_not_leave_its_batch_open(store, path):
    def interrupt(frame, event, argument):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught, store.batch():  # noqa: PT012
        fill(store, [1])
        sys.settrace(interrupt)
    wanted = fill(store, [2])
    assert elsewhere(lambda: items(store)) == wanted
    assert caught.traceback[-1].name == "interrupt"
    elsewhere(store.close)


def test_a_forked_child_leaves_the_store_alone_and_exit_reports_pending_writes(cpu, path):
    script = """
store = create(path, dev)
with store.batch():
    fill(store, range(99))
    if not os.fork():
        try:
            store.get([1])
        except ws.DeviceError as error:
            sys.exit(print(error))
    os.wait()
play(store, ERASE, [1])
"""
    done = run_script(PRELUDE + script, cpu, path)
    assert "open when this process was forked" in done.stdout
    assert "1 writes from kernels pending" in done.stderr
    assert (done.returncode, len(stored(path)[0])) == (0, 99)


def test_work_on_another_stream_is_waited_for(store, dev):
    if dev.name == "cpu":
        pytest.skip("the CPU device has no streams")
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        keys = torch.arange(300, device="cuda")
        store.put(keys, torch.full((300, 16), 7, dtype=torch.uint32, device="cuda"))
        torch.cuda._sleep(10**8)
        rows, _ = play(store, GET, range(300), stream=side)
    for seed in range(5):  # which uses the pages of those rows again
        fill(store, range(300), seed)
    assert (rows.numpy() == 7).all()
