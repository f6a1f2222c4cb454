"""Cold gathers in a new process that is held to some of the cores, on each path of a miss."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from warpstore.arrays import zero_copy
from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.bench import peers, rows
from warpstore.bench.gathers import PAGE_SIZE, empty_cache, open_in_rows, wait_until_pinned
from warpstore.bench.rows import WORD, Indices
from warpstore.bench.startup import run_python
from warpstore.bench.timing import Cost, Figure, require
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.device import device as open_device

_BARS = {512: 0.75, 4096: 0.88}  # by the size of a row
_BATCH_SHARE = 16  # of the file
_SCRIPT = """
import os, sys
os.sched_setaffinity(0, {cores})
from warpstore.bench import few_cores
few_cores.report(*sys.argv[1:])
"""


def measure(device: Device, path: Path) -> Iterator[Figure | Cost]:
    allowed = sorted(os.sched_getaffinity(0))
    for cores in dict.fromkeys([2, len(allowed)]):
        script = _SCRIPT.format(cores=allowed[:cores])
        printed = run_python(script, path.parent, device.name, str(path))
        for fields in json.loads(printed.splitlines()[-1]):
            yield Figure(**fields) if "ceiling" in fields else Cost(**fields)


def report(device_name: str, path: str) -> None:
    """Measure in this process, and print the figures as JSON."""
    print(json.dumps([asdict(each) for each in _figures(open_device(device_name), Path(path))]))


def _figures(device: Device, path: Path) -> Iterator[Figure | Cost]:
    file_bytes, cores = peers.mapping(path, PAGE_SIZE).nbytes, len(os.sched_getaffinity(0))
    batch_bytes = file_bytes // _BATCH_SHARE
    bus = peers.PinnedCopy(device, batch_bytes)
    with Cache(file_bytes // 8, device=device) as cache:
        yield from _first_batch(device, cache, path, batch_bytes // 512, cores)
        for way in ("zero-copy", "service"):
            if way == "service":
                zero_copy.LEAST_BYTES = sys.maxsize
            for row_bytes, bar in _BARS.items():
                with open_in_rows(cache, path, row_bytes) as x:
                    wait_until_pinned(x)
                    for start in range(0, len(x), count := batch_bytes // row_bytes):
                        x.take(slice(start, start + count))  # faults the service's mapping in
                        device.synchronize()
                    rate = rows.rate(device, functools.partial(_cold, x), len(x), count, row_bytes)
                    stats = x.stats()
                require(stats.bytes_read >= batch_bytes, "a cold read found its row in the cache")
                work = f"cold {row_bytes} B rows, {cores} cores, {way}"
                if way == "zero-copy" and stats.bytes_zero_copy < stats.bytes_read:
                    work += f" for {stats.bytes_zero_copy / stats.bytes_read:.0%}"
                has_bar = way == "zero-copy" and cores <= 2
                yield Figure(
                    work, "GB/s", rate, "pinned copy", bus.rate(), bar if has_bar else None
                )


def _cold(x: Array, _: Indices, indices: Buffer, out: Buffer) -> Callable[[], object]:
    empty_cache(x)
    return lambda: x.take(indices, out=out)


def _first_batch(
    device: Device, cache: Cache, path: Path, count: int, cores: int
) -> Iterator[Cost]:
    """Time from opening the file, with no kernel loaded and nothing pinned or faulted in."""
    chosen = np.random.default_rng(0).choice(count * _BATCH_SHARE, count, replace=False)
    indices, out = device.asarray(chosen), device.zeros((count, 512 // WORD.itemsize), WORD)
    device.synchronize()
    start = time.perf_counter()
    with open_in_rows(cache, path, 512) as x:
        x.take(indices, out=out)
        device.synchronize()
        first = time.perf_counter() - start
        wait_until_pinned(x)
        pinned = time.perf_counter() - start
        rows.check(out, indices)
    yield Cost(f"a new process, {cores} cores: opening and a first batch", "ms", first * 1e3)
    yield Cost("the same, until the file is pinned", "ms", pinned * 1e3)
