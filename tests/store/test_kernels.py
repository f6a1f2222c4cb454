"""Kernels' reads and staged writes."""

import numpy as np
import pytest
from checking import assert_clean, check_internal_kernels
from stores import ERASE, GET, PUT, as_dict, create, fill, items, noise, play, reopen, stored
from support import full_grid

import warpstore as ws
from warpstore.primitives import unique

TYPED = """#include <warpstore.cuh>
template <class T> __global__ void k(ws::Store<T> store) {}"""


def fail_elsewhere(dev):
    """In a kernel that has nothing to do with the store."""
    from lists import Call
    from lists import play as play_list

    play_list(ws.SkipList(capacity=0, device=dev), Call.INSERT, np.arange(2000))
    dev.synchronize()


def test_a_crowd_reads_the_committed_rows_and_one_whole_row_of_its_own_wins(dev, path):
    threads = full_grid(dev) // 4
    with create(path, dev, staging=threads * 73) as store:
        before = fill(store, range(0, 2000, 2))
        keys = np.random.default_rng(0).integers(0, 2000, (threads, 1)).repeat(3, axis=1)
        given = noise(store, 3 * threads, seed=1)
        rows, results = (
            each.numpy() for each in play(store, [GET, PUT, GET], keys, given, block=256)
        )
        assert np.array_equal(results, (keys % 2 == 0) | [False, True, False])
        wanted = b"".join(before.get(key, bytes(64)) for key in keys[:, 0].tolist())
        assert rows[0::3].tobytes() == rows[2::3].tobytes() == wanted
        assert items(store) == before
        store.commit()
        written = set(zip(keys[:, 0].tolist(), map(bytes, given[1::3]), strict=True))
        after, touched = items(store), set(keys[:, 0].tolist())
        assert after.keys() == before.keys() | touched
        assert all((key, after[key]) in written for key in touched)


def test_a_later_write_wins(store):
    fill(store, [1, 2, 3])
    rows, _ = play(
        store,
        [[PUT, ERASE], [ERASE, PUT], [PUT, PUT], [PUT, PUT]],
        [[1], [2], [3], [4]] * np.ones(2),
    )
    last, _ = play(store, PUT, [4], noise(store, 1, seed=5))
    store.commit(tag=3)
    assert items(store) == as_dict([2, 3, 4], [*rows.numpy()[[3, 5]], *last.numpy()])
    assert store.tag == 3


def test_python_cannot_write_while_kernels_writes_are_pending(store):
    play(store, GET, [1])
    before = fill(store, [1])  # a kernel that only read leaves nothing pending
    rows, _ = play(store, PUT, [2])
    for call in (
        lambda: fill(store, [3]),
        lambda: store.add_at([3], noise(store, 1)),
        lambda: store.erase([1]),
        lambda: store.batch().__enter__(),
        store.compact,
    ):
        with pytest.raises(ws.Error, match=r"1 writes from kernels pending.*commit\(\)"):
            call()
    store.commit()
    assert items(store) == before | as_dict([2], rows.numpy())


def test_closing_with_writes_pending_raises_and_discards_them(store, path, dev):
    before = fill(store, [1])
    play(store, ERASE, [1])
    with pytest.raises(ValueError, match="closed with 1 writes from kernels pending"):
        store.close()
    with pytest.raises(KeyError), reopen(path, dev) as again:  # noqa: PT012
        play(again, ERASE, [1])
        raise KeyError
    assert stored(path)[0] == before


@pytest.mark.parametrize("is_seen_first", [False, True])
def test_a_full_staging_area_discards_the_batch(dev, path, is_seen_first):
    with create(path, dev, staging=10 * 73) as store:
        play(store, PUT, range(10))
        store.commit(tag=1)
        before = items(store)
        play(store, ERASE, range(5))
        play(store, PUT, range(20, 26))
        for call in [dev.synchronize] * is_seen_first + [lambda: store.commit(tag=2)]:
            with pytest.raises(ws.CapacityError, match="than the 10 that its staging area holds"):
                call()
        store.commit()
        assert (items(store), len(before), store.tag) == (before, 10, 1)


