"""Gathers written in Python, against the same kernels in C++."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.bench import rows
from warpstore.bench.gathers import PAGE_SIZE, empty_cache, wait_until_pinned
from warpstore.bench.rows import BLOCK_THREADS, Indices, blocks_for
from warpstore.bench.timing import Figure, require
from warpstore.compiler import numba_cuda
from warpstore.jit.kernel import jit
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.views import device_of

cuda = numba_cuda.load()

_ROW_BYTES = (512, 4096)
_CACHED_REPEATS = 10
_BAR = 1 / 1.2

Gather = Callable[[Array, Buffer, Buffer], None]


@jit
def by_index(x: Any, rows: Any, out: Any) -> None:
    warp = cuda.grid(1) // 32
    if warp < len(rows):
        row = rows[warp]
        for k in range(cuda.laneid, x.shape[1], 32):
            out[warp, k] = x[row, k]


@jit
def by_cursor(x: Any, rows: Any, out: Any) -> None:
    warp = cuda.grid(1) // 32
    if warp < len(rows):
        row, cursor = rows[warp], x.cursor()
        for k in range(cuda.laneid, x.shape[1], 32):
            out[warp, k] = cursor[row, k]


@jit
def by_read(x: Any, rows: Any, out: Any) -> None:
    warp = cuda.grid(1) // 32
    if warp < len(rows):
        x.read(rows[warp] * x.shape[1], out[warp])


_METHODS = {
    "x[i, j]": (by_index, "kIndex"),
    "cursor": (by_cursor, "kCursor"),
    "read": (by_read, "kRead"),
}


def measure(device: Device, folder: Path, file_bytes: int) -> Iterator[Figure]:
    """Run the benchmark with a cache that is an eighth of the file."""
    path = folder / "rows.npy"
    rows.write_file(path, file_bytes, PAGE_SIZE, aligned=True)
    offset = path.stat().st_size - file_bytes
    with Cache(file_bytes // 8, page_size=PAGE_SIZE, device=device) as cache:
        for row_bytes, cached in [*((each, True) for each in _ROW_BYTES), (PAGE_SIZE, False)]:
            shape = -1, row_bytes // rows.WORD.itemsize
            with cache.open(path, dtype=rows.WORD, offset=offset, shape=shape) as x:
                wait_until_pinned(x)
                rate = (_cached if cached else _cold)(x, cache.capacity // row_bytes, row_bytes)
                for method, (kernel, cpp_method) in _METHODS.items():
                    ours = rate(functools.partial(_in_python, kernel))
                    theirs = rate(functools.partial(_in_cpp, cpp_method))
                    work = (
                        f"Python, {'cached' if cached else 'cold'} {row_bytes} B rows by {method}"
                    )
                    yield Figure(work, "GB/s", ours, "C++", theirs, _BAR)
    path.unlink()


def _in_python(kernel: Any, x: Array, indices: Buffer, out: Buffer) -> None:
    kernel[blocks_for(32 * len(indices)), BLOCK_THREADS](x, indices, out)


def _in_cpp(method: str, x: Array, indices: Buffer, out: Buffer) -> None:
    kernel, count = (
        rows.kernel(out.device, f"copy_rows<ws::Array<const unsigned>, {method}>"),
        len(indices),
    )
    kernel[blocks_for(32 * count), BLOCK_THREADS](x, indices, count, x.shape[1], out)


def _cached(x: Array, capacity: int, row_bytes: int) -> Callable[[Gather], float]:
    count = capacity // 8 * 7
    empty_cache(x)
    x.take(slice(count))
    x.stats(reset=True)

    def rate(gather: Gather) -> float:
        def prepare(_: Indices, indices: Buffer, out: Buffer) -> Callable[[], None]:
            return functools.partial(gather, x, indices, out)

        repeats = 1 if device_of(x).name == "cpu" else _CACHED_REPEATS
        found = rows.rate(device_of(x), prepare, count, count, row_bytes, repeats)
        require(x.stats().misses == 0, "a cached gather missed")
        return found

    return rate


def _cold(x: Array, capacity: int, row_bytes: int) -> Callable[[Gather], float]:
    for start in range(0, len(x), capacity):
        x.take(slice(start, start + capacity))  # so that no trial pays for page faults

    def rate(gather: Gather) -> float:
        def prepare(_: Indices, indices: Buffer, out: Buffer) -> Callable[[], None]:
            empty_cache(x)
            return functools.partial(gather, x, indices, out)

        found = rows.rate(device_of(x), prepare, len(x), 2 * capacity, row_bytes)
        require(x.stats().misses >= 2 * capacity, "a cold read found its page in the cache")
        return found

    return rate
