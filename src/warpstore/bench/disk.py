"""Random reads and writes of a file that is not in the OS cache, against the host's fastest I/O."""

import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from warpstore.arrays.cache import Cache
from warpstore.arrays.formats import npy
from warpstore.bench import host_io, rows, timing
from warpstore.bench.gathers import PAGE_SIZE
from warpstore.bench.host_io import IoMethod
from warpstore.bench.rows import BLOCK_THREADS, WORD, blocks_for
from warpstore.bench.timing import Figure, interleaved, require, seconds_of, shortlist, timed
from warpstore.runtime.device import Device
from warpstore.sizes import format_size

_PAGE_WORDS = PAGE_SIZE // WORD.itemsize
_MAX_SCATTER_ROUNDS = 3  # each takes many seconds
_CHECKED_PAGES = 4096


def measure(device: Device, folder: Path, file_bytes: int) -> Iterator[Figure]:
    path = folder / "pages.npy"
    yield from _reads(device, path, file_bytes)
    yield _scatter(device, path, file_bytes // 2)


def _reads(device: Device, path: Path, file_bytes: int) -> Iterator[Figure]:
    """Read a sixteenth of the file in each trial, through a cache of that size."""
    rows.write_file(path, file_bytes, PAGE_SIZE, aligned=True)
    random, count = np.random.default_rng(0), file_bytes // 16 // PAGE_SIZE
    out, pages = device.zeros((count, _PAGE_WORDS), WORD), host_io.page_aligned(count)

    def draw() -> rows.Indices:
        host_io.drop_from_os_cache(path)
        return random.choice(file_bytes // PAGE_SIZE, count, replace=False)

    def ours(io: str) -> float:
        indices = device.asarray(draw())
        with Cache(out.nbytes, page_size=PAGE_SIZE, io=io, device=device) as cache:
            array = cache.open(path)
            array.take(0)  # sets up the queues
            seconds = timed(lambda: array.take(indices, out=out), device.synchronize)
        rows.check(out, indices)
        return seconds

    def theirs(method: IoMethod) -> float:
        indices = draw()
        seconds = seconds_of(lambda: method.transfer(path, _positions(indices), pages, False))
        rows.check(device.asarray(pages), device.asarray(indices))
        return seconds

    methods = shortlist(theirs, host_io.read_methods())
    method, best, (direct, auto) = interleaved(
        timing.TRIALS, theirs, methods, lambda: ours("direct"), lambda: ours("auto")
    )
    peer, rate = f"the host, {method}", count / best / 1e3
    yield Figure(
        'random 4 KiB rows, io="direct"', "k rows/s", count / direct / 1e3, peer, rate, 0.9
    )
    yield Figure('the same, io="auto" on a cold file', "k rows/s", count / auto / 1e3, peer, rate)
    path.unlink()


class _Scatter:
    """Writes every page of a new file, in random order."""

    def __init__(self, device: Device, path: Path, nbytes: int) -> None:
        self._device, self._path = device, path
        shape, words = (nbytes // PAGE_SIZE, _PAGE_WORDS), nbytes // WORD.itemsize
        self._order = np.random.default_rng(0).permutation(shape[0])
        self._indices, self._values = device.asarray(self._order), device.empty(shape, WORD)
        fill = rows.kernel(device, "fill_rows")
        fill.launch(
            blocks_for(words), BLOCK_THREADS, self._values, self._indices, words, _PAGE_WORDS
        )
        self._pages = host_io.page_aligned(shape[0])
        self._pages[:] = self._values.numpy()

    def ours(self) -> float:
        device, size = self._device, self._pages.nbytes // 8
        with self._new_file(), Cache(size, page_size=PAGE_SIZE, device=device) as cache:
            array = cache.open(self._path, mode="r+")
            array[device.zeros(1, np.int64)] = 0  # compiles
            array.flush()
            start = time.perf_counter()
            array[self._indices] = self._values
            array.flush()
            return time.perf_counter() - start

    def theirs(self, method: IoMethod) -> float:
        with self._new_file():
            return seconds_of(
                lambda: method.transfer(self._path, _positions(self._order), self._pages, True)
            )

    @contextlib.contextmanager
    def _new_file(self) -> Iterator[None]:
        with self._path.open("wb") as file:
            file.truncate(file.write(npy.header(self._pages.shape, WORD)) + self._pages.nbytes)
        os.sync()
        yield
        written = np.load(self._path, mmap_mode="r")

        def is_right(first: int) -> bool:
            part = written[first : first + _CHECKED_PAGES].ravel()
            return np.array_equal(part, rows.words_from(first * _PAGE_WORDS, len(part)))

        with ThreadPoolExecutor() as threads:
            require(all(threads.map(is_right, range(0, len(written), _CHECKED_PAGES))), "a page")
        self._path.unlink()


def _scatter(device: Device, path: Path, nbytes: int) -> Figure:
    """Time a scatter. The host's methods are tried on a smaller file, as some take a minute."""
    methods = shortlist(_Scatter(device, path, nbytes // 4).theirs, host_io.write_methods())
    whole = _Scatter(device, path, nbytes)
    rounds = min(timing.TRIALS, _MAX_SCATTER_ROUNDS)
    method, theirs, (ours,) = interleaved(rounds, whole.theirs, methods, whole.ours)
    work = f"scatter of {format_size(nbytes)} through an eighth of that, then flush"
    return Figure(
        work, "GB/s", nbytes / ours / 1e9, f"the host, {method}", nbytes / theirs / 1e9, 0.7
    )


def _positions(indices: rows.Indices) -> rows.Indices:
    return npy.DATA_ALIGNMENT + indices * PAGE_SIZE
