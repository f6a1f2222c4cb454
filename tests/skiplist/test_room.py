"""Capacity, the reuse of memory, and kernels that end badly."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lists import (
    Call,
    assert_valid,
    compact,
    half_compacted,
    items,
    play,
    refuse_to_compact,
    script,
    start,
)
from support import full_grid, interrupting, run_script

import warpstore as ws
from warpstore.runtime.queue import Queue
from warpstore.skiplist import state

QUEUE = """#include <warpstore.cuh>
extern "C" __global__ void k(ws::SkipList<unsigned> queue, unsigned* taken, unsigned turns) {
  unsigned least, *own = taken + (blockIdx.x * blockDim.x + threadIdx.x) * turns;
  for (unsigned turn = 0; turn < turns && queue.lower_bound(0, least);)
    if (queue.erase(least)) own[turn++] = least;
}"""

THINNING = """#include <warpstore.cuh>
extern "C" __global__ void k(ws::SkipList<unsigned> set) {
  set.for_each_from(0, [&](unsigned key) { return set.erase(key + 1) || true; });
}"""


def allocate_at_most(monkeypatch, elements):
    allocate = Queue.empty

    def tight(self, shape, dtype, **options):
        if np.prod(shape) > elements:
            raise ws.CapacityError("no room")
        return allocate(self, shape, dtype, **options)

    monkeypatch.setattr(Queue, "empty", tight)


@pytest.mark.parametrize("order", ["random", "ascending", "descending"])
def test_many_threads_fill_an_empty_list_exactly(dev, order):
    keys = np.arange(full_grid(dev))
    keys = {"random": np.random.default_rng(0).permutation(keys), "ascending": keys}.get(
        order, keys[::-1]
    )
    index = ws.SkipList(capacity=len(keys), device=dev)
    assert play(index, Call.INSERT, keys, keys)["ok"].all()
    assert_valid(index)
    assert index._state.nbytes <= 33 * len(keys) + 70_000
    assert np.array_equal(play(index, Call.FIND, keys)["value"], keys)
    assert index._state.nbytes <= 20 * len(keys) + 70_000


@pytest.mark.parametrize("distinct", [1, 50, 1000])
def test_threads_that_insert_the_same_keys_need_room_for_each_once(dev, distinct):
    keys = np.arange(full_grid(dev) // 4) * 7 % distinct
    index = ws.SkipList(capacity=distinct, device=dev)
    played = play(index, Call.INSERT, keys, np.arange(len(keys)))
    assert_valid(index)
    winners = played[played["ok"] == 1]
    assert items(index) == sorted(zip(winners["key"], winners["value"], strict=True))
    assert len(winners) == distinct


def test_keys_that_are_there_take_no_memory(dev):
    keys = np.arange(100)
    index = half_compacted(dev, keys, capacity=100)
    before = index.capacity, index._state.nbytes, index._state._counts()
    assert not play(index, [[Call.INSERT] * 5], keys[:, None])["ok"].any()
    play(index, Call.ASSIGN, keys, 1)
    assert not index.insert(keys, 2).numpy().any()
    assert (index.capacity, index._state.nbytes, index._state._counts()) == before


@pytest.mark.parametrize("call", [Call.INSERT, Call.ASSIGN])
def test_a_full_list_raises_stays_valid_and_takes_more_after_reserve(dev, call):
    index, keys = half_compacted(dev, np.arange(20), capacity=100), np.arange(700)
    played = start(index, script(call, keys, keys))
    with pytest.raises(ws.CapacityError, match=r"capacity of 100 keys.*reserve\(\)"):
        dev.synchronize()
    assert_valid(index)
    assert len(index) == 100
    if call == Call.INSERT:
        won = keys[played.numpy()["ok"].ravel() == 1].tolist()
        assert items(index) == [(key, key) for key in [*range(20), *won]]
    for capacity in (700, 5000):  # within the pool's slack, and beyond it
        index.reserve(capacity)
        play(index, call, np.arange(capacity), 1)
        assert (len(index), index.capacity) == (capacity, capacity)


def test_while_an_error_is_on_record_the_list_reads_as_empty_and_does_not_change(dev):
    index = half_compacted(dev, [1, 2], capacity=2)
    calls = [Call.INSERT, Call.ERASE, Call.ERASE, Call.FIND, Call.LOWER_BOUND, *[Call.ASSIGN] * 2]
    played = start(index, script([calls], [[3, 1, 2, 1, 1, 1, 2]]))
    with pytest.raises(ws.CapacityError):
        dev.synchronize()
    assert not played.numpy()["ok"][0, :5].any()
    assert items(index) == [(1, 1), (2, 2)]


def test_a_compaction_does_not_swallow_the_error_of_another_list(dev, monkeypatch):
    fresh = ws.device(dev.name, seed=1)  # which has loaded no kernel
    index, small = ws.SkipList(capacity=2000, device=fresh), ws.SkipList(capacity=1, device=dev)
    play(index, Call.INSERT, np.arange(2000))
    real = state.ListState.compact

    def after_an_overflow(self, **options):
        start(small, script(Call.INSERT, [1, 2]))
        small._state.wait_for_launches()
        real(self, **options)

    monkeypatch.setattr(state.ListState, "compact", after_an_overflow)
    with pytest.raises(ws.CapacityError, match="capacity of 1 keys"):
        index.contains([1]).numpy()


def test_launches_from_two_threads_each_find_the_room_free(dev):
    index, steps = ws.SkipList(capacity=256, device=dev), np.arange(200)[:, None]

    def churn(first):
        keys = first + steps
        return all(play(index, [Call.INSERT, Call.ERASE], keys)["ok"].all() for _ in range(40))

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(churn, [0, 1000]))


def test_apply_takes_room_for_its_inserts_alone_and_gives_it_back(dev):
    index, keys = ws.SkipList(device=dev), np.arange(20000)
    index.insert(keys, 1)
    nbytes = index._state.nbytes
    index.apply(ws.Op.FIND, keys, 0)
    assert index._state.nbytes == nbytes
    index.apply(ws.Op.INSERT, keys, 0)
    assert (1 in index, index._state.nbytes) == (True, nbytes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("compacts", [True, False])
def test_the_free_nodes_that_racing_inserts_leave_are_no_more_room(
    dev, monkeypatch, seed, compacts
):
    index = ws.SkipList(capacity=2, device=ws.device(dev.name, seed=seed))
    index.apply(ws.Op.INSERT, np.zeros(1000, int), 1)
    if not compacts:
        refuse_to_compact(monkeypatch)
    play(index, Call.INSERT, 7, 1)
    assert_valid(index)
    assert items(index) == [(0, 1), (7, 1)]
    if compacts:
        with pytest.raises(ws.CapacityError):
            play(index, Call.INSERT, 8, 1)


def test_on_a_tight_device_reserve_gives_the_room_or_raises(dev, monkeypatch):
    index = ws.SkipList(device=dev)
    allocate_at_most(monkeypatch, 5000)
    index.reserve(3500)
    assert play(index, Call.INSERT, np.arange(3500))["ok"].all()
    with pytest.raises(ws.CapacityError, match="no room"):
        index.reserve(9000)


def test_on_a_tight_device_an_emptied_list_goes_on_with_the_nodes_that_it_has(dev, monkeypatch):
    index = ws.SkipList(device=dev)
    index.insert(np.arange(20000), 1)
    index.erase(np.arange(100, 20000))
    allocate_at_most(monkeypatch, 5000)
    for _ in range(6):
        assert play(index, [Call.INSERT, Call.ERASE], 100 + np.arange(1000)[:, None])["ok"].all()
    assert index._state._parts.run.count == len(index) == 100


def test_endless_inserts_and_erases_stay_within_the_capacity(dev):
    """Nothing here waits for the launches, so each must find the last one's nodes free."""
    index = half_compacted(dev, np.arange(50), capacity=450)
    nbytes, kept = index._state.nbytes, []
    for turn in range(20):
        keys = 100 + 400 * turn + np.arange(400)[:, None]
        kept.append(start(index, script([Call.INSERT, Call.ERASE], keys)))
    assert all(played.numpy()["ok"].all() for played in kept)
    assert (len(index), index.capacity) == (50, 450)
    assert index._state.nbytes <= nbytes * 5 // 4


