"""Lookups, erases and kernels on a list, captured in CUDA graphs."""

import gc
import time
import weakref

import numpy as np
import pytest
from cuda_graphs import capturing, overwrite
from lists import assert_valid, compact, half_compacted, items

import warpstore as ws
from warpstore.runtime.resource import Resource
from warpstore.skiplist.skiplist import list_within, state_of

SWAP = """#include <warpstore.cuh>
using Word = unsigned long long;
extern "C" __global__ void k(ws::SkipList<Word, Word> index, const Word* in, const Word* out) {
  index.erase(out[threadIdx.x]);
  index.assign(in[threadIdx.x], in[threadIdx.x]);
}"""
ABSENT = 10**9


def lists_of(*buffers):
    return [each.numpy().tolist() for each in buffers]


def capture_swap(dev, index, threads):
    """Return a function that replays a kernel, which assigns some keys and erases others."""
    kernel = dev.compile(SWAP, "k")
    assigned, erased = (dev.zeros(threads, "uint64") for _ in range(2))
    with capturing(dev) as graph:
        kernel.launch(1, threads, index, assigned, erased)

    def swap(new, old=ABSENT):
        overwrite(assigned, new)
        overwrite(erased, old)
        graph.replay()

    return swap


def wait_until(dev, condition):
    for _ in range(1000):  # the driver reports a graph's end from a thread of its own
        gc.collect()
        dev.synchronize()
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("the graph was not destroyed")


@pytest.mark.parametrize("dtype", ["uint64", "int64", "int16"])
def test_lookups_are_replayed_with_new_keys_on_the_list_as_it_is_then(dev, dtype):
    index, keys = half_compacted(dev, [10, 20, 30], capacity=3), dev.zeros(3, dtype)
    with capturing(dev) as graph:
        results = *index.find(keys), index.contains(keys), *index.lower_bound(keys)
    changes = [
        lambda: None,
        lambda: index.insert([5, 25], [6, 26]),
        lambda: index.erase([20]),
        lambda: compact(index),
        lambda: index.reserve(50_000),
        lambda: index.assign(np.arange(3000), 7),
        lambda: index.erase(np.arange(2990)),
        lambda: index.apply(ws.Op.INSERT, [4000], 1),
    ]
    for turn, change in enumerate(changes):
        change()
        overwrite(keys, asked := [20, 25 - turn % 2, 4000])
        graph.replay()
        replayed = lists_of(*results)
        eager = *index.find(asked), index.contains(asked), *index.lower_bound(asked)
        assert replayed == lists_of(*eager)
    assert replayed[0] == [0, 0, 1]


def test_what_replayed_erases_change_is_seen_by_every_call(dev, tmp_path):
    index, keys = half_compacted(dev, np.arange(10), capacity=10), dev.zeros(2, "int64")
    with capturing(dev) as graph:
        erased = index.erase(keys)
    assert len(index) == 10
    for first in (0, 2, 4):
        overwrite(keys, [first, first + 1])
        graph.replay()
        assert len(index) == 8 - first
        assert lists_of(erased) == [[True, True]]
        compact(index)
    overwrite(keys, [6, 0])
    graph.replay()
    index.save(tmp_path / "list")
    assert items(ws.SkipList.load(tmp_path / "list", device=dev)) == [(7, 7), (8, 8), (9, 9)]
    assert_valid(index)


def test_the_last_replay_is_seen_after_its_graph_has_gone(dev):
    index = ws.SkipList(capacity=8, device=dev)
    swap = capture_swap(dev, index, 4)
    assert len(index) == 0
    swap(range(4))
    del swap
    wait_until(dev, lambda: not state_of(index).is_captured)
    index.insert([100], 1)
    assert len(index) == 5
    assert_valid(index)


def test_a_replayed_kernel_changes_the_list_wherever_it_has_moved(dev):
    index = ws.SkipList(capacity=8, device=dev)
    swap, model = capture_swap(dev, index, 4), {}
    for turn, size in enumerate([3, 2000, 0, 700, 700]):
        batch = 10_000 * (turn + 1) + np.arange(size)
        index.insert(batch, 1)
        swap(new := 4 * turn + np.arange(4), 4 * turn - 4 if turn else ABSENT)
        model |= dict.fromkeys(batch.tolist(), 1) | {key: key for key in new.tolist()}
        model.pop(4 * turn - 4, None)
        assert items(index) == sorted(model.items())
        assert_valid(index)
        index.reserve(len(model) + 4)


@pytest.mark.parametrize("call", [len, lambda x: x.capacity, lambda x: x.erase([ABSENT])])
def test_a_call_between_replays_gives_back_the_room_of_erased_keys(dev, call):
    index = half_compacted(dev, np.arange(32), capacity=64)
    swap = capture_swap(dev, index, 32)
    for turn in range(40):  # through more nodes than the pool has
        swap(32 * turn + 32 + np.arange(32), 32 * turn + np.arange(32))
        call(index)
    assert (len(index), index.capacity) == (32, 64)


def test_a_replay_that_finds_no_room_raises_and_works_after_reserve(dev):
    index = ws.SkipList(capacity=6, device=dev)
    swap = capture_swap(dev, index, 4)
    swap(range(4))
    swap(range(4, 8))
    with pytest.raises(ws.CapacityError, match="capacity of 6 keys"):
        len(index)
    assert len(index) == 6
    index.reserve(8)
    swap(range(4, 8))
    assert items(index) == [(key, key) for key in range(8)]


