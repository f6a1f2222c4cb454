"""Sorts edges into a CSR on disk, in memory that grows with the vertices and not the edges.

It is a distribution sort in two passes, each spread over threads. The first groups every block of
edges by bucket, which is a range of source vertices, and appends it to a spill file. The second
collects each bucket's pieces and counting-sorts them into that bucket's part of the output. Both
are stable, so the result does not depend on the number of threads.
"""

import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import CapacityError, StorageError
from warpstore.graph.csr import NEIGHBOUR_BYTES, Csr
from warpstore.native import jit
from warpstore.sizes import format_size

BLOCK_EDGES = 1 << 20
_MAX_BUCKETS = 1024
_MAX_THREADS = 16
_PAIR_BYTES = 8

Pairs = NDArray[np.uint32]  # a row for each edge: source, target
Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and its total


@dataclass(frozen=True)
class Edges:
    """Edges in any order. Threads may call `read(start, stop)` at the same time."""

    vertices: int
    count: int
    read: Callable[[int, int], Pairs]
    ids: NDArray[np.uint64] | None = None
    undirected: bool = False
    note: str = ""


class PairFile:
    """Pairs in a scratch file. Threads may append and read at the same time."""

    def __init__(self, file: IO[bytes]) -> None:
        self.count = 0
        self._file = file
        self._appending = threading.Lock()

    def append(self, pairs: Pairs) -> int:
        """Returns the position of the first pair."""
        with self._appending:
            self._file.write(pairs.reshape(-1).data)
            self._file.flush()
            self.count += len(pairs)
            return self.count - len(pairs)

    def read(self, start: int, stop: int) -> Pairs:
        pairs = np.empty((stop - start, 2), np.uint32)
        if os.preadv(self._file.fileno(), [pairs.data], start * _PAIR_BYTES) != pairs.nbytes:
            raise StorageError("a scratch file was cut short while the graph was being built")
        return pairs


@contextmanager
def pair_file(folder: Path) -> Iterator[PairFile]:
    """The file has no name, so not even a killed process leaves it behind."""
    with tempfile.TemporaryFile(dir=folder) as file:
        yield PairFile(file)