def test_batches_grow_the_list_and_use_its_memory_again(dev):
    index, sizes = ws.SkipList(device=dev), set()
    for turn in range(6):
        keys = 2000 * turn + np.arange(2000)
        for part in np.split(keys, 1 + turn % 2 * 3):
            assert index.insert(part, 1).numpy().all()
        assert 2000 <= index.capacity <= 2250
        assert index.erase(keys).numpy().all()
        sizes.add(index._state.nbytes)
    assert max(sizes) < 300_000


def test_a_list_goes_with_its_last_reference(dev):
    index = half_compacted(dev, np.arange(10), capacity=100)
    play(index, Call.INSERT, np.arange(20))
    held = weakref.ref(index._state._parts.pool.nodes._memory)
    gc.disable()
    try:
        del index
        dev.synchronize()
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("failure", [ws.CapacityError, KeyboardInterrupt])
def test_a_merge_that_fails_at_any_step_loses_nothing(dev, monkeypatch, failure):
    monkeypatch.setattr(state, "_FEWEST_CHANGES", 20)
    index, allocate = half_compacted(dev, np.arange(20), capacity=20), Queue.empty
    before, left = items(index), [0]

    def failing(self, *args, **options):
        left[0] -= 1
        if not left[0]:
            raise failure
        return allocate(self, *args, **options)

    monkeypatch.setattr(Queue, "empty", failing)
    for left[0] in range(1, 100):
        try:
            index.assign(np.arange(1000)[::-1], 99)
            break
        except failure:
            assert_valid(index)
            assert items(index) == before
    left[0] = 0
    assert items(index) == [(key, 99) for key in range(1000)]


