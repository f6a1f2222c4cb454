"""Random pages of a file that is not in the OS cache, beside the best that the host does alone."""

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from warpstore.arrays import npy
from warpstore.arrays.cache import Cache
from warpstore.bench import host_io, measuring, rows
from warpstore.bench.gathers import PAGE_SIZE
from warpstore.bench.host_io import Way
from warpstore.bench.measuring import Figure, require, timed
from warpstore.bench.rows import BLOCK_THREADS, WORD, blocks_for
from warpstore.devices.device import Device

_PAGE_WORDS = PAGE_SIZE // WORD.itemsize
_MOST_TRIALS = 3  # each takes seconds
_CHECKED_PAGES = 4096

Trial = Callable[[], float]


def measure(device: Device, folder: Path, file_bytes: int) -> Iterator[Figure]:
    path = folder / "pages.npy"
    yield from _reads(device, path, file_bytes)
    yield _scatter(device, path, file_bytes // 2)


def _reads(device: Device, path: Path, file_bytes: int) -> Iterator[Figure]:
    """A sixteenth of the file in each trial, through a cache that it fills."""
    rows.write_file(path, file_bytes, PAGE_SIZE, aligned=True)
    random, count = np.random.default_rng(0), file_bytes // 16 // PAGE_SIZE
    out, pages = device.zeros((count, _PAGE_WORDS), WORD), host_io.page_aligned(count)

    def draw() -> rows.Indices:
        _drop_from_os_cache(path)
        return random.choice(file_bytes // PAGE_SIZE, count, replace=False)

    def ours(io: str) -> float:
        indices = device.asarray(draw())
        with Cache(out.nbytes, page_size=PAGE_SIZE, io=io, device=device) as cache:
            array = cache.open(path)
            array.take(0)  # sets up the queues
            seconds = timed(lambda: array.take(indices, out=out), device.synchronize)
        rows.check(out, indices)
        return seconds

    def theirs(way: Way) -> float:
        indices = draw()
        seconds = _seconds(lambda: way.move(path, _positions(indices), pages, False))
        rows.check(device.asarray(pages), device.asarray(indices))
        return seconds

    trials = [functools.partial(ours, io) for io in ("direct", "auto")]
    way, (best, direct, auto) = _beside_the_best(theirs, host_io.ways_to_read(), trials)
    peer, rate = f"the host, {way}", count / best / 1e3
    yield Figure(
        'random 4 KiB rows, io="direct"', "k rows/s", count / direct / 1e3, peer, rate, 0.9
    )
    yield Figure('the same, io="auto" on a cold file', "k rows/s", count / auto / 1e3, peer, rate)
    path.unlink()


def _scatter(device: Device, path: Path, nbytes: int) -> Figure:
    """Every page of a new file, in a random order."""
    shape = nbytes // PAGE_SIZE, _PAGE_WORDS
    order = np.random.default_rng(0).permutation(shape[0])
    indices, values, words = (
        device.asarray(order),
        device.empty(shape, WORD),
        nbytes // WORD.itemsize,
    )
    fill = rows.kernel(device, "fill_rows")
    fill.launch(blocks_for(words), BLOCK_THREADS, values, indices, words, _PAGE_WORDS)
    pages = host_io.page_aligned(shape[0])
    pages[:] = values.numpy()

    @contextlib.contextmanager
    def new_file() -> Iterator[None]:
        with path.open("wb") as file:
            file.truncate(file.write(npy.header(shape, WORD)) + nbytes)
        os.sync()
        yield
        written = np.load(path, mmap_mode="r")
        for first in range(0, len(written), _CHECKED_PAGES):
            part = written[first : first + _CHECKED_PAGES].ravel()
            require(np.array_equal(part, rows.words_from(first * _PAGE_WORDS, len(part))), "a page")
        path.unlink()

    def ours() -> float:
        with new_file(), Cache(nbytes // 8, page_size=PAGE_SIZE, device=device) as cache:
            array = cache.open(path, mode="r+")
            array[device.asarray(np.zeros(1, np.int64))] = 0  # compiles
            array.flush()
            start = time.perf_counter()
            array[indices] = values
            array.flush()
            return time.perf_counter() - start

    def theirs(way: Way) -> float:
        with new_file():
            return _seconds(lambda: way.move(path, _positions(order), pages, True))

    way, (best, seconds) = _beside_the_best(theirs, host_io.ways_to_write(), [ours])
    work = "scatter of 4 KiB rows through a cache of an eighth, then flush"
    return Figure(
        work, "GB/s", nbytes / seconds / 1e9, f"the host, {way}", nbytes / best / 1e9, 0.7
    )


def _beside_the_best(
    theirs: Callable[[Way], float], ways: Sequence[Way], ours: Sequence[Trial]
) -> tuple[Way, list[float]]:
    """The fastest way, and its median seconds and ours. A disk drifts, so they alternate."""
    tried = {}
    for way in ways:
        with contextlib.suppress(OSError):  # such as no io_uring, or no O_DIRECT
            tried[way] = theirs(way)
    require(tried, "the host could not use the file in any of its ways")
    best = min(tried, key=lambda way: tried[way])
    trials: list[Trial] = [functools.partial(theirs, best), *ours]
    rounds = [[trial() for trial in trials] for _ in range(min(measuring.TRIALS, _MOST_TRIALS))]
    return best, [statistics.median(column) for column in zip(*rounds, strict=True)]


def _positions(indices: rows.Indices) -> rows.Indices:
    return npy.DATA_ALIGNMENT + indices * PAGE_SIZE


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _drop_from_os_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
