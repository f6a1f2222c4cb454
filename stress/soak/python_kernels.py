"""A kernel in Python that takes an array, a skip list and a log at once."""

from typing import Any

import numpy as np
from numba import cuda

import warpstore as ws
from stress.assertions import require_equal
from stress.soak import logs
from stress.soak.context import BLOCK_THREADS, JobContext


@ws.jit
def _note_first_words(table: Any, rows: Any, seen: Any, log: Any) -> None:
    i = cuda.grid(1)
    if i < len(rows):
        word = table[rows[i], 0]
        seen.insert(word)
        log.append(word)


def scan_the_shared_table(context: JobContext) -> None:
    shared, device, count = context.shared, context.device, context.count()
    rows = context.random.integers(0, len(shared.table), count)
    expected = shared.table[rows, :1]
    seen = ws.SkipList(key="uint32", value=None, capacity=count, device=device)
    with (
        shared.cache.open(shared.table_path) as table,
        ws.Log.create(
            context.folder / "x.log",
            partitions=1,
            capacity=4 * count,
            kind="shared",
            durability="on_commit",
            device=device,
        ) as log,
    ):
        blocks = -(-count // BLOCK_THREADS)
        _note_first_words[blocks, BLOCK_THREADS](table, device.asarray(rows), seen, log)
        logs.compare(log, expected, ordered=False)
    require_equal(seen.range()[0], np.unique(expected), "the keys that a Python kernel inserted")
    context.done["launches of Python kernels"] += 1
