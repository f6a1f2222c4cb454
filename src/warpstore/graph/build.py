"""External sort of edges into a CSR, in memory that grows with the vertices and not the edges.

It is a distribution sort in two multithreaded passes. The first groups every block of edges by
bucket, which is a range of source vertices, and appends it to a spill file. The second collects
each bucket's pieces and counting-sorts them into that bucket's part of the output. Both are stable,
so the result does not depend on the number of threads.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import StorageError
from warpstore.graph.csr import Csr
from warpstore.graph.flatfile import FlatFile
from warpstore.graph.progress import Progress, parallel_for, threads
from warpstore.graph.records import WORD_BYTES, Edges, RecordFile, Records, read_pieces, record_file
from warpstore.native.decorators import jit
from warpstore.sizes import format_size

BLOCK_EDGES = 1 << 20
_MAX_BUCKETS = 1024

Counts = NDArray[np.int64]


def build(edges: Edges, folder: Path, progress: Progress) -> Csr:
    """Build a CSR in new .npy files in `folder`. Each vertex keeps its edges' order and repeats."""
    max_edges = edges.count * (2 if edges.undirected else 1)
    # The output has every word of a record except its source.
    _require_disk(folder, max_edges * (2 * edges.words - 1) * WORD_BYTES)
    wanted_buckets = min(max_edges // (2 * BLOCK_EDGES) + 1, _MAX_BUCKETS)
    shift = ((edges.vertices - 1) // wanted_buckets).bit_length()
    with ExitStack() as on_failure, ExitStack() as stack:
        # The OS serialises writes to one file, so blocks go round-robin to several.
        files = [stack.enter_context(record_file(folder)) for _ in range(threads())]
        spills = list(islice(cycle(files), -(-edges.count // BLOCK_EDGES)))
        bounds = _distribute(edges, shift, spills, progress)
        total = int(np.diff(bounds).sum())
        outputs = [_Output(folder, np.dtype("<u4"), total, on_failure)]
        if edges.weight_dtype is not None:
            outputs.append(_Output(folder, edges.weight_dtype, total, on_failure))
        offsets = _collect(spills, bounds, edges, shift, outputs, progress)
        on_failure.pop_all()
    weights = None if edges.weight_dtype is None else outputs[1].finished()
    return Csr(offsets, outputs[0].finished(), edges.ids, edges.undirected, weights, edges.remarks)


class _Output:
    """A new .npy file with a value for each edge."""

    def __init__(self, folder: Path, dtype: np.dtype[Any], count: int, undo: ExitStack) -> None:
        self._path = folder / f"edges-{secrets.token_hex(8)}.npy"
        self._dtype, self._count = dtype, count
        undo.callback(self._path.unlink, missing_ok=True)
        with self._path.open("xb") as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(file, header)
            self._start = file.tell()
            # Preallocate, so that a full disk is an error here and not a SIGBUS in a mapping.
            os.posix_fallocate(file.fileno(), 0, self._start + count * dtype.itemsize)

    def words(self, first: int, count: int) -> Records:
        """Memory-map `count` values as words, since one vertex's edges may not fit in memory."""
        size = self._dtype.itemsize
        shape = count, size // WORD_BYTES
        return np.asarray(np.memmap(self._path, np.uint32, "r+", self._start + first * size, shape))

    def finished(self) -> FlatFile:
        return FlatFile(self._path, self._dtype, self._start, self._count)


def _require_disk(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            errno.ENOSPC,
            f"sorting the edges needs {format_size(needed)} of disk in {folder}, "
            f"and {format_size(free)} is free",
        )


def _distribute(edges: Edges, shift: int, spills: list[RecordFile], progress: Progress) -> Counts:
    """Group each block's edges by bucket, spill them, and return the bounds.

    Block `k`'s bucket `b` is in `spills[k]`, from `bounds[k, b]` up to `bounds[k, b + 1]`.
    """
    buckets = ((edges.vertices - 1) >> shift) + 1
    bounds = np.zeros((len(spills), buckets + 1), np.int64)

    def spill_block(block: int) -> None:
        start = block * BLOCK_EDGES
        records = edges.read(start, min(start + BLOCK_EDGES, edges.count))
        starts = bounds[block]
        _count_buckets(records, edges.undirected, shift, starts[1:])
        np.cumsum(starts, out=starts)
        grouped = np.empty((starts[-1], edges.words), np.uint32)
        _group(records, edges.undirected, shift, starts.copy(), grouped)
        starts += spills[block].append(grouped)

    parallel_for(spill_block, len(spills), "Grouping edges", progress)
    return bounds


def _collect(
    spills: list[RecordFile],
    bounds: Counts,
    edges: Edges,
    shift: int,
    outputs: list[_Output],
    progress: Progress,
) -> Counts:
    """Sort each bucket into the output files, and return the offsets."""
    sizes = np.diff(bounds).sum(axis=0)
    starts = np.cumsum(sizes) - sizes
    offsets = np.zeros(edges.vertices + 1, np.int64)
    descriptors = np.array([each.fileno() for each in spills], np.int64)

    def pieces(bucket: int) -> Iterator[Records]:
        return read_pieces(descriptors, bounds[:, bucket : bucket + 2], edges.words)

    def sort_bucket(bucket: int) -> None:
        lowest = bucket << shift
        # A vertex's entry holds its degree, then the position of its next edge, and finally its
        # end.
        cursors = offsets[1 + lowest : 1 + lowest + (1 << shift)]
        if sizes[bucket]:
            for records in pieces(bucket):
                _count_degrees(records, lowest, cursors)
            cursors[:] = np.cumsum(cursors) - cursors
            parts = [output.words(int(starts[bucket]), int(sizes[bucket])) for output in outputs]
            for records in pieces(bucket):
                _place(records, lowest, cursors, parts[0], parts[-1])
        cursors += starts[bucket]

    parallel_for(sort_bucket, len(sizes), "Sorting edges", progress)
    return offsets


@jit
def _count_buckets(records: Records, mirror: bool, shift: int, counts: Counts) -> None:
    for i in range(len(records)):
        source, target = records[i, 0], records[i, 1]
        counts[source >> shift] += 1
        if mirror and source != target:
            counts[target >> shift] += 1


@jit
def _group(records: Records, mirror: bool, shift: int, cursors: Counts, out: Records) -> None:
    for i in range(len(records)):
        source, target = records[i, 0], records[i, 1]
        for _ in range(2 if mirror and source != target else 1):
            position = cursors[source >> shift]
            cursors[source >> shift] = position + 1
            out[position, 0] = source
            out[position, 1] = target
            for word in range(2, out.shape[1]):
                out[position, word] = records[i, word]
            source, target = target, source


@jit
def _count_degrees(records: Records, lowest: int, degrees: Counts) -> None:
    for i in range(len(records)):
        degrees[records[i, 0] - lowest] += 1


@jit
def _place(
    records: Records, lowest: int, cursors: Counts, neighbours: Records, weights: Records
) -> None:
    """Scatter the records to their positions. `weights` is unused if the records have none."""
    for i in range(len(records)):
        vertex = records[i, 0] - lowest
        position = cursors[vertex]
        cursors[vertex] = position + 1
        neighbours[position, 0] = records[i, 1]
        for word in range(2, records.shape[1]):
            weights[position, word - 2] = records[i, word]