def test_a_capture_after_a_warm_up_has_the_room_that_is_left(dev):
    index = half_compacted(dev, np.arange(4), capacity=4)
    index.erase(np.arange(4))
    capture_swap(dev, index, 4)(range(10, 14))
    assert lists_of(index.range()[0]) == [[10, 11, 12, 13]]


def test_a_kernel_that_is_captured_after_a_lookup_has_the_room_that_is_left(dev):
    index, kernel = half_compacted(dev, np.arange(4), capacity=4), dev.compile(SWAP, "k")
    keys = dev.asarray(np.arange(10, 14, dtype="uint64"))
    index.erase(np.arange(4))
    with capturing(dev) as graph:
        found = index.contains(keys)
        kernel.launch(1, 4, index, keys, keys)
    graph.replay()
    assert (lists_of(found), len(index)) == ([[False] * 4], 4)


def test_a_python_kernel_is_replayed(dev):
    cuda = pytest.importorskip("numba.cuda")

    @ws.jit
    def count(index, keys):
        key = keys[cuda.threadIdx.x]
        index.assign(key, index.find(key)[1] + 1 if key in index else 1)

    index = ws.SkipList(key="int64", value="int64", capacity=4, device=dev)
    keys = dev.asarray(np.array([1, 2]))
    count.launch(1, 2, index, keys)
    with capturing(dev) as graph:
        count.launch(1, 2, index, keys)
    for given in ([2, 3], [3, 2]):
        overwrite(keys, given)
        graph.replay()
        compact(index)
    assert items(index) == [(1, 1), (2, 3), (3, 2)]


@pytest.mark.parametrize("call", ["contains", "erase"])
@pytest.mark.parametrize(
    ("key", "given", "bad", "message"),
    [
        ("uint64", "int64", -1, "key -1 does not fit uint64"),
        ("int32", "uint64", 2**32 + 1, "key 4294967297 does not fit int32"),
        ("float32", "float32", np.nan, "NaN for a key"),
    ],
)
def test_a_bad_key_in_a_replay_reaches_python(dev, call, key, given, bad, message):
    index, keys = half_compacted(dev, [0, 1, 2], capacity=3, key=key), dev.zeros(2, given)
    with capturing(dev) as graph:
        found = getattr(index, call)(keys)
    overwrite(keys, [2, bad])
    graph.replay()
    with pytest.raises(ws.KernelError, match=message):
        found.numpy()
    assert len(index) == 3
    overwrite(keys, [2, 5])
    graph.replay()
    assert lists_of(found) == [[True, False]]


def test_calls_that_cannot_be_captured_leave_the_capture_and_the_list_alone(dev, tmp_path):
    index, keys = half_compacted(dev, [1, 2], capacity=2), dev.asarray(np.array([2, 3], "uint64"))
    floats = ws.SkipList(key="float32", device=dev)
    index.save(tmp_path / "list")
    calls = [
        lambda: index.insert(keys, keys),
        lambda: index.assign(keys, keys),
        lambda: index.apply(keys, keys, keys),
        lambda: index.reserve(100),
        lambda: index.save(tmp_path / "other"),
        lambda: index.capacity,
        lambda: index.find([1]),
        lambda: index.erase([1]),
        lambda: floats.find(keys),
        lambda: len(index),
        lambda: 1 in index,
        lambda: ws.SkipList(device=dev),
        lambda: ws.SkipList.load(tmp_path / "list", device=dev),
        index.range,
    ]
    with capturing(dev) as graph:
        for call in calls:
            with pytest.raises(ws.DeviceError, match="cannot be captured in a CUDA graph"):
                call()
        found = index.contains(keys)
    graph.replay()
    assert lists_of(found) == [[True, False]]
    assert (items(index), index.capacity) == ([(1, 1), (2, 2)], 2)
    assert not (tmp_path / "other").exists()


def test_a_graph_keeps_a_dropped_list_and_none_of_its_old_runs(dev):
    index, keys = half_compacted(dev, [1, 2], capacity=2), dev.asarray(np.array([2, 3], "uint64"))
    with capturing(dev) as graph:
        found = index.contains(keys)
    old_run, state = weakref.ref(state_of(index)._parts.run), weakref.ref(state_of(index))
    compact(index)
    del index
    wait_until(dev, lambda: not old_run())
    graph.replay()
    assert lists_of(found) == [[True, False]]
    del graph
    wait_until(dev, lambda: not state())


def test_ctrl_c_while_the_graphs_are_updated_leaves_them_with_the_new_view(dev, monkeypatch):
    index = ws.SkipList(capacity=4, device=dev)
    swap, state = capture_swap(dev, index, 4), state_of(index)

    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(state, "update_graphs", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compact(index)
    swap(range(4))
    assert len(index) == 4


def test_a_list_within_a_parent_tells_it_when_its_view_has_changed(dev):
    index = list_within(Resource(dev))
    state, views = state_of(index), set()
    for turn, size in enumerate([5, 5, 2000, 600, 600, 600]):
        index.assign(10_000 * turn + np.arange(size), 1)
        index.erase([10_000 * turn])
        with state.lock:
            lease = state.lease(state.runtime.begin_call(), changes=False)
        views.add((state.view_version, lease.view))
    assert 1 < len(views) == len(dict(views)) < 6