@pytest.mark.parametrize("call", [GET, PUT])
def test_any_kernels_error_discards_the_batch_even_once_it_has_been_raised(store, dev, call):
    play(store, call, [1])
    with pytest.raises(ws.CapacityError):
        fail_elsewhere(dev)
    with pytest.raises(ws.KernelError, match="discarded"):
        store.commit(tag=1)
    assert (items(store), store.tag) == ({}, None)
    rows, _ = play(store, PUT, [2])
    store.commit()
    assert items(store) == as_dict([2], rows.numpy())


def test_a_kernel_that_is_stopped_discards_the_batch(cpu, path):
    source = """#include <warpstore.cuh>
    __global__ void k(ws::Store<unsigned> store) { if (store.erase(1)) __trap(); }"""
    with create(path, cpu) as store:
        before = fill(store, [1])
        with pytest.raises(ws.KernelError):
            cpu.compile(source, "k").launch(1, 1, store)
        with pytest.raises(ws.KernelError, match="discarded"):
            store.commit()
        assert items(store) == before


def test_kernels_inside_a_batch(store):
    before = fill(store, [1, 2])
    with pytest.raises(KeyError), store.batch():  # noqa: PT012
        play(store, ERASE, [1])
        store.commit()
        play(store, ERASE, [2])
        raise KeyError
    store.commit()
    assert items(store) == before
    with store.batch():
        after = fill(store, [1, 3], seed=1)
        assert play(store, GET, [1])[0].numpy().tobytes() == before[1]
        play(store, ERASE, [2])
    assert items(store) == after


def test_a_reader_gives_kernels_its_rows_and_takes_no_write(store, path, dev):
    before = fill(store, [1])
    store.close()
    with reopen(path, dev, mode="r") as reader:
        assert play(reader, GET, [1])[0].numpy().tobytes() == before[1]
        with pytest.raises(ws.KernelError, match="read-only"):
            play(reader, PUT, [1])[1].numpy()


def test_a_kernel_of_another_type_is_refused(store, dev):
    dev.compile(TYPED, "k<const uint4>").launch(1, 1, store)
    assert store._state._staging is None
    with pytest.raises(TypeError, match=r"ws::Store of float32, but the store holds uint32"):
        dev.compile(TYPED, "k<float>").launch(1, 1, store)
    with pytest.raises(TypeError, match="not a whole number of 12-byte structs"):
        dev.compile(TYPED, "k<uint3>").launch(1, 1, store)


def test_every_call_is_clean(store):
    fill(store, range(0, 1200, 2))
    rng = np.random.default_rng(0)
    with ws.check(strict=True, raises=False) as report:
        for block in (4, 48):
            play(store, rng.integers(0, 3, (48, 4)), rng.integers(0, 1200, (48, 4)), block=block)
    assert_clean(report)
    store.commit()


def test_a_get_is_clean(store):
    wanted = fill(store, range(0, 600, 2))
    with ws.check(strict=True, raises=False) as report:
        rows, _ = store.get(np.arange(70) * 7)
    assert_clean(report)
    assert rows.numpy()[2].tobytes() == wanted[14]


def test_the_calls_from_python_are_clean(dev, path, small_segments, monkeypatch):
    if dev.name == "cpu":
        pytest.skip("thirty checked kernels take the CPU device most of a minute to translate")
    check_internal_kernels(monkeypatch)
    keys = np.arange(900) * 7 % 600
    # With a cache of a few pages, a gather's waiting fills the checker's log.
    store, check = (
        create(path, dev, cache="1MiB"),
        ws.check(strict=True, raises=False, memory="2GiB"),
    )
    with store, check as report:
        for _ in range(2):
            store.put(dev.asarray(keys[:99]), dev.asarray(noise(store, 99)))
        monkeypatch.setattr(unique, "MOST_ON_HOST", 0)
        with store.batch():
            fill(store, keys)
            store.add_at(keys, noise(store, 900))
            store.erase(keys[:300])
        play(store, [PUT, ERASE], keys.reshape(-1, 2))
        store.commit()
        store.compact()
        assert len(list(store.range(chunk=200))) > 1
    assert_clean(report)
