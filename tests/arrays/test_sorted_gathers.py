"""Gathers that read pinned rows in order of address: their launches, order and memory."""

import time
import types

import numpy as np
import pytest
from blocking import blocked
from cuda_graphs import capturing
from support import same_bytes, saved

import warpstore as ws
from warpstore.arrays import gather_plan, miss_list
from warpstore.arrays.array import handle_of
from warpstore.arrays.hit_streak import SIGNAL_PERIOD_SECONDS, HitStreak
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.queue import Queue, queue_for

pytestmark = pytest.mark.usefixtures("zero_copy")

SHAPE = 8192, 128
ROWS = np.random.default_rng(0).permutation(SHAPE[0])
FEW, MANY = ROWS[:60], ROWS[:300]  # on either side of LEAST_LISTED_ROWS


@pytest.fixture
def data(path):
    return saved(path, SHAPE)


@pytest.fixture
def x(dev, path, data):
    with ws.Cache("1MiB", device=dev) as cache:
        yield cache.open(path)


@pytest.fixture
def lists(monkeypatch):
    """The memory of each miss list so far, kept alive as if its launches were still queued."""
    used, release = [], miss_list.release

    def keep(queue, scratch):
        used.append(scratch)
        release(queue, scratch)

    monkeypatch.setattr(miss_list, "release", keep)
    monkeypatch.setattr(miss_list, "_reusable", type(miss_list._reusable)())
    return used


def test_a_few_rows_are_sorted_with_no_list(x, data, lists, monkeypatch):
    prepared, prepare = [], Queue.prepare
    monkeypatch.setattr(
        Queue, "prepare", lambda *its, **more: prepared.append(its[1]) or prepare(*its, **more)
    )
    assert same_bytes(x[FEW], data[FEW])
    assert [each for each in prepared if "gather" in each] == ["arrays/gather_sorted.gather"]
    assert x.stats().bytes_zero_copy == data[FEW].nbytes
    assert not lists


@pytest.mark.parametrize("change", ["a writer", "no pinning"])
def test_a_graph_of_a_sorted_gather_outlasts_what_it_was_planned_for(dev, path, x, data, change):
    indices, out = dev.asarray(FEW), dev.zeros((len(FEW), SHAPE[1]), data.dtype)
    x[dev.asarray(FEW + 1)]
    with capturing(dev) as graph:
        x.take(indices, out=out)
    if change == "a writer":
        writer = x._cache.open(path, mode="r+")
        writer[FEW[::2]] = data[FEW[::2]] = 7
    else:
        handle_of(x).paged.zero_copy.stop()
    dev.synchronize()
    graph.replay()
    dev.synchronize()
    assert same_bytes(out, data[FEW])


def test_a_list_is_put_in_order_of_address(dev, x, data, lists):
    x[MANY]
    layout = miss_list.MissList(len(MANY), data.nbytes, data[0].nbytes)
    misses, order = np.empty((len(MANY), 2), np.uint64), np.empty(len(MANY), np.uint32)
    for array, start in zip((misses, order), layout._starts[3:], strict=False):
        queue_for(dev).copy_out(array, lists[0].memory.address + start)
    offsets = misses[order, 0]
    assert sorted(offsets) == sorted(MANY * data[0].nbytes)
    assert (np.diff(offsets.astype(np.int64) >> miss_list._bucket_shift(data.nbytes)) >= 0).all()


def test_a_list_is_reused_unless_it_is_too_small(x, data, lists):
    for rows in (MANY, ROWS[300:500], ROWS[500:1500], MANY):
        assert same_bytes(x[rows], data[rows])
    assert [lists.index(each) for each in lists] == [0, 0, 2, 2]


