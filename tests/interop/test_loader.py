"""warpstore.interop.Loader."""

import itertools
import json
import os

import numpy as np
import pytest
from blocking import blocked
from cuda_graphs import capturing

import warpstore as ws

torch = pytest.importorskip("torch")

from warpstore.interop import Loader, prefetcher  # noqa: E402


@pytest.fixture
def opened(cache, tmp_path):
    numbers = itertools.count()

    def opened(data, **options):
        np.save(path := tmp_path / f"{next(numbers)}.npy", data)
        return cache.open(path, **options)

    return opened


@pytest.fixture
def ids(opened):
    return opened(np.arange(23))


def listed(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return list(itertools.chain(*listed(batches)))


def test_batches_that_are_kept_hold_each_row_once_beside_its_label(dev, opened, monkeypatch):
    monkeypatch.setattr(prefetcher, "_SAMPLES_AT_ONCE", 40)
    data = np.random.default_rng(0).random((101, 3, 11), "f4")
    loader = Loader([opened(data), opened(np.arange(101))], 16)
    batches = list(loader)
    assert [len(labels) for _, labels in batches] == [16] * 6 + [5]
    assert len(loader) == 7
    rows, labels = (torch.cat(each) for each in zip(*batches, strict=True))
    assert str(rows.device) == dev.name
    assert labels.tolist() != sorted(labels.tolist()) == list(range(101))
    assert np.array_equal(rows.cpu(), data[labels.cpu()])


def test_the_batches_of_a_stored_state_never_change(ids):
    state = {"version": 1, "epoch": 2, "batch": 1, "samples": 23, "batch_size": 4, "window": None}
    state |= {"stride": 1, "shuffle": True, "seed": 5, "drop_last": False, "world_size": 2}
    loader = Loader(ids, 4, seed=5, rank=1, world_size=2)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert listed(loader) == [[10, 7, 2, 20], [5, 19, 17]]


@pytest.mark.parametrize(
    ("shape", "window", "stride"),
    [(5000, 129, 128), (70, 9, 1), (5000, 1001, None), (5000, 3, 700), (9, 9, 4), ((90, 3), 7, 5)],
)
def test_windows(opened, shape, window, stride):
    data = np.arange(np.prod(shape), dtype="uint16").reshape(shape)
    starts = range(0, len(data) - window + 1, stride or window)
    expected = [data[start : start + window].tolist() for start in starts]
    tokens = opened(data)
    assert flat(Loader(tokens, 16, window=window, stride=stride, shuffle=False)) == expected
    assert sorted(flat(Loader(tokens, 16, window=window, stride=stride))) == expected


def test_a_window_is_one_run_and_billions_of_them_take_no_memory(dev, path):
    with path.open("wb") as file:
        file.truncate(2 * 5_000_000_000)
    with ws.Cache("4MiB", page_size="512KiB", device=dev) as cache:
        loader = Loader(cache.open(path, dtype="uint16"), 64, window=1024, stride=1)
        assert len(loader) == -(-(5_000_000_000 - 1023) // 64)
        loader.load_state_dict(loader.state_dict() | {"batch": len(loader) - 1})
        assert [(each.shape, each.dtype) for each in loader] == [((1, 1024), torch.uint16)]
        assert cache.stats().hits + cache.stats().misses <= 2


@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "float8_e4m3fn", "complex64"])
def test_dtypes(cache, path, dtype):
    x = cache.create(path, (3, 2), dtype)
    x[1] = 1
    (batch,) = Loader(x, 5, shuffle=False)
    assert batch.dtype == getattr(torch, dtype)
    assert batch.tolist() == [[0, 0], [1, 1], [0, 0]]


def test_each_loop_is_a_new_epoch_unless_one_is_set(ids):
    loader = Loader(ids, 8)
    epochs = [flat(loader) for _ in range(3)]
    assert loader.epoch == 3
    assert len({*map(tuple, epochs), tuple(flat(Loader(ids, 8, seed=1)))}) == 4
    loader.set_epoch(0)
    assert next(left := iter(loader)).tolist() == epochs[0][:8]
    assert flat(loader) == epochs[1]
    assert flat(left) == epochs[0][8:]
    assert next(iter(loader)).tolist() == epochs[2][:8]
    loader.set_epoch(2)
    assert flat(loader) == epochs[2]


