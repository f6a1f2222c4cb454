"""Measures the skip list against sorting an array and searching it."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.bench import peers
from warpstore.bench.rows import BLOCK_THREADS
from warpstore.bench.timing import Cost, Figure, median_seconds, require, timed
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import own_kernel
from warpstore.skiplist.skiplist import Op, SkipList, state_of

_SOURCE = Path(__file__).with_suffix(".cu")
_BATCH_BARS = {"find": 4000, "insert": 1500, "erase": 1500}
_WIDE_SHARE = 0.7  # of those, for 64-bit keys
_KEY_RANGES = [10**power for power in range(3, 8)]

Keys = NDArray[Any]


class Mixes(NamedTuple):
    shares: Sequence[tuple[int, ...]] = ((20, 20, 60), (40, 40, 20))  # in the order of Op
    ops_per_thread: int = 16

    @classmethod
    def parse(cls, texts: Sequence[str], ops_per_thread: int) -> "Mixes":
        shares = []
        for text in texts:
            parts = re.fullmatch(r"(\d{1,3})/(\d{1,3})/(\d{1,3})", text.strip(), re.A)
            shares.append(tuple(map(int, parts.groups() if parts else ())))
            if sum(shares[-1]) != 100:
                raise ValueError(
                    f"a mix is three percentages that add up to 100, such as 20/20/60, not {text!r}"
                )
        if ops_per_thread < 1:
            raise ValueError(f"a thread does at least one operation, not {ops_per_thread}")
        return cls(shares or cls().shares, ops_per_thread)


class _Peer(NamedTuple):
    name: str
    rate: float

    def compare(self, work: str, count: int, seconds: float, least: float | None = None) -> Figure:
        return Figure(work, "M/s", count / seconds / 1e6, self.name, self.rate, least=least)


class _Workload:
    """Distinct random keys with their positions for values, and the same keys in another order."""

    def __init__(self, device: Device, dtype: str, count: int) -> None:
        self.device, self.dtype, self.count = device, dtype, count
        random = np.random.default_rng(count)
        drawn = np.sort(random.integers(0, np.iinfo(dtype).max, count * 9 // 8, dtype, True))
        self.keys = random.permutation(drawn[:-1][drawn[:-1] != drawn[1:]])[:count]
        self.positions = random.permutation(count)
        self.order = np.argsort(self.keys)
        self.on_device, self.asked, self.values = map(
            device.asarray, (self.keys, self.keys[self.positions], np.arange(count, dtype=dtype))
        )
        self.sorting, self.searching = self._peers()

    def empty_list(self, capacity: int = 0) -> SkipList:
        return SkipList(key=self.dtype, value=self.dtype, capacity=capacity, device=self.device)

    def time(self, work: Callable[[], Any]) -> tuple[float, Any]:
        results: list[Any] = []
        return timed(lambda: results.append(work()), self.device.synchronize), results[0]

    def check_contents(self, index: SkipList, keys: Keys, order: Keys) -> None:
        held, values = index.range()
        require(np.array_equal(held, keys[order]), "the keys in the list")
        require(np.array_equal(np.asarray(values), order), "the values in the list")

    def _peers(self) -> tuple[_Peer, _Peer]:
        # PyTorch sorts no unsigned words, and random bits are as random with a sign.
        signed = self.keys.view(self.dtype.removeprefix("u"))
        library: Any = np if self.device.name == "cpu" else peers.import_torch()
        keys, asked = (
            library.from_dlpack(self.device.asarray(each))
            for each in (signed, signed[self.positions])
        )
        in_order = library.sort(keys) if library is np else library.sort(keys).values
        require((in_order[library.searchsorted(in_order, asked)] == asked).all(), "the peer's")
        works = {
            "sort": functools.partial(library.sort, keys),
            "searchsorted": functools.partial(library.searchsorted, in_order, asked),
        }
        sorting, searching = (
            _Peer(f"{library.__name__}.{name}", self.count / self._seconds(work) / 1e6)
            for name, work in works.items()
        )
        return sorting, searching

    def _seconds(self, work: Callable[[], object]) -> float:
        return median_seconds(lambda: self.time(work)[0])


def measure(device: Device, count: int, mixes: Mixes) -> Iterator[Figure | Cost]:
    yield from _batches(_Workload(device, "uint32", count), 1)
    wide = _Workload(device, "uint64", count)
    yield from _batches(wide, _WIDE_SHARE)
    yield from _finds_in_a_kernel(wide)
    for threads in (count // 16, count):
        yield _inserts_in_a_kernel(wide, "random", wide.keys[:threads])
        yield _inserts_in_a_kernel(wide, "ascending", np.arange(threads, dtype=np.uint64))
    for shares in mixes.shares:
        for key_range in (each for each in _KEY_RANGES if each <= max(count, _KEY_RANGES[0])):
            yield _mix(wide, shares, mixes.ops_per_thread, key_range)


def _batches(load: _Workload, share: float) -> Iterator[Figure]:
    def insert() -> float:
        index = load.empty_list()
        seconds, added = load.time(lambda: index.insert(load.on_device, load.values))
        require(added.numpy().all(), "a batch of inserts")
        load.check_contents(index, load.keys, load.order)
        return seconds

    def filled() -> SkipList:
        index = load.empty_list()
        index.insert(load.on_device, load.values)
        return index

    def find(index: SkipList) -> float:
        seconds, (values, found) = load.time(lambda: index.find(load.asked))
        require(found.numpy().all() and np.array_equal(values, load.positions), "a batch of finds")
        return seconds

    def erase() -> float:
        index = filled()
        # Asking for the capacity takes the memory back, which the next call would otherwise do.
        seconds, (erased, _) = load.time(lambda: (index.erase(load.asked), index.capacity))
        require(erased.numpy().all() and not len(index), "a batch of erases")
        require(not index.contains(load.asked).numpy().any(), "the list after the erases")
        return seconds

    trials: dict[str, Callable[[], float]] = {
        "find": functools.partial(find, filled()),
        "insert": insert,
        "erase": erase,
    }
    for name, trial in trials.items():
        peer = load.sorting if name == "insert" else load.searching
        work = f"batch {name}, {8 * load.keys.itemsize}-bit keys"
        yield peer.compare(work, load.count, median_seconds(trial), share * _BATCH_BARS[name])


def _launch(load: _Workload, name: str, threads: int, *args: object) -> float:
    kernel = own_kernel(load.device, _SOURCE, name)
    return load.time(lambda: kernel.launch(-(-threads // BLOCK_THREADS), BLOCK_THREADS, *args))[0]


def _built_by_a_kernel(load: _Workload, keys: Buffer) -> tuple[SkipList, float]:
    index, added = load.empty_list(len(keys)), load.device.zeros(len(keys), bool)
    seconds = _launch(load, "insert_each", len(keys), index, keys, len(keys), added)
    require(added.numpy().all(), "a kernel's inserts")
    return index, seconds


def _inserts_in_a_kernel(load: _Workload, name: str, keys: Keys) -> Figure:
    on_device, order = load.device.asarray(keys), np.argsort(keys)

    def trial() -> float:
        index, seconds = _built_by_a_kernel(load, on_device)
        load.check_contents(index, keys, order)
        return seconds

    work = f"an insert a thread, {len(keys):,} {name} keys"
    return load.sorting.compare(work, len(keys), median_seconds(trial), 100)


def _finds_in_a_kernel(load: _Workload) -> Iterator[Figure | Cost]:
    def trial(index: SkipList) -> float:
        values = load.device.zeros(load.count, np.uint64)
        seconds = _launch(load, "find_each", load.count, index, load.asked, load.count, values)
        require(np.array_equal(values, load.positions), "a kernel's finds")
        return seconds

    # The first launch after the inserts pays for the compaction.
    first = median_seconds(lambda: trial(_built_by_a_kernel(load, load.on_device)[0]))
    yield load.searching.compare("a find a thread, first launch", load.count, first, 1200)
    index, _ = _built_by_a_kernel(load, load.on_device)
    linked = state_of(index).nbytes
    later = median_seconds(functools.partial(trial, index))
    yield load.searching.compare("a find a thread, later launches", load.count, later, 1200)
    for state, nbytes in ("as a kernel built it", linked), ("compacted", state_of(index).nbytes):
        yield Cost(f"memory, {state}", "B a key", nbytes / load.count, 40)


def _mix(load: _Workload, shares: Sequence[int], ops_per_thread: int, key_range: int) -> Figure:
    """Time one launch of mixed operations. Half of the keys are there at the start."""
    random = np.random.default_rng(key_range)
    ops = np.repeat(np.array(Op, np.uint8), shares)[random.integers(0, 100, load.count)]
    keys = random.integers(0, key_range, load.count)
    before = random.integers(0, 2, key_range)
    present = np.flatnonzero(before).astype(np.uint64)
    given = load.device.asarray(ops), load.device.asarray(keys.view(np.uint64)), load.count
    weights = np.array([1, -1, 0], np.int8)[ops]

    def trial() -> float:
        index = load.empty_list(len(present) + int((weights > 0).sum()))
        index.insert(present, ~present)
        results = load.device.zeros(load.count, np.uint8)
        seconds = _launch(load, "mix", -(-load.count // ops_per_thread), index, *given, results)
        done = results.numpy()
        after = before + np.bincount(keys, weights * done, key_range)
        require(done.max() <= 1 and after.min() >= 0 and after.max() <= 1, "a mix's results")
        require(np.array_equal(index.range()[0], np.flatnonzero(after)), "the keys after a mix")
        return seconds

    work = f"mix {'/'.join(map(str, shares))}, {key_range:,} keys, {ops_per_thread} a thread"
    return load.searching.compare(work, load.count, median_seconds(trial))
