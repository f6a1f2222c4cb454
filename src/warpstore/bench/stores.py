"""The store, beside the disk and the key-value stores that people use today."""

import contextlib
import functools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.bench import host_io, timing
from warpstore.bench.host_streams import STREAMS, Stream, remove
from warpstore.bench.rows import BLOCK_THREADS, WORD
from warpstore.bench.store_peers import PEERS, Peer
from warpstore.bench.timing import Cost, Figure, interleaved, require, seconds_of, shortlist, timed
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import own_kernel
from warpstore.store.store import Store

LARGEST_ROW = 512

SOURCE = Path(__file__).with_suffix(".cu")
_BATCHES = 16
_WARMING_PASSES = 2  # of overwriting, after which the folder is at its bound
_FEWEST_CACHE_BYTES = 32 << 10
_SCATTER = np.uint64(0x9E3779B97F4A7C15)

Numbers = NDArray[np.intp]


class _Plan(NamedTuple):
    row_bytes: int
    loads: int  # an odd number, so that the store's is the last
    peer_batches: int
    times_the_peer: float | None  # the bar for a put


_PLANS = _Plan(64, 3, _BATCHES, 20), _Plan(LARGEST_ROW, 1, _BATCHES // 8, None)


class _Load:
    """Numbered keys, and the version of the row that each should have."""

    def __init__(self, device: Device, folder: Path, count: int, row_bytes: int) -> None:
        self.device, self.path, self.count, self.row_bytes = (
            device,
            folder / "store",
            count,
            row_bytes,
        )
        self.batch_size, self.words = count // _BATCHES, row_bytes // WORD.itemsize
        self.cache = max(count * row_bytes // 8, _FEWEST_CACHE_BYTES)
        self.versions, self._random = np.zeros(count, WORD), np.random.default_rng(0)
        mixed = np.arange(count, dtype=np.uint64) * _SCATTER  # each step keeps them distinct
        self.keys = (mixed ^ mixed >> np.uint64(29)) * _SCATTER
        self.batches = np.split(np.arange(count), _BATCHES)

    def sample(self, below: int) -> Numbers:
        return self._random.choice(below, self.batch_size, replace=False)

    def make(self, numbers: Numbers) -> tuple[Buffer, Buffer]:
        keys, rows = self._keys(numbers), self.device.empty((len(numbers), self.words), WORD)
        self._launch("fill", numbers, keys, rows)
        return keys, rows

    def check(self, numbers: Numbers, rows: object) -> None:
        wrong = self.device.zeros(1, WORD)
        self._launch("count_wrong", numbers, self._keys(numbers), self.device.asarray(rows), wrong)
        require(not wrong.numpy()[0], "a row of a store")

    def put(self, store: Store, numbers: Numbers) -> float:
        return timed(functools.partial(store.put, *self.make(numbers)), self.device.synchronize)

    def get(self, store: Store, numbers: Numbers) -> float:
        keys = self._keys(numbers)
        results: list[Buffer] = []
        seconds = timed(lambda: results.extend(store.get(keys)), self.device.synchronize)
        require(results[1].numpy().all(), "a key of a store is missing")
        self.check(numbers, results[0])
        return seconds

    def fill(self, batches: int = _BATCHES) -> float:
        _remove_folder(self.path)
        with Store.create(
            self.path, dtype=WORD, shape=self.words, cache=self.cache, device=self.device
        ) as store:
            return sum(self.put(store, each) for each in self.batches[:batches])

    def open(self) -> Store:
        return Store.open(self.path, cache=self.cache, device=self.device)

    def verify_all(self, store: Store) -> None:
        require(len(store) == self.count, "the number of a store's keys")
        for numbers in self.batches:
            self.get(store, numbers)

    def _keys(self, numbers: Numbers) -> Buffer:
        return self.device.asarray(self.keys[numbers])

    def _launch(self, name: str, numbers: Numbers, keys: Buffer, *rest: Buffer) -> None:
        versions, words = self.device.asarray(self.versions[numbers]), len(numbers) * self.words
        own_kernel(self.device, SOURCE, name).launch(
            -(-words // BLOCK_THREADS), BLOCK_THREADS, keys, versions, self.words, words, *rest
        )


class _Rates(NamedTuple):
    """A peer's rates, in millions of rows a second."""

    name: str
    put: float
    get: float


def measure(device: Device, folder: Path, count: int) -> Iterator[Figure | Cost]:
    for plan in _PLANS:
        load, batches = _Load(device, folder, count, plan.row_bytes), plan.peer_batches
        peers = [_peer_rates(load, each, folder / "peer", batches) for each in PEERS]
        fewer = f", on {batches * load.batch_size:,} keys" * (batches < _BATCHES)
        yield from _puts(load, folder / "plain", plan, peers, fewer)
        yield from _gets(load, peers, fewer)
        yield from _overwriting(load)
        yield _reopening(load)
        _remove_folder(load.path)


def _puts(
    load: _Load, plain: Path, plan: _Plan, peers: list[_Rates], fewer: str
) -> Iterator[Figure]:
    nbytes = load.count * load.row_bytes

    def theirs(method: Stream, nbytes: int = nbytes) -> float:
        _remove_folder(load.path)
        return method.write(plain, nbytes)

    def ours() -> float:
        remove(plain)
        return load.fill()

    load.fill(2)  # so that no timed call compiles
    methods = shortlist(functools.partial(theirs, nbytes=nbytes * 64 // load.row_bytes), STREAMS)[
        :1
    ]
    method, best, (seconds,) = interleaved(min(timing.TRIALS, plan.loads), theirs, methods, ours)
    work, disk = f"durable put, {load.row_bytes} B rows", f"the host writing and syncing, {method}"
    yield Figure(work, "GB/s", nbytes / seconds / 1e9, disk, nbytes / best / 1e9, 0.6)
    for rank, peer in enumerate(sorted(peers, key=lambda each: -each.put)):
        bar = None if rank else plan.times_the_peer
        yield Figure(
            "the same", "M rows/s", load.count / seconds / 1e6, peer.name + fewer, peer.put, bar
        )


def _gets(load: _Load, peers: list[_Rates], fewer: str) -> Iterator[Figure]:
    Stream(4, direct=False).read(load.path / "rows")
    with load.open() as store:
        load.verify_all(
            store
        )  # which faults the mapping in, as the peers' writes have done for theirs
        seconds = timing.median_seconds(lambda: load.get(store, load.sample(load.count)))
    work = f"random get, {load.row_bytes} B rows"
    best = {
        each.name.partition(",")[0]: each.get for each in sorted(peers, key=lambda each: each.get)
    }
    for rank, (name, rate) in enumerate(sorted(best.items(), key=lambda each: -each[1])):
        ours, bar = load.batch_size / seconds / 1e6, None if rank else 50
        yield Figure("the same" if rank else work, "M rows/s", ours, name + fewer, rate, bar)


def _overwriting(load: _Load) -> Iterator[Figure | Cost]:
    nbytes, batch_bytes = load.count * load.row_bytes, load.batch_size * load.row_bytes
    bound, largest = 2 * load.count * (load.row_bytes + 32) + batch_bytes + (64 << 20), 0
    with load.open() as store:
        for _ in range(_WARMING_PASSES + 1):
            before, seconds = _bytes_written(), 0.0
            for _ in range(_BATCHES):
                load.versions[numbers := load.sample(load.count)] += 1
                seconds += load.put(store, numbers)
                largest = max(largest, sum(each.stat().st_size for each in load.path.iterdir()))
            written = _bytes_written() - before
    work = f"steady overwriting at random, {load.row_bytes} B rows"
    yield Cost(work, "ms a batch", seconds / _BATCHES * 1e3)
    yield Cost("the same", "bytes written a byte put", written / nbytes)
    yield Cost("the same: the folder at its largest", "of its bound", largest / bound, 1)


def _reopening(load: _Load) -> Cost:
    def trial() -> float:
        for name in ("keys", "log"):
            host_io.drop_from_os_cache(load.path / name)
        start = time.perf_counter()
        with load.open() as store:
            seconds = time.perf_counter() - start
            load.get(store, load.sample(load.count))
        return seconds

    seconds = timing.median_seconds(trial)
    with load.open() as store:
        load.verify_all(store)
    return Cost(f"reopening after that, cold, {load.row_bytes} B rows", "s", seconds, 3)


def _peer_rates(load: _Load, kind: Callable[[Path], Peer], path: Path, batches: int) -> _Rates:
    def get() -> float:
        numbers, results = load.sample(batches * load.batch_size), []
        keys = load.keys[numbers]
        seconds = seconds_of(lambda: results.append(peer.get(keys)))
        load.check(numbers, results[0])
        return seconds

    with contextlib.closing(kind(path)) as peer:
        seconds = 0.0
        for numbers in load.batches[:batches]:
            keys, rows = (each.numpy() for each in load.make(numbers))
            seconds += seconds_of(functools.partial(peer.put, keys, rows))
        peer.compact()
        millions = load.batch_size / 1e6
        rates = _Rates(peer.name, batches * millions / seconds, millions / min(get(), get()))
    _remove_folder(path)
    return rates


def _bytes_written() -> int:
    """Return the bytes that this process's system calls have written."""
    found = re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())
    assert found
    return int(found[1])


def _remove_folder(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.sync()
