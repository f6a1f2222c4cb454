"""Gathers and user kernels on a file that is in the OS cache, with a cold cache and a warm one."""

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from warpstore.arrays.array import Array, handle_of, page_cache_of
from warpstore.arrays.cache import Cache
from warpstore.bench import peers, rows
from warpstore.bench.rows import BLOCK_THREADS, WORD, Indices, blocks_for
from warpstore.bench.timing import Figure, median_seconds, require, timed
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device

PAGE_SIZE = 4096
_SMALL_ROW = 512
_ODD_ROW = 400  # 100 floats, as in a table of word vectors: some rows cross pages
_CACHED_REPEATS = 10  # the launches overlap, as in a training loop
_METHODS = {"x[i]": "kIndex", "cursor": "kCursor", "pin": "kPin", "read": "kRead"}
_SUMS = {
    "a run for each warp": ("sum_runs", 0.85),
    "grid-stride, x[i] of 16 B": ("sum_strided<uint4>", None),
    "grid-stride, x[i] of 4 B": ("sum_strided<unsigned>", 0.8),
}
_SUM_BLOCKS = 1024
_SPARE_BYTES = 512 << 20

Work = Callable[[], object]


def measure(device: Device, folder: Path, file_bytes: int) -> Iterator[Figure]:
    """Run the benchmark with a cache that is an eighth of the file."""
    path = folder / "rows.npy"
    rows.write_file(path, file_bytes, PAGE_SIZE)
    with Cache(file_bytes // 8, page_size=PAGE_SIZE, device=device) as cache:
        bench = Gathers(device, cache, path)
        yield from bench.pages()
        yield from bench.user_kernels()
        yield from bench.sums()
        yield from bench.small_rows(_SMALL_ROW, 2.5)
        yield from bench.small_rows(_ODD_ROW, 2)
        yield from bench.first_touch()
        yield from bench.cached_rows()
        yield from bench.full_gpu()
    path.unlink()


def empty_cache(array: Array) -> None:
    """Make the cache cold. Unlike reopening the file, this keeps its mapping faulted in."""
    cache = page_cache_of(array)
    cache.device.synchronize()
    with cache.idle():
        cache.recover()
        cache.queue.wait()
        cache.runtime.side_queue.wait()
        cache.stats(reset=True)


def open_in_rows(cache: Cache, path: Path, row_bytes: int) -> Array:
    """Open the benchmark's file as rows of this size."""
    whole = peers.mapping(path, PAGE_SIZE)
    offset, shape = path.stat().st_size - whole.nbytes, peers.in_rows(whole, row_bytes).shape
    return cache.open(path, dtype=WORD, offset=offset, shape=shape)


def wait_until_pinned(array: Array) -> None:
    """Wait for the pinning that opening the array has started, if any."""
    while handle_of(array).paged.zero_copy.is_busy:
        time.sleep(1e-3)


class Gathers:
    def __init__(self, device: Device, cache: Cache, path: Path) -> None:
        self._device = device
        self._capacity = cache.capacity
        self._cache = cache
        self._path = path
        self._table = peers.mapping(path, _SMALL_ROW)
        peers.fault_in(self._table)
        self._bus = peers.PinnedCopy(device, cache.capacity)
        self._large, self._small = self._open_both()
        wait_until_pinned(self._large)
        step = len(self._large) // 16
        for start in range(0, len(self._large), step):
            self._large.take(slice(start, start + step))  # faults our mapping in, like the peer's
            device.synchronize()

    def pages(self) -> Iterator[Figure]:
        rate = self._cold_gather()
        yield Figure("cold gather, 4 KiB rows", "GB/s", rate, "pinned copy", self._bus.rate(), 0.95)

    def user_kernels(self) -> Iterator[Figure]:
        for name, method in _METHODS.items():
            rate = self._cold_pages(functools.partial(self._copy_pages, method))
            work = f"kernel, cold 4 KiB pages by {name}"
            yield Figure(work, "GB/s", rate, "pinned copy", self._bus.rate(), 0.7)

    def sums(self) -> Iterator[Figure]:
        device, array = self._device, self._large
        expected = int(self._table.sum(dtype=np.uint64))
        blocks = min(_SUM_BLOCKS, len(array) // 256)

        def trial(name: str) -> float:
            empty_cache(array)
            total, launch = device.zeros(1, np.uint64), rows.kernel(device, name).launch
            seconds = timed(lambda: launch(blocks, BLOCK_THREADS, array, total), device.synchronize)
            require(total.numpy()[0] == expected, "the sum of the file")
            return seconds

        for method, (name, bar) in _SUMS.items():
            rate = self._table.nbytes / median_seconds(functools.partial(trial, name)) / 1e9
            yield Figure(
                f"sequential sum, {method}", "GB/s", rate, "pinned copy", self._bus.rate(), bar
            )

    def small_rows(self, row_bytes: int, bar: float | None) -> Iterator[Figure]:
        def prepare(on_host: Indices, _: Buffer, out: Buffer) -> Work:
            empty_cache(array)
            return lambda: array.take(on_host, out=out)  # the peer's indices are there too

        table, count = peers.in_rows(self._table, row_bytes), self._capacity // row_bytes
        sizes = len(table), count, row_bytes
        with open_in_rows(self._cache, self._path, row_bytes) as array:
            wait_until_pinned(array)
            rate = rows.rate(self._device, prepare, *sizes)
        bus = self._bus.rate()
        for name, peer in peers.host_gathers(self._device, lambda: table, count).items():
            theirs = rows.rate(self._device, peer, *sizes)
            yield Figure(f"cold gather, {row_bytes} B rows", "GB/s", rate, name, theirs, bar, bus)
            bar = None

    def first_touch(self) -> Iterator[Figure]:
        """Time a gather as in a new process, where neither side has faulted in its mapping."""

        def prepare(on_host: Indices, _: Buffer, out: Buffer) -> Work:
            for array in (self._small, self._large):
                array.close()  # arrays of one file share its mapping
            self._large, self._small = self._open_both()
            return functools.partial(self._small.take, on_host, out=out)

        count = self._capacity // _SMALL_ROW
        sizes = len(self._small), count, _SMALL_ROW
        rate = rows.rate(self._device, prepare, *sizes)
        bus = self._bus.rate()
        table = functools.partial(peers.mapping, self._path, _SMALL_ROW)
        name, peer = next(iter(peers.host_gathers(self._device, table, count).items()))
        theirs = rows.rate(self._device, peer, *sizes)
        yield Figure(
            "cold gather, 512 B rows, new mappings", "GB/s", rate, name, theirs, ceiling=bus
        )

    def cached_rows(self) -> Iterator[Figure]:
        device, array = self._device, self._small
        count = self._capacity // _SMALL_ROW // 8 * 7
        wait_until_pinned(array)
        empty_cache(array)
        table = array[:count]
        array.stats(reset=True)
        plain = rows.kernel(device, "gather_plain")

        def rate(run: Callable[[Buffer, Buffer], object]) -> float:
            def prepare(_: Indices, indices: Buffer, out: Buffer) -> Work:
                return functools.partial(run, indices, out)

            return rows.rate(device, prepare, count, count, _SMALL_ROW, _CACHED_REPEATS)

        ours = rate(lambda indices, out: array.take(indices, out=out))
        grid = blocks_for(count * 8)
        theirs = rate(lambda at, out: plain.launch(grid, BLOCK_THREADS, table, at, count, out))
        yield Figure("cached gather, 512 B rows", "GB/s", ours, "plain device memory", theirs, 0.85)

        def in_kernel(kind: str, source: Array | Buffer, method: str) -> float:
            launch = rows.kernel(device, f"copy_rows<{kind}, {_METHODS[method]}>").launch
            sizes = blocks_for(count * 32), BLOCK_THREADS
            return rate(lambda at, out: launch(*sizes, source, at, count, out.shape[1], out))

        for method in ("x[i]", "cursor", "read"):
            ours = in_kernel("ws::Array<const unsigned>", array, method)
            theirs = in_kernel("const unsigned*", table, method)
            work, bar = f"kernel, cached 512 B rows by {method}", None if method == "x[i]" else 0.5
            yield Figure(work, "GB/s", ours, "the same kernel on device memory", theirs, bar)
        require(array.stats().misses == 0, "a cached read missed")

    def full_gpu(self) -> Iterator[Figure]:
        """Time a gather with the GPU so full that the file would not fit in its free memory."""
        if self._table.nbytes < 8 * _SPARE_BYTES:
            return  # no GPU works with so little left
        torch, bus = peers.import_torch(), self._bus.rate()
        free = torch.cuda.mem_get_info(self._device.name)[0]
        ballast = self._device.empty(max(free - 3 * self._capacity - _SPARE_BYTES, 0), np.uint8)
        left = torch.cuda.mem_get_info(self._device.name)[0]
        require(left < self._table.nbytes, "the file would fit in the GPU's free memory")
        rate = self._cold_gather()
        del ballast
        work = f"cold gather, 4 KiB rows, {left / 2**30:.1f} GiB of the GPU free"
        yield Figure(work, "GB/s", rate, "pinned copy", bus)

    def _open_both(self) -> tuple[Array, Array]:
        return self._cache.open(self._path), open_in_rows(self._cache, self._path, _SMALL_ROW)

    def _copy_pages(self, method: str, _: Indices, pages: Buffer, out: Buffer) -> Work:
        launch, count = rows.kernel(self._device, f"copy_pages<{method}>").launch, len(pages)
        return lambda: launch(blocks_for(count * 32), BLOCK_THREADS, self._large, pages, count, out)

    def _cold_gather(self) -> float:
        return self._cold_pages(lambda _, indices, out: lambda: self._large.take(indices, out=out))

    def _cold_pages(self, prepare: rows.Prepare) -> float:
        """Read twice as many pages as the cache holds, so that half of the loads evict a page."""

        def cold(on_host: Indices, indices: Buffer, out: Buffer) -> Work:
            empty_cache(self._large)
            return prepare(on_host, indices, out)

        count = 2 * self._capacity // PAGE_SIZE
        rate = rows.rate(self._device, cold, len(self._large), count, PAGE_SIZE)
        require(self._large.stats().misses >= count, "a cold read found its page in the cache")
        return rate