def build(edges: Edges, folder: Path, progress: Progress) -> Csr:
    """Writes one new file in `folder`. Each vertex keeps its edges in order, repeats included."""
    most_edges = edges.count * (2 if edges.undirected else 1)
    _require_disk(folder, most_edges * (_PAIR_BYTES + NEIGHBOUR_BYTES))
    wanted_buckets = min(most_edges // (2 * BLOCK_EDGES) + 1, _MAX_BUCKETS)
    shift = ((edges.vertices - 1) // wanted_buckets).bit_length()
    descriptor, name = tempfile.mkstemp(prefix="neighbours-", suffix=".npy", dir=folder)
    try:
        with os.fdopen(descriptor, "r+b") as output, ExitStack() as stack:
            # The kernel lets one thread at a time write to a file, so blocks take turns at several.
            files = [stack.enter_context(pair_file(folder)) for _ in range(_threads())]
            spills = list(islice(cycle(files), -(-edges.count // BLOCK_EDGES)))
            bounds = _distribute(edges, shift, spills, progress)
            offsets = _collect(spills, bounds, edges.vertices, shift, output, progress)
    except BaseException:
        Path(name).unlink()
        raise
    return Csr(offsets, Path(name), edges.ids, edges.undirected, edges.note)


def require_memory(vertices: int) -> None:
    """Refuses a graph whose offsets and ids alone would have the process killed."""
    needed = 16 * vertices
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise CapacityError(
            f"{vertices:,} vertices need {format_size(needed)} of memory, "
            f"and this machine has {format_size(installed)}"
        )


def _require_disk(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            errno.ENOSPC,
            f"sorting the edges needs {format_size(needed)} of disk in {folder}, "
            f"and {format_size(free)} is free",
        )


def _distribute(
    edges: Edges, shift: int, spills: list[PairFile], progress: Progress
) -> NDArray[np.int64]:
    """Block `k` leaves bucket `b` in `spills[k]`, from `bounds[k, b]` up to `bounds[k, b + 1]`."""
    buckets = ((edges.vertices - 1) >> shift) + 1
    bounds = np.zeros((len(spills), buckets + 1), np.int64)

    def spill_block(block: int) -> None:
        start = block * BLOCK_EDGES
        pairs = edges.read(start, min(start + BLOCK_EDGES, edges.count))
        starts = bounds[block]
        _count_buckets(pairs, edges.undirected, shift, starts[1:])
        np.cumsum(starts, out=starts)
        grouped = np.empty((starts[-1], 2), np.uint32)
        _group(pairs, edges.undirected, shift, starts.copy(), grouped)
        starts += spills[block].append(grouped)

    _on_threads(spill_block, len(spills), "Grouping edges", progress)
    return bounds


def _collect(
    spills: list[PairFile],
    bounds: NDArray[np.int64],
    vertices: int,
    shift: int,
    output: IO[bytes],
    progress: Progress,
) -> NDArray[np.int64]:
    """Writes the neighbours and returns the offsets."""
    sizes = np.diff(bounds).sum(axis=0)
    starts = np.cumsum(sizes) - sizes
    total = int(sizes.sum())
    header = {"descr": "<u4", "fortran_order": False, "shape": (total,)}
    np.lib.format.write_array_header_1_0(output, header)
    output.flush()
    data_start = output.tell()
    # With the blocks reserved, a full disk is an error here and not a SIGBUS in the mapping.
    os.posix_fallocate(output.fileno(), 0, data_start + total * NEIGHBOUR_BYTES)
    offsets = np.zeros(vertices + 1, np.int64)
    mapping = threading.Lock()  # np.memmap seeks

    def pieces(bucket: int) -> Iterator[Pairs]:
        for spill, (start, stop) in zip(
            spills, bounds[:, bucket : bucket + 2].tolist(), strict=True
        ):
            if start < stop:
                yield spill.read(start, stop)

    def sort_bucket(bucket: int) -> None:
        lowest = bucket << shift
        # A vertex's entry is its degree, then where its next edge goes, and so at last its end.
        cursors = offsets[1 + lowest : 1 + lowest + (1 << shift)]
        if sizes[bucket]:
            for pairs in pieces(bucket):
                _count_degrees(pairs, lowest, cursors)
            cursors[:] = np.cumsum(cursors) - cursors
            # Mapped, because one vertex may have more edges than fit in memory.
            position = data_start + int(starts[bucket]) * NEIGHBOUR_BYTES
            with mapping:
                part = np.asarray(np.memmap(output, np.uint32, "r+", position, int(sizes[bucket])))
            for pairs in pieces(bucket):
                _place(pairs, lowest, cursors, part)
        cursors += starts[bucket]

    _on_threads(sort_bucket, len(sizes), "Sorting edges", progress)
    return offsets


def _threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_THREADS)


def _on_threads(task: Callable[[int], None], count: int, stage: str, progress: Progress) -> None:
    progress(stage, 0, count)
    pool = ThreadPoolExecutor(_threads())
    try:
        for done, _ in enumerate(pool.map(task, range(count)), 1):
            progress(stage, done, count)
    finally:
        pool.shutdown(cancel_futures=True)


@jit
def _count_buckets(pairs: Pairs, mirror: bool, shift: int, counts: NDArray[np.int64]) -> None:
    for i in range(len(pairs)):
        source, target = pairs[i, 0], pairs[i, 1]
        counts[source >> shift] += 1
        if mirror and source != target:
            counts[target >> shift] += 1


@jit
def _group(pairs: Pairs, mirror: bool, shift: int, cursors: NDArray[np.int64], out: Pairs) -> None:
    for i in range(len(pairs)):
        source, target = pairs[i, 0], pairs[i, 1]
        for _ in range(2 if mirror and source != target else 1):
            position = cursors[source >> shift]
            cursors[source >> shift] = position + 1
            out[position, 0] = source
            out[position, 1] = target
            source, target = target, source


@jit
def _count_degrees(pairs: Pairs, lowest: int, degrees: NDArray[np.int64]) -> None:
    for i in range(len(pairs)):
        degrees[pairs[i, 0] - lowest] += 1


@jit
def _place(pairs: Pairs, lowest: int, cursors: NDArray[np.int64], out: NDArray[np.uint32]) -> None:
    for i in range(len(pairs)):
        vertex = pairs[i, 0] - lowest
        out[cursors[vertex]] = pairs[i, 1]
        cursors[vertex] += 1
