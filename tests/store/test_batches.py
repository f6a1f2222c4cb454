"""Batches among threads, tasks and generators, and under Ctrl-C."""

import asyncio
import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stores import ERASE, GET, PUT, as_dict, fill, items, play, stored

import warpstore as ws
from warpstore.io import syscalls


def elsewhere(call):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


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


def test_threads_write_one_at_a_time(store):
    def add(_):
        with store.batch():
            store.put([0], store.get([0])[0].numpy() + 1)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(add, range(12)))
    assert store.get(0)[0].numpy()[0] == 12


@pytest.mark.parametrize("takes_them", [False, True])
def test_a_thread_learns_that_another_has_discarded_its_kernels_writes(store, takes_them):
    wanted = fill(store, [1])

    def fail():
        with pytest.raises(KeyError), store.batch():  # noqa: PT012
            begun.set(), launched.wait()
            store.commit() if takes_them else play(store, ERASE, [1])
            raise KeyError

    begun, launched = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        failing = thread.submit(fail)
        begun.wait()
        play(store, PUT, [2])
        launched.set()
        failing.result()
    with pytest.raises(ws.KernelError, match="another batch has failed"):
        store.commit(tag=1)
    store.commit()
    assert (items(store), store.tag) == (wanted, None)


def test_a_batch_keeps_its_kernels_writes_when_another_thread_launches_too(store):
    with store.batch():
        rows, _ = play(store, PUT, [2])
        elsewhere(lambda: play(store, GET, [2]))
    assert items(store) == as_dict([2], rows.numpy())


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


def test_another_task_neither_joins_a_batch_nor_waits_for_ever(store):
    async def other():
        assert not len(store)
        with pytest.raises(ValueError, match="another task has open"):
            fill(store, [2])

    async def main():
        with store.batch():
            wanted = fill(store, [1])
            await asyncio.create_task(other())
        return wanted

    assert asyncio.run(main()) == items(store)


def test_a_generator_that_is_dropped_warns_and_one_that_changes_threads_commits(store):
    def steps():
        with store.batch():
            yield fill(store, [1])

    dropped = steps()
    next(dropped)
    with pytest.warns(RuntimeWarning, match="generator was dropped inside a batch"):
        dropped.close()
    assert not len(store)
    wanted = elsewhere((moved := steps()).__next__)
    assert not list(moved)
    assert wanted | fill(store, [2]) == items(store)


def test_a_batch_is_used_once_and_goes_on_an_exit_stack(store):
    with (block := store.batch()):
        wanted = fill(store, [1])
        with pytest.raises(ValueError, match="used once"), block:
            pass
    with contextlib.ExitStack() as stack:
        stack.enter_context(store.batch())
        wanted |= fill(store, [2])
        assert elsewhere(store.__len__) == 1
    assert items(store) == wanted


def test_ctrl_c_as_the_file_of_rows_is_cut_leaves_the_store_usable(store, path, monkeypatch):
    def cut_and_interrupt(record, size, resize=syscalls.resize):
        before = (path / "rows").stat().st_size
        status = resize(record, size)
        if (path / "rows").stat().st_size < before:
            raise KeyboardInterrupt
        return status

    wanted = fill(store, range(300))
    fill(store, range(300, 900))
    with monkeypatch.context() as patch:
        patch.setattr(syscalls, "resize", cut_and_interrupt)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            store.erase(np.arange(300, 900))
            store.compact()
    assert items(store) == wanted
    wanted |= fill(store, range(1000, 1300))
    assert items(store) == wanted
