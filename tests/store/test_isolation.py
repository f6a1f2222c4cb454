"""What goes on while a put is in a system call."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stores import GET, create, fill, items, play, stored
from support import saved

import warpstore as ws
from warpstore.store import index


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("ftruncate", "rows"),
        ("pwrite", "rows"),
        ("pwrite", "keys"),
        ("fdatasync", "rows"),
        ("fdatasync", "log"),
    ],
)
def test_reads_go_on_and_see_the_last_commit(dev, store, path, cache, system, call, name):
    def held_up(real, descriptor, *rest):
        if os.path.samestat(os.fstat(descriptor), status) and not reached.is_set():
            reached.set()
            released.wait()
        return real(descriptor, *rest)

    def use_everything():
        assert (items(store), len(store)) == (before, 9)
        rows, found = store.get([3, 20])
        assert (rows.numpy()[0].tobytes(), found.numpy().tolist()) == (before[3], [True, False])
        assert play(store, GET, [3])[0].numpy().tobytes() == before[3]
        assert x[[7]].numpy() == data[7]
        assert fill(other, [1]) == items(other)

    before, data = fill(store, range(9)), saved(path.with_name("x.npy"), 99)
    x, status = cache.open(path.with_name("x.npy")), (path / name).stat()
    reached, released = threading.Event(), threading.Event()
    with create(path.with_name("other"), dev) as other, ThreadPoolExecutor(2) as threads:
        use_everything()
        system.replace(call, held_up)
        putting = threads.submit(fill, store, range(300), 1)
        try:
            assert reached.wait(60)
            threads.submit(use_everything).result(60)
            assert not putting.done()
        finally:
            released.set()
        assert putting.result() == items(store)


def test_a_commit_is_undone_if_the_index_has_no_room_for_it(store, path, monkeypatch):
    def refuse(*arguments):
        raise ws.CapacityError("no room")

    wanted = fill(store, range(9))
    monkeypatch.setattr(index, "apply", refuse)
    with pytest.raises(ws.CapacityError):
        fill(store, range(20), seed=1)
    assert items(store) == wanted
    store.close()
    assert stored(path)[0] == wanted


@pytest.mark.parametrize("use", ["erase", "add_at", "put", "large assign"])
def test_another_threads_failed_result_is_not_stored(dev, store, path, cache, use):
    def fail_quietly():
        out = x[dev.asarray(np.full(count, 9))]
        dev._runtime.backend.synchronize()
        return out

    np.save(path.with_name("x.npy"), np.arange(1, 10, dtype="uint64"))
    x, count = cache.open(path.with_name("x.npy")), 2000 if use == "large assign" else 1
    wanted, ordered, rows = fill(store, range(3)), ws.SkipList(device=dev), np.ones((1, 16))
    with ThreadPoolExecutor(1) as thread:
        failed = thread.submit(fail_quietly).result()
    call = {
        "erase": lambda: store.erase(failed),
        "add_at": lambda: store.add_at(failed, rows),
        "put": lambda: store.put(failed, rows),
        "large assign": lambda: ordered.assign(np.arange(count), failed),
    }[use]
    with pytest.raises(IndexError, match="index 9"):
        call()
    assert (items(store), len(ordered)) == (wanted, 0)
