"""Feeding a training step from a file in the OS cache, through a cache of an eighth of it."""

import functools
import itertools
import statistics
import time
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warpstore.arrays.cache import Cache
from warpstore.bench import few_cores, peers, rows, timing
from warpstore.bench.gathers import PAGE_SIZE, empty_cache, open_in_rows, wait_until_pinned
from warpstore.bench.timing import Cost, Figure, require, timed
from warpstore.interop.loader import Loader, order_of
from warpstore.runtime.device import Device
from warpstore.runtime.queue import queue_for

_ROW_BYTES = 512
_SMALL_BATCHES = {256: 2.5, 4096: 1.25}  # and their bars
_CALLS = 200  # in a round
_WARM_CALLS = 2500  # after which results reuse memory
_ZIPF_SHARE = 32  # of the rows, in a batch
_WARM_BATCHES, _TIMED_BATCHES = 40, 20
_STEP_SHARE = 64  # of the file, in a step
_MATRIX, _PRODUCTS, _STEPS, _ROUNDS_PER_TRIAL = 8192, 4, 20, 4


def measure(device: Device, folder: Path, file_bytes: int) -> Iterator[Figure | Cost]:
    path = folder / "rows.npy"
    rows.write_file(path, file_bytes, PAGE_SIZE)
    yield from few_cores.measure(device, path)
    with Cache(file_bytes // 8, device=device) as cache:
        feed = Feed(device, cache, path)
        for count, bar in _SMALL_BATCHES.items():
            yield feed.small_batches(count, bar)
        yield from feed.skewed_batches()
        for row_bytes in (_ROW_BYTES, PAGE_SIZE):
            yield from feed.step(row_bytes)
    path.unlink()


class Feed:
    def __init__(self, device: Device, cache: Cache, path: Path) -> None:
        self._device, self._cache, self._path = device, cache, path
        self._home, self._is_gpu = torch.device(device.name), device.name != "cpu"
        self._synchronize = torch.cuda.synchronize if self._is_gpu else device.synchronize
        self._random = torch.Generator(self._home).manual_seed(0)
        self._x = open_in_rows(cache, path, _ROW_BYTES)
        mapping = peers.mapping(path, _ROW_BYTES)
        peers.fault_in(mapping)
        with warnings.catch_warnings(action="ignore"):  # about a read-only mapping
            self._mapped = torch.from_numpy(mapping.view(np.int32))
        self._pinned = self._mapped.pin_memory() if self._is_gpu else self._mapped
        self._seen_by_kernels = _on_gpu(self._pinned) if self._is_gpu else self._pinned
        wait_until_pinned(self._x)

    def small_batches(self, count: int, bar: float) -> Cost:
        """Time calls alone, with indices on the device and a tensor as the result."""
        x, count = self._x, min(count, max(len(self._x) // 2048, 1))
        staged = torch.empty((count, x.shape[1]), dtype=torch.int32, pin_memory=self._is_gpu)

        def by_the_host(indices: Any) -> Any:
            torch.index_select(self._mapped, 0, indices.cpu(), out=staged)
            return staged.to(self._home, non_blocking=True)

        calls: dict[str, Callable[[Any], Any]] = {
            "ours": lambda indices: torch.from_dlpack(x[indices]),
            "a host gather": by_the_host,
            "a kernel on pinned memory": self._from_pinned,
        }
        calls_in_round = min(_CALLS, len(x) // count // (timing.TRIALS + 4)) if self._is_gpu else 2
        results: list[Any] = []  # copies, so that each call reuses memory as a training loop does
        times: dict[str, list[float]] = {name: [] for name in calls}
        # No row is asked for twice. Emptying the cache would empty the pool of results too.
        empty_cache(x)
        rounds = {name: self._permutation().split(calls_in_round * count) for name in calls}
        spare = rounds["ours"][-2][:count]
        for call, _ in itertools.product(calls.values(), range(_WARM_CALLS * self._is_gpu)):
            call(spare)
        for turn in range(1 + timing.TRIALS):
            for name, call in calls.items():
                chosen = rounds[name][turn].view(-1, count)
                for indices in chosen.unbind():
                    self._synchronize()
                    start = time.perf_counter()
                    found = call(indices)
                    self._synchronize()
                    times[name] += [time.perf_counter() - start] * bool(turn)
                    results.append(found.view(torch.int32).clone())
                self._check(torch.cat(results), chosen.view(-1))
                results.clear()
            is_cold = x.stats(reset=True).bytes_read >= 0.99 * calls_in_round * count * _ROW_BYTES
            require(is_cold, "a cold read found its row in the cache")
        medians = {name: statistics.median(each) * 1e6 for name, each in times.items()}
        ours, peer = medians.pop("ours"), min(medians, key=medians.__getitem__)
        work = f"{count:,} cold rows of {_ROW_BYTES} B"
        return Cost(work, "µs", ours, bar * medians[peer], peer, medians[peer])

    def skewed_batches(self) -> Iterator[Figure | Cost]:
        """Draw rows by Zipf's law with exponent 1, with the hot ones scattered over the file."""
        x, by_rank, count = self._x, self._permutation(), len(self._x) // _ZIPF_SHARE
        bounds = (1 / torch.arange(1, len(x) + 1, device=self._home).double()).cumsum(0)
        out = torch.empty((count, x.shape[1]), dtype=torch.uint32, device=self._home)
        ours, theirs = [], []
        empty_cache(x)
        for batch in range(_WARM_BATCHES + _TIMED_BATCHES):
            if batch == _WARM_BATCHES:
                x.stats(reset=True)
            draws = torch.rand(count, generator=self._random, dtype=bounds.dtype, device=self._home)
            indices = by_rank[torch.searchsorted(bounds, draws * bounds[-1])]
            ours.append(timed(functools.partial(x.take, indices, out=out), self._synchronize))
            self._check(out, indices)
            theirs.append(timed(functools.partial(self._from_pinned, indices), self._synchronize))
        rate, peer = (
            out.nbytes / statistics.median(e[_WARM_BATCHES:]) / 1e9 for e in (ours, theirs)
        )
        work = f"Zipf(1.0) batches of {count:,} rows of {_ROW_BYTES} B"
        yield Figure(work, "GB/s", rate, "a kernel on pinned memory", peer, least=160)
        share = x.stats().bytes_read / (_TIMED_BATCHES * out.nbytes)
        yield Cost("the same: read from the file", "of the bytes", share, 0.18)

    def step(self, row_bytes: int) -> Iterator[Cost]:
        """Time steps that fill the device, with and without a Loader, in turns."""
        size, kind = (_MATRIX, torch.bfloat16) if self._is_gpu else (64, torch.float32)
        matrix = torch.randn((size, size), generator=self._random, dtype=kind, device=self._home)
        product, steps = torch.empty_like(matrix), _STEPS if self._is_gpu else 2
        with open_in_rows(self._cache, self._path, row_bytes) as x:
            wait_until_pinned(x)
            loader, epochs = Loader(x, len(x) // _STEP_SHARE), itertools.count()

            def run(batches: Iterator[Any], kept: list[Any]) -> float:
                def train() -> None:
                    for batch in itertools.islice(batches, steps):
                        kept.append(batch)
                        for _ in range(_PRODUCTS):
                            torch.mm(matrix, matrix, out=product)

                for _ in range(_PRODUCTS * steps):  # a GPU that has paused runs faster for a while
                    torch.mm(matrix, matrix, out=product)
                return timed(train, self._synchronize) / steps * 1e3

            def fed() -> float:
                loader.set_epoch(epoch := next(epochs))
                batches = iter(loader)
                kept = [next(batches)]  # no step hides an epoch's first batch
                milliseconds = run(batches, kept)
                self._check_epoch(loader, epoch, kept)
                return milliseconds

            def unfed(_: None) -> float:
                return run(itertools.repeat(None), [])

            fed()
            rounds = _ROUNDS_PER_TRIAL * timing.TRIALS
            _, theirs, (ours,) = timing.interleaved(rounds, unfed, [None], fed)
        work = f"a step of {_PRODUCTS} products, fed {row_bytes} B rows by the Loader"
        yield Cost(work, "ms", ours, 1.03 * theirs, "no feed", theirs)

    def _check_epoch(self, loader: Loader, epoch: int, batches: list[Any]) -> None:
        count = len(batches[0])
        order = order_of(loader).part(
            queue_for(self._device), epoch, 0, range(len(batches) * count)
        )
        indices = torch.from_dlpack(order).view(torch.int64).split(count)
        for batch, its in zip(batches, indices, strict=True):
            self._check(batch, its)

    def _check(self, found: Any, indices: Any) -> None:
        asarray = self._device.asarray
        rows.check(asarray(found.view(torch.uint32)), asarray(indices))

    def _from_pinned(self, indices: Any) -> Any:
        return torch.index_select(self._seen_by_kernels, 0, indices)

    def _permutation(self) -> Any:
        return torch.randperm(len(self._x), generator=self._random, device=self._home)


def _on_gpu(pinned: Any) -> Any:
    """Return a CUDA tensor over the same memory as a pinned one."""
    interface = dict(pinned.numpy().__array_interface__, version=3)
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
