"""The containers that all workers use at once."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import warpstore as ws
from stress.assertions import require, require_equal
from stress.soak import logs, stores
from stress.soak.context import JobContext, Words

_TABLE_WIDTH = 100
_LOG_PARTITIONS, _LOG_THREADS = 4, 64
_LOG_CAPACITY = 4 << 20  # for 65,536 jobs


@dataclass(frozen=True)
class Shared:
    cache: ws.Cache
    table_path: Path
    table: Words  # what that file holds
    reader: ws.Array  # that file, opened
    counts: ws.Array
    counted: NDArray[np.uint32]  # what each worker has added to `counts`
    log: ws.Log
    logged: list[Words]
    index: ws.SkipList
    store: ws.Store


@contextlib.contextmanager
def opened(device: ws.Device, size: int, workers: int, folder: Path) -> Iterator[Shared]:
    """Open the containers. As the block ends, verify the combined writes of all workers."""
    table = np.random.default_rng(0).integers(0, 2**32, (4 * size, _TABLE_WIDTH), np.uint32)
    np.save(table_path := folder / "table.npy", table)
    counted, cache_bytes = np.zeros((workers, 64 * size), np.uint32), max(512 * size, 32 << 10)
    logged = [np.zeros((0, _LOG_PARTITIONS), np.uint32)]
    index, log_path = ws.SkipList(device=device), folder / "all.log"
    with (
        ws.Cache(cache_bytes, device=device) as cache,
        ws.Log.create(
            log_path,
            partitions=_LOG_PARTITIONS,
            capacity=_LOG_CAPACITY,
            kind="shared",
            device=device,
        ) as log,
        ws.Store.create(
            folder / "store", dtype="u4", shape=stores.ROW_WORDS, cache=cache_bytes, device=device
        ) as store,
    ):
        reader = cache.open(table_path)
        counts = cache.create(folder / "counts.npy", counted.shape[1], np.uint32)
        yield Shared(cache, table_path, table, reader, counts, counted, log, logged, index, store)
        require(not len(index) and not len(store), "keys are left that their workers erased")
    require_equal(np.load(folder / "counts.npy"), counted.sum(axis=0), "the sums of all workers")
    with ws.Log.open(log_path, device=device) as log:
        logs.compare(log, np.vstack(logged), ordered=False)


def read_and_add(context: JobContext) -> None:
    shared = context.shared
    rows = context.random.integers(0, len(shared.table), context.count())
    at = context.random.integers(0, len(shared.counts), context.count())
    shared.reader.prefetch(rows)
    shared.counts.add_at(context.anywhere(at), 2)
    context.launch("add_one", len(at), shared.counts, at)
    np.add.at(shared.counted[context.worker], at, np.uint32(3))
    require_equal(shared.reader[context.anywhere(rows)], shared.table[rows], "a shared gather")
    shared.logged.append(logs.append(context, shared.log, _LOG_THREADS))
    context.choose([shared.cache.flush, shared.log.commit, context.device.synchronize])()
    context.done.update({"rows gathered": len(rows), "rows added to": len(at)})