@pytest.mark.parametrize("sets_epochs", [False, True])
def test_it_resumes_from_anywhere(ids, sets_epochs):
    def run(loader):
        for epoch in range(loader.epoch, 2):
            if sets_epochs:
                loader.set_epoch(epoch)
            for batch in loader:
                yield batch.tolist(), json.dumps(loader.state_dict())
            yield None, json.dumps(loader.state_dict())

    whole = list(run(Loader(ids, 8)))
    assert len(whole) == 8
    for done, (_, state) in enumerate(whole, 1):
        loader = Loader(ids, 8)
        loader.load_state_dict(json.loads(state))
        assert list(run(loader)) == whole[done:]


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [3, 2]), (True, [3])])
def test_ranks_share_an_epoch_evenly(ids, drop_last, sizes):
    loaders = [Loader(ids, 3, drop_last=drop_last, rank=rank, world_size=4) for rank in range(4)]
    shards = list(map(listed, loaders))
    assert [list(map(len, shard)) for shard in shards] == [sizes] * 4
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    whole = flat(Loader(ids, 23))[: 4 * sum(sizes)]
    assert [list(itertools.chain(*shard)) for shard in shards] == [whole[r::4] for r in range(4)]


def test_a_state_that_does_not_fit_is_refused(ids, opened):
    loader = Loader(ids, 4)
    state = loader.state_dict()
    for wrong, message in [
        (Loader(opened(np.arange(9)), 4).state_dict(), "samples=9, and this loader 23"),
        (Loader(ids, 5).state_dict(), "batch_size=5"),
        (Loader(ids, 4, seed=1).state_dict(), "seed=1"),
        (Loader(ids, 4, rank=0, world_size=2).state_dict(), "world_size=2"),
        ({"version": 2}, "version 2"),
        ({"weight": 1}, "not a loader's state"),
        (state | {"batch": 7}, "batch is at most 6"),
        (state | {"epoch": -1}, "epoch is at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(wrong)
    with pytest.raises(TypeError, match="dict"):
        loader.load_state_dict(None)
    assert loader.state_dict() == state


def test_bad_arguments(ids, opened):
    for arrays, options, error, message in [
        (np.arange(5), {}, TypeError, "Arrays from a Cache, not ndarray"),
        ([ids, "y.npy"], {}, TypeError, "not str"),
        ([], {}, ValueError, "at least one"),
        ([ids, opened(np.arange(5))], {}, ValueError, "differ in length"),
        (opened(np.float32(1)), {}, ValueError, "no axes"),
        (opened(np.zeros(5, "i4,f4")), {}, TypeError, "a tensor cannot hold"),
        (ids, {"batch_size": 0}, ValueError, "batch_size is at least 1"),
        (ids, {"batch_size": 2.0}, TypeError, "batch_size is an integer"),
        (ids, {"batch_size": 24, "drop_last": True}, ValueError, "23 rows, too few"),
        (ids, {"window": 24}, ValueError, "0 windows"),
        (ids, {"stride": 2}, ValueError, "needs window"),
        (ids, {"window": 2, "stride": 0}, ValueError, "stride is at least 1"),
        (ids, {"seed": -1}, ValueError, "seed is at least 0"),
        (ids, {"rank": 1}, ValueError, "both"),
        (ids, {"rank": 2, "world_size": 2}, ValueError, "rank is at most 1"),
        (ids, {"rank": 0, "world_size": 24}, ValueError, "too few"),
    ]:
        with pytest.raises(error, match=message):
            Loader(arrays, **{"batch_size": 4} | options)
    loader = Loader(ids, 4)
    ids.close()
    with pytest.raises(ValueError, match="closed"):
        next(iter(loader))


@pytest.fixture
def cut_at(cache, path):
    """A loader of a row a batch, whose file loses the rows from `row` on until it is restored."""
    data = np.arange(1, 6 * 1024 + 1, dtype="i4").reshape(6, -1)

    def cut_at(row):
        np.save(path, data)
        whole, loader = path.read_bytes(), Loader(cache.open(path), 1, shuffle=False)
        os.truncate(path, 128 + row * 4096)
        return loader, data, lambda: path.write_bytes(whole)

    return cut_at


@pytest.mark.parametrize("row", [0, 3, 5])
def test_a_failed_read_is_raised_before_the_last_batch(cut_at, row):
    with pytest.raises(ws.StorageError, match="cut short"):
        list(itertools.islice(cut_at(row)[0], 6))


def test_no_state_is_given_after_a_failed_read(cut_at, dev):
    loader = cut_at(3)[0]
    with pytest.raises(ws.StorageError, match="cut short"):
        list(itertools.islice(loader, 4)), loader.state_dict()


def test_a_batch_is_fetched_again_if_another_call_took_its_error(cut_at, dev, monkeypatch):
    loader, data, restore = cut_at(1)
    batches = iter(loader)
    with monkeypatch.context() as patch:
        patch.setattr(dev._runtime.errors, "poll", lambda: None)  # as if it were still running
        first = next(batches)
    with pytest.raises(ws.StorageError, match="cut short"):
        dev.synchronize()
    restore()
    assert flat([first, *batches]) == data.tolist()


@pytest.mark.parametrize("delivered", [1, 2], ids=["middle", "last"])
def test_a_capture_is_refused_and_stays_valid(dev, ids, delivered):
    loader, indices = Loader(ids, 8), dev.asarray(np.arange(2))
    batches = iter(loader)
    list(itertools.islice(batches, delivered)), ids[indices].numpy()
    with capturing(dev) as graph:
        for call in (loader.state_dict, batches.__next__):
            with pytest.raises(ws.DeviceError, match="cannot be captured"):
                call()
        rows = ids[indices]
    graph.replay()
    assert rows.numpy().tolist() == [0, 1]


def test_the_state_waits_for_the_newest_of_two_loops(ids, monkeypatch):
    loader, fetches, waited = Loader(ids, 4), [], []
    fetcher, start = loader._prefetcher, loader._prefetcher.start
    monkeypatch.setattr(fetcher, "start", lambda *a: fetches.append(start(*a)) or fetches[-1])
    next(left := iter(loader)), next(iter(loader)), next(left)
    monkeypatch.setattr(fetcher, "_wait_and_raise_errors", waited.append)
    loader.state_dict()
    assert [each.sequence for each in waited] == [fetches[2].sequence]


@pytest.fixture
def on_gpu(dev, path):
    """A loader of 64 batches of 1 MiB, and the sum of each."""
    if dev.name == "cpu":
        pytest.skip("needs a GPU")
    np.save(path, np.random.default_rng(0).integers(0, 2**40, (64 * 256, 512)))
    with ws.Cache("8MiB", device=dev) as cache:
        loader = Loader(cache.open(path), 256)
        sums = [batch.sum().item() for batch in loader]
        loader.set_epoch(0)
        yield loader, cache, sums


@pytest.mark.no_memcheck("a stream must stay busy for longer than the calls take")
def test_the_host_runs_ahead_in_the_same_memory_and_no_batch_is_overwritten(dev, on_gpu):
    loader, _, expected = on_gpu
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert [batch.sum().item() for batch in loader] == expected  # so that memory is at hand
        loader.set_epoch(0)
        batches, sums, addresses = iter(loader), [], set()
        with blocked(dev, stream):
            for batch in itertools.islice(batches, 20):
                sums.append(batch.sum())
                addresses.add(batch.data_ptr())
        sums += [batch.sum() for batch in batches]
        assert torch.stack(sums).tolist() == expected
    assert len(addresses) <= 8


@pytest.mark.no_memcheck("a stream must stay busy for longer than the calls take")
def test_the_next_batch_is_fetched_during_the_step(dev, on_gpu):
    loader, cache, _ = on_gpu
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        cache.stats(reset=True)
        next(iter(loader))
        with blocked(dev, stream):
            cache._page_cache.wait_for_launches()
    assert cache.stats().hits + cache.stats().misses == 2 * 256


def test_the_consumer_may_change_streams(on_gpu):
    loader, _, expected = on_gpu
    batches, sums = iter(loader), []
    for stream, _ in zip(itertools.cycle([torch.cuda.Stream() for _ in range(3)]), expected):
        with torch.cuda.stream(stream):
            batch = next(batches)
            torch.cuda._sleep(2_000_000 * (len(sums) % 2))
            sums.append(batch.sum())
    torch.cuda.synchronize()
    assert torch.stack(sums).tolist() == expected
