"""Trains a small classifier on rows of a file, fed by a Loader and by PyTorch's DataLoader."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from warpstore.arrays.cache import Cache
from warpstore.bench import peers, timing
from warpstore.bench.gathers import PAGE_SIZE
from warpstore.bench.timing import Figure, require, timed
from warpstore.interop.loader import Loader, order_of
from warpstore.runtime.device import Device
from warpstore.runtime.queue import queue_for

_WIDTH, _HIDDEN, _CLASSES = 1024, 256, 16
_BATCH_ROWS = 4096
_MIN_BATCHES = 8
_MAX_ROUNDS = 3

Batches = Iterable[tuple[Any, Any]]


class _Setting(NamedTuple):
    seconds: float
    workers: int
    prefetch: int
    feed: Callable[[], Batches]


def measure(device: Device, folder: Path, file_bytes: int) -> Iterator[Figure]:
    """Train the same epoch from the same weights in each trial, with a cache of 1/8 of the file."""
    task = _Task(device, folder, file_bytes // (4 * _WIDTH))
    with Cache(file_bytes // 8, page_size=PAGE_SIZE, device=device) as cache:
        loader = Loader([cache.open(path) for path in task.paths], task.batch_rows)
        order = order_of(loader).part(queue_for(device), 0, 0, range(len(task.labels)))
        task.plan(torch.from_numpy(order.numpy().astype(np.int64)))

        def ours() -> Batches:
            loader.set_epoch(0)
            return loader

        _, workers, prefetch, tuned = _tuned_workers(task)
        (dataset := _Rows(task.paths, pinned=task.on_gpu)).fault_in()
        threads = _data_loader(task, dataset)
        task.compare(ours())  # which also faults our mapping in, like the peers'
        trials = [functools.partial(task.epoch, feed) for feed in (ours, threads, task.resident)]
        rounds = min(timing.TRIALS, _MAX_ROUNDS)
        _, peer, others = timing.interleaved(rounds, task.epoch, [tuned], *trials)
    theirs, rate, threaded, ceiling = (len(task.labels) / each / 1e6 for each in (peer, *others))
    work = f"training, {task.batch_rows:,} rows of 4 KiB a step"
    name = f"DataLoader, num_workers={workers}, prefetch_factor={prefetch}"
    yield Figure(work, "M rows/s", rate, name, theirs, 2, ceiling)
    name = "DataLoader with no workers, index_select on all cores"
    yield Figure("the same", "M rows/s", rate, name, threaded, ceiling=ceiling)


class _Task:
    def __init__(self, device: Device, folder: Path, rows: int) -> None:
        self._device, self.location, self.on_gpu = device, device.name, device.name != "cpu"
        self.batch_rows = min(_BATCH_ROWS, rows // _MIN_BATCHES)
        random = torch.Generator(self.location).manual_seed(0)
        self.features = torch.randn(rows, _WIDTH, generator=random, device=self.location)
        self.labels = self.features[:, :_CLASSES].argmax(1)
        self.paths = folder / "features.npy", folder / "labels.npy"
        for path, tensor in zip(self.paths, (self.features, self.labels), strict=True):
            _save(path, tensor)
        layers = torch.nn.Linear(_WIDTH, _HIDDEN), torch.nn.Linear(_HIDDEN, _CLASSES)
        self._model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1]).to(self.location)
        self._untrained = {name: each.clone() for name, each in self._model.state_dict().items()}

    def plan(self, order: Any) -> None:
        require(torch.equal(order.sort().values, torch.arange(len(order))), "the epoch's rows")
        self.on_host = [each.numpy() for each in order.split(self.batch_rows)]
        self._on_device = order.to(self.location).split(self.batch_rows)
        self.train(self.resident())
        self._trained = self._weights()

    def resident(self) -> Batches:
        return ((self.features[rows], self.labels[rows]) for rows in self._on_device)

    def compare(self, batches: Batches) -> None:
        for batch, expected in zip(batches, self.resident(), strict=True):
            require(all(map(torch.equal, batch, expected)), "a batch")

    def epoch(self, feed: Callable[[], Batches]) -> float:
        seconds = self.train(_lazily(feed))
        require(torch.equal(self._weights(), self._trained), "the weights after an epoch")
        return seconds

    def train(self, batches: Batches) -> float:
        model = self._model
        model.load_state_dict(self._untrained)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)

        def run() -> None:
            for features, labels in batches:
                torch.nn.functional.cross_entropy(model(features), labels).backward()
                optimizer.step()
                optimizer.zero_grad()

        return timed(run, self._device.synchronize)

    def _weights(self) -> Any:
        return torch.cat([each.flatten() for each in self._model.state_dict().values()])


class _Rows:
    """A dataset that is indexed by whole batches. It gathers directly into the memory it sends."""

    def __init__(self, paths: Iterable[Path], *, pinned: bool = False) -> None:
        self._mappings = [np.load(path, mmap_mode="r") for path in paths]
        self._pinned = pinned
        with warnings.catch_warnings(action="ignore"):  # about a read-only mapping
            self._tables = [torch.from_numpy(each) for each in self._mappings]

    def fault_in(self, worker: int = 0) -> None:
        peers.fault_in(self._mappings[0])

    def __getitem__(self, rows: Any) -> list[Any]:
        index = torch.from_numpy(rows)
        return [
            torch.index_select(table, 0, index, out=self._allocate(table, len(rows)))
            for table in self._tables
        ]

    def _allocate(self, table: Any, count: int) -> Any:
        shape = count, *table.shape[1:]
        if torch.utils.data.get_worker_info() is None:
            return torch.empty(shape, dtype=table.dtype, pin_memory=self._pinned)
        shared = torch.UntypedStorage._new_shared(math.prod(shape) * table.itemsize)  # noqa: SLF001
        return table.new_empty(0).set_(shared).view(shape)  # as PyTorch's own collation does


def _data_loader(task: _Task, dataset: _Rows, **options: Any) -> Callable[[], Batches]:
    loader = torch.utils.data.DataLoader(dataset, None, sampler=task.on_host, **options)
    return lambda: (tuple(each.to(task.location, non_blocking=True) for each in b) for b in loader)


def _tuned_workers(task: _Task) -> _Setting:
    """Find the fastest number of workers, and then the better prefetch factor for them."""
    cores, dataset = len(os.sched_getaffinity(0)), _Rows(task.paths)

    def measured(workers: int, prefetch: int) -> _Setting:
        feed = _data_loader(
            task,
            dataset,
            num_workers=workers,
            prefetch_factor=prefetch,
            pin_memory=task.on_gpu,
            persistent_workers=True,
            worker_init_fn=dataset.fault_in,
            multiprocessing_context="fork",
        )
        batches, part = iter(feed()), len(task.on_host) // 8
        task.train(itertools.islice(batches, part))  # warms the workers up
        return _Setting(task.train(itertools.islice(batches, part)), workers, prefetch, feed)

    counts = {max(each, 1) for each in (cores // 4, cores // 2, cores - 2)}
    best = min(measured(workers, 2) for workers in sorted(counts))
    return min(best, measured(best.workers, 4))


def _lazily(feed: Callable[[], Batches]) -> Batches:
    """Start the feed at the first batch, so that no worker prefetches before the clock starts."""
    yield from feed()


def _save(path: Path, tensor: Any) -> None:
    header = {"descr": tensor[:1].cpu().numpy().dtype.str, "fortran_order": False}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header | {"shape": tuple(tensor.shape)})
        for part in tensor.split(_BATCH_ROWS):
            file.write(part.cpu().numpy().data)
        file.flush()
        os.fsync(file.fileno())  # or writing it back would disturb the first timings
