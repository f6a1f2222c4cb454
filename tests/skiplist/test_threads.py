"""A list's lock and errors, as other threads meet them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lists import Call, assert_valid, half_compacted, items, script, start

import warpstore as ws
from warpstore.io import datafile
from warpstore.runtime.queue import queue_for


@pytest.fixture
def other():
    with ThreadPoolExecutor(1) as pool:
        yield lambda call, *args: pool.submit(call, *args).result(60)


def overflow_quietly(index):
    """Insert too many keys, and let the kernel end with no call that would raise."""
    start(index, script(Call.INSERT, np.arange(100, 110)))
    queue_for(index._device).runtime.backend.synchronize()


def test_a_list_can_be_changed_while_it_is_being_saved(dev, tmp_path, monkeypatch, other):
    index, sync = half_compacted(dev, [1, 2], capacity=2), datafile.sync

    def slow_sync(*args, **options):
        other(index.insert, [3], 3)
        sync(*args, **options)

    monkeypatch.setattr(datafile, "sync", slow_sync)
    index.save(tmp_path / "list")
    assert items(ws.SkipList.load(tmp_path / "list", device=dev)) == [(1, 1), (2, 2)]
    assert len(index) == 3


def test_a_full_list_does_not_disturb_another_threads_list(dev, other):
    full, index = ws.SkipList(capacity=1, device=dev), half_compacted(dev, [1, 2], capacity=2)
    other(overflow_quietly, full)
    index.assign([3], 3)
    index.erase([1])
    index.insert(np.full(2000, 4), 4)
    assert items(index) == [(2, 2), (3, 3), (4, 4)]
    with pytest.raises(ws.CapacityError):
        other(dev.synchronize)


@pytest.mark.parametrize(
    "call", [len, lambda x: x.contains([1]), lambda x: x.erase([1]), lambda x: x.assign([1], 5)]
)
def test_a_call_on_a_list_that_another_thread_filled_raises_and_changes_nothing(dev, other, call):
    index = half_compacted(dev, [1, 2], capacity=3)
    other(overflow_quietly, index)
    with pytest.raises(ws.CapacityError):
        call(index)
    assert items(index, None, 100) == [(1, 1), (2, 2)]
    assert_valid(index)
    with pytest.raises(ws.CapacityError):
        other(dev.synchronize)


def test_a_bad_key_raises_only_in_the_call_that_gave_it(dev):
    index = half_compacted(dev, [1, 2], capacity=2)
    good, bad = dev.asarray(np.array([1, 3])), dev.asarray(np.array([1, -1]))

    def look_up(keys):
        try:
            return index.contains(keys).numpy().tolist()
        except ValueError:
            return None

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(look_up, [good, bad] * 30)) == [[True, False], None] * 30
