"""Unsorted edge records, which the readers pass to the sort."""

import errno
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import StorageError
from warpstore.graph.csr import Remarks
from warpstore.io.syscalls import last_errno
from warpstore.native import intrinsics
from warpstore.native.decorators import jit

WORD_BYTES = 4

_RECORDS_AT_ONCE = 1 << 16  # sized to stay in a core's cache
_EINTR = errno.EINTR
_pread = intrinsics.libc("pread")

# A row for each edge: its source, its target, and the one or two words of its weight if it has one.
Records = NDArray[np.uint32]


@dataclass(frozen=True)
class Edges:
    """A source of `count` unsorted edges. `read(start, stop)` is thread-safe."""

    vertices: int
    count: int
    read: Callable[[int, int], Records]
    ids: NDArray[np.uint64] | None = None
    undirected: bool = False
    weight_dtype: np.dtype[Any] | None = None  # if None, words after the endpoints are ignored
    remarks: Remarks = field(default_factory=Remarks)

    @property
    def words(self) -> int:
        return 2 if self.weight_dtype is None else 2 + self.weight_dtype.itemsize // WORD_BYTES


def with_weights(ends: Records, weights: NDArray[Any] | None) -> Records:
    if weights is None:
        return ends
    return np.hstack([ends, weights.reshape(-1, 1).view(np.uint32)])


class RecordFile:
    """Fixed-width records in a scratch file. Appends and reads are thread-safe."""

    def __init__(self, file: IO[bytes]) -> None:
        self.count = 0
        self._words = 2
        self._file = file
        self._appending = threading.Lock()

    def append(self, records: Records) -> int:
        """Append the records, and return the position of the first."""
        with self._appending:
            self._words = records.shape[1]
            self._file.write(records.reshape(-1).data)
            self._file.flush()
            self.count += len(records)
            return self.count - len(records)

    def read(self, start: int, stop: int) -> Records:
        (records,) = read_pieces(np.array([self.fileno()]), np.array([[start, stop]]), self._words)
        return records

    def fileno(self) -> int:
        return self._file.fileno()


@contextmanager
def record_file(folder: Path) -> Iterator[RecordFile]:
    """Yield an anonymous RecordFile, which not even a killed process leaves behind."""
    with tempfile.TemporaryFile(dir=folder) as file:
        yield RecordFile(file)


def read_pieces(
    descriptors: NDArray[np.int64], bounds: NDArray[np.int64], words: int
) -> Iterator[Records]:
    """Read pieces of RecordFiles, and yield them in order, concatenated into batches.

    Piece `k` is the records from `bounds[k, 0]` up to `bounds[k, 1]` in `descriptors[k]`. A large
    graph has millions of pieces, too many for a Python call each.
    """
    counts, record_bytes = bounds[:, 1] - bounds[:, 0], words * WORD_BYTES
    pieces = np.column_stack([descriptors, bounds[:, 0] * record_bytes, counts * record_bytes])
    cuts = np.flatnonzero(np.diff(np.cumsum(counts) // _RECORDS_AT_ONCE)) + 1
    for group in np.split(pieces, cuts):
        records = np.empty((group[:, 2].sum() // record_bytes, words), np.uint32)
        if (code := _read_into(records.ctypes.data, group)) < 0:
            raise StorageError("a scratch file was cut short while the graph was being built")
        if code:
            raise StorageError(code, f"a scratch file could not be read: {os.strerror(code)}")
        yield records


@jit
def _read_into(target: int, pieces: NDArray[np.int64]) -> int:
    """Read the pieces to `target`. Return zero, an errno, or -1 for an early end of file."""
    for k in range(len(pieces)):
        position, end = pieces[k, 1], pieces[k, 1] + pieces[k, 2]
        while position < end:
            count = _pread(pieces[k, 0], target, end - position, position)
            if count > 0:
                target, position = target + count, position + count
            elif count == 0 or last_errno() != _EINTR:
                return last_errno() if count else -1
    return 0
