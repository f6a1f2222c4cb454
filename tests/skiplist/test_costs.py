"""What small calls ask of the device, and the bounds that let them skip their waits."""

import collections

import numpy as np
import pytest
from lists import Call, assert_valid, items, play, script, start

import warpstore as ws
from warpstore.runtime import observer
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.observer import Action
from warpstore.skiplist import batches, state
from warpstore.skiplist.skiplist import state_of


class Counter(observer.Observer):
    def __init__(self):
        self.counts = collections.Counter()

    def observe(self, operation):
        self.counts[operation.action] += 1


def operations(call, *args):
    observer.installed.append(counter := Counter())
    try:
        call(*args)
    finally:
        observer.installed.remove(counter)
    return counter.counts


def one_launch(allocations):
    return collections.Counter({Action.LAUNCH: 1, Action.RECORD: 1, Action.ALLOCATE: allocations})


@pytest.fixture
def index(dev):
    index = ws.SkipList(device=dev)
    index.insert(np.arange(2000), 1)
    dev.synchronize()
    return index


def test_a_small_call_is_one_launch_with_no_wait(dev, index):
    keys = dev.asarray(np.arange(1950, 2050, dtype="uint64"))
    narrow = dev.asarray(np.arange(100, dtype="uint16"))
    for _ in range(2):
        assert operations(index.assign, keys, keys) == one_launch(0)
        assert operations(index.find, keys) == one_launch(2)
        assert operations(index.erase, keys) == one_launch(1)
        assert operations(index.lower_bound, narrow) == one_launch(3)
        assert len(index) == 1950


def test_a_small_batch_that_must_recount_needs_no_second_kernel(dev, index):
    """Loading one, some steps into a job, would wait for every stream."""
    keys = dev.asarray(np.arange(256, dtype="uint64"))
    seen = [operations(index.assign, keys, keys) for _ in range(12)]
    assert any(each[Action.COPY] for each in seen)
    assert [each[Action.LAUNCH] for each in seen] == [1] * 12


def test_a_lookup_that_checks_its_keys_is_one_launch_and_one_wait(dev, index):
    keys = dev.asarray(np.arange(100))
    index.contains(keys)
    waiting = collections.Counter({Action.HOST_WAIT: 1})
    assert operations(index.contains, keys) == one_launch(1) + waiting


def test_repeated_calls_skip_the_full_checks_and_still_compact(dev, index, monkeypatch):
    monkeypatch.setattr(dev._runtime.backend, "is_emulated", False)  # only a GPU repeats launches
    checked, launch = [], PreparedLaunch.launch
    monkeypatch.setattr(PreparedLaunch, "launch", lambda *args: checked.append(1) or launch(*args))
    version, is_quick = state_of(index).view_version, []
    for turn in range(26):
        keys = dev.asarray(np.arange(50, dtype="uint64") + 5000 + 50 * turn)
        checked.clear()
        index.assign(keys, keys)
        (values, _), erased = index.find(keys), index.erase(keys)
        is_quick.append(not checked)
        assert np.array_equal(values, keys)
        assert erased.numpy().all()
    assert sum(is_quick) >= 16
    assert (state_of(index).view_version, len(index)) == (version + 1, 2000)


def test_small_batches_alone_lead_to_compactions(dev, index):
    for turn in range(12):
        index.assign(10_000 + 300 * turn + np.arange(300), 2)
        index.erase(100 * turn + np.arange(100))
    assert state_of(index)._parts.run.count > 2000
    assert len(index) == 2000 + 12 * 200
    assert_valid(index)


def test_the_capacity_grows_with_a_batch_that_is_erased_at_once(dev):
    index = ws.SkipList(device=dev)
    index.insert(np.arange(80), 1)
    index.erase(np.arange(80))
    assert index.capacity == 90


def test_a_small_batch_leaves_a_kernel_no_more_room_than_the_capacity(dev):
    index = ws.SkipList(capacity=4, device=dev)
    index.insert(np.zeros(500, int), 1)
    with pytest.raises(ws.CapacityError):
        play(index, Call.INSERT, np.arange(5))
    index.insert([10, 11], 1)
    assert len(index) == 6
    assert_valid(index)


@pytest.mark.parametrize("count", [255, 257, batches._MOST_IN_ONE_LAUNCH, 2049])
def test_equal_keys_in_different_blocks_have_one_winner(dev, monkeypatch, count):
    monkeypatch.setattr(state, "_FEWEST_CHANGES", 5000)
    keys, index = np.random.default_rng(0).integers(0, 600, count), ws.SkipList(device=dev)
    distinct, firsts = np.unique(keys, return_index=True)
    assert np.array_equal(np.flatnonzero(index.insert(keys, np.arange(count))), np.sort(firsts))
    assert items(index) == list(zip(distinct, firsts, strict=True))
    index.assign(keys, np.arange(count))
    assert dict(items(index)) == dict(zip(keys.tolist(), range(count), strict=True))
    assert state_of(index).view_version == 0


def test_batches_and_kernels_on_two_streams_take_nodes_in_turn(dev):
    if dev.name == "cpu":
        pytest.skip("streams overlap only on a GPU")
    torch = pytest.importorskip("torch")
    index, slow = ws.SkipList(capacity=10, device=dev), torch.cuda.Stream()
    keys = [dev.asarray(np.arange(100 * n, 100 * n + 100, dtype="uint64")) for n in range(3)]
    with torch.cuda.stream(slow):
        torch.cuda._sleep(50_000_000)
        index.assign(keys[0], keys[0])
        index.assign(keys[1], keys[1])
    played = start(index, script(Call.INSERT, np.arange(190, 220)))
    assert played.numpy()["ok"].sum() == 20
    with torch.cuda.stream(slow):
        torch.cuda._sleep(50_000_000)
        index.erase(keys[2])
    assert index.insert(keys[2], keys[2]).numpy().all()
    assert len(index) == 300
    assert_valid(index)