def test_a_list_that_is_being_freed_is_not_reused(dev, monkeypatch):
    """Another thread may gather while a finalizer runs."""
    queue, layout, found = queue_for(dev), miss_list.MissList(100, 1 << 20, 0), []

    class Memory:
        nbytes = 1 << 30

        def __del__(self):
            found.append(type(layout.allocate(queue).memory))

    with monkeypatch.context() as patch:
        patch.setattr(miss_list, "_reusable", type(miss_list._reusable)())
        patch.setattr(Queue, "allocate", lambda *_: Memory())
        scratch = layout.allocate(queue)
    miss_list.release(queue, scratch)
    del scratch
    assert found == [type(queue.allocate(1))]


def test_a_gather_between_the_launches_of_another_has_its_own_list(x, data, lists, monkeypatch):
    """As from a signal handler."""
    x[ROWS[1000:1300]]
    run, waiting = Queue.run, [ROWS[300:600]]

    def interrupt(queue, name, *arguments, **options):
        if "miss_list" in name and waiting:
            rows = waiting.pop()
            assert same_bytes(x[rows], data[rows])
        run(queue, name, *arguments, **options)

    monkeypatch.setattr(Queue, "run", interrupt)
    assert same_bytes(x[MANY], data[MANY])
    assert [lists.index(each) for each in lists] == [0, 1, 0]


def test_a_graph_shares_its_list_with_no_other_gather(dev, x, data, lists):
    indices, out = dev.asarray(MANY), dev.zeros((len(MANY), SHAPE[1]), data.dtype)
    x[indices]
    with capturing(dev) as graph:
        x.take(indices, out=out)
        x.take(indices, out=out)
    graph.replay()
    assert same_bytes(x[indices], data[MANY])
    assert same_bytes(out, data[MANY])
    assert [lists.index(each) for each in lists] == [0, 1, 2, 0]


def test_gathers_that_wait_on_a_stream_hold_one_list(gpu, path, data, monkeypatch):
    torch = pytest.importorskip("torch")
    addresses, release, stream = set(), miss_list.release, torch.cuda.Stream()
    with ws.Cache("1MiB", device=gpu) as cache, torch.cuda.stream(stream):
        x, batches = cache.open(path), torch.tensor(ROWS[:3000], device="cuda").view(10, -1)
        x[batches[0]]
        gpu.synchronize()
        monkeypatch.setattr(
            miss_list, "release", lambda *its: addresses.add(its[1].memory.address) or release(*its)
        )
        with blocked(gpu, stream):
            results = [x[each] for each in batches]
        assert len(addresses) == 1
        for rows, found in zip(batches, results, strict=True):
            assert same_bytes(found, data[rows.cpu()])


def test_cached_batches_take_one_launch_until_one_misses(gpu, path, data, monkeypatch):
    launches, submit = [], PreparedLaunch._submit
    monkeypatch.setattr(
        PreparedLaunch, "_submit", lambda *its: launches.append(None) or submit(*its)
    )

    def launches_for(rows):
        indices = gpu.asarray(rows)
        launches.clear()
        assert same_bytes(x[indices], data[rows])
        return len(launches)

    with ws.Cache("1MiB", device=gpu) as cache:
        x, hot = cache.open(path), np.arange(gather_plan.LEAST_LISTED_ROWS)
        x[: len(hot)].numpy()
        deadline = time.monotonic() + 20
        while launches_for(hot) > 1:
            assert time.monotonic() < deadline
        assert launches_for(MANY) == 1
        assert launches_for(hot) == 4


def test_a_streak_needs_a_gather_that_has_ended_with_no_miss():
    state = types.SimpleNamespace(last_miss=10.0, is_done=False)
    streak, event = (
        HitStreak(lambda: state.last_miss),
        types.SimpleNamespace(done=lambda: state.is_done),
    )
    assert not streak.is_on()
    streak.note(11.0, event)
    assert not streak.is_on()
    state.is_done = True
    assert streak.is_on()
    state.last_miss = 12.0
    assert not streak.is_on()
    streak.note(12.0 + SIGNAL_PERIOD_SECONDS / 2, event)  # its own misses would not be told
    assert not streak.is_on()
    streak.note(13.0, event)
    assert streak.is_on()
