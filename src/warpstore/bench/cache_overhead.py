"""The CPU use of an idle cache, and the time to open a very large file."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from warpstore.arrays.cache import Cache
from warpstore.bench.gathers import PAGE_SIZE
from warpstore.bench.timing import Cost, require
from warpstore.runtime.device import Device

_IDLE_SECONDS = 2.0
_TERABYTE_ROWS = 2**40 // PAGE_SIZE


def measure(device: Device, folder: Path, cache_bytes: int) -> Iterator[Cost]:
    path = folder / "sparse.npy"
    sparse = np.lib.format.open_memmap(path, "w+", np.uint8, (_TERABYTE_ROWS, PAGE_SIZE))
    sparse[-1] = 7
    del sparse
    with Cache(cache_bytes, page_size=PAGE_SIZE, device=device) as cache:
        start = time.perf_counter()
        array = cache.open(path)
        yield Cost("opening a sparse 1 TiB file", "s", time.perf_counter() - start, 1)
        require((array[-1].numpy() == 7).all(), "the last row of a sparse file")
        time.sleep(0.1)  # lets the service threads back off
        start = time.process_time()
        time.sleep(_IDLE_SECONDS)
        share = (time.process_time() - start) / _IDLE_SECONDS
        yield Cost("an idle cache, in the whole process", "% of a core", 100 * share, 2)
    path.unlink()