def test_ctrl_c_just_as_a_compacted_list_takes_over_loses_nothing(dev, monkeypatch):
    def interrupt(self, name, value):
        object.__setattr__(self, name, value)
        if name == "_parts":
            raise KeyboardInterrupt

    index = half_compacted(dev, np.arange(20), capacity=20)
    with monkeypatch.context() as patched:
        patched.setattr(state.ListState, "__setattr__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compact(index)
    assert len(index) == 20
    assert_valid(index)


def test_on_a_full_device_a_list_can_still_be_read(dev, monkeypatch):
    index = ws.SkipList(device=dev)
    index.insert(np.arange(3000), 5)
    refuse_to_compact(monkeypatch)
    index.erase(np.arange(1, 3000))
    assert index.insert(np.zeros(1100, int), 6).numpy().sum() == 0
    assert (index.find(0)[0].numpy(), items(index)) == (5, [(0, 5)])
    with pytest.raises(ws.CapacityError, match="no room"):
        index.reserve(10000)
    assert index.capacity == 3375


def test_a_queue_is_emptied_from_the_front(dev):
    """Past enough erased keys to fill words on three levels."""
    keys = np.arange(0, 80000, 2)
    queue = ws.SkipList(key="uint32", value=None, capacity=50000, device=dev)
    queue.insert(keys)
    queue.insert(odd := np.arange(1, 80000, 200))
    taken = dev.zeros((2, 17000), "uint32")
    dev.compile(QUEUE, "k").launch(2, 1, queue, taken, 17000)
    assert np.array_equal(np.sort(taken, None), np.union1d(keys, odd)[:34000])
    assert (np.diff(taken.numpy().astype(int)) > 0).all()
    assert_valid(queue)


def test_a_walk_sees_what_its_own_visitor_erases(dev):
    index = half_compacted(dev, [0, 3, 2, 1, 4, 5, 7, 6], capacity=8, key="uint32", value=None)
    dev.compile(THINNING, "k").launch(1, 1, index)
    assert index.range()[0].numpy().tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_a_kernel_that_is_stopped_anywhere_leaves_a_valid_list(cpu, seed):
    source = """#include <warpstore.cuh>
    extern "C" __global__ void k(ws::SkipList<unsigned> set, int turns) {
      for (unsigned turn = 0;; ++turn) {
        unsigned key = 1 + ws::detail::thread_noise(turn) % 90;
        if (!set.insert(key)) set.erase(key);
        if (!threadIdx.x && turn == turns) __trap();
      }
    }"""
    dev = ws.device("cpu", seed=seed)
    index = half_compacted(dev, np.arange(80), capacity=1000, key="uint32", value=None)
    with pytest.raises(ws.KernelError, match="trap"):
        dev.compile(source, "k").launch(1, 64, index, seed % 3)
    assert_valid(index, interrupted=True)
    present = np.flatnonzero(index.contains(range(100)))
    assert np.array_equal(index.range()[0], present)
    assert index.insert(range(100)).numpy().sum() == 100 - len(present)


def test_ctrl_c_during_a_kernel_leaves_a_valid_list(cpu):
    text = f'''
import os, signal, threading, warpstore as ws
dev, index = ws.device(), ws.SkipList(key="uint32", capacity=50)
kernel = dev.compile("""#include <warpstore.cuh>
extern "C" __global__ void k(ws::SkipList<unsigned, unsigned long long> index) {{
  for (unsigned turn = 0;; ++turn) index.assign(turn % 50, turn);
}}""", "k")
{interrupting("kernel.launch(1, 64, index)")}
print(index.range()[0].numpy().tolist() == list(range(50)))
'''
    done = run_script(text, cpu)
    assert done.stdout.split() == ["stopped", "True"], done.stderr


def test_kernels_on_two_streams_have_the_list_at_once(dev):
    if dev.name == "cpu":
        pytest.skip("streams overlap only on a GPU")
    torch = pytest.importorskip("torch")
    source = """#include <warpstore.cuh>
    extern "C" __global__ void k(ws::SkipList<unsigned> set, unsigned own, bool* met) {
      set.insert(own);
      for (int naps = 0; naps < 1000000 && !*met; ++naps, __nanosleep(10000))
        *met = set.contains(1 - own);
    }"""
    kernel, index = dev.compile(source, "k"), ws.SkipList(key="uint32", value=None, capacity=3)
    met = [dev.zeros(1, bool) for _ in range(2)]
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    index.insert([7], stream=streams[0])  # which is no reason to wait for that stream's kernel
    assert len(index) == 1
    for own, stream in enumerate(streams):
        kernel.launch(1, 1, index, own, met[own], stream=stream)
    assert len(index) == 3
    assert all(each.numpy()[0] for each in met)
