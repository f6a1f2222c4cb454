"""Edges in any order, as the readers hand them to the sort."""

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

WORD_BYTES = 4

# A row for each edge: its source, its target, and the one or two words of its weight if it has one.
Records = NDArray[np.uint32]


@dataclass(frozen=True)
class Edges:
    """Threads may call `read(start, stop)` at the same time."""

    vertices: int
    count: int
    read: Callable[[int, int], Records]
    ids: NDArray[np.uint64] | None = None
    undirected: bool = False
    weight_dtype: np.dtype[Any] | None = None  # with None, words after the ends are left out
    remarks: Remarks = field(default_factory=Remarks)

    @property
    def words(self) -> int:
        return 2 if self.weight_dtype is None else 2 + self.weight_dtype.itemsize // WORD_BYTES


def with_weights(ends: Records, weights: NDArray[Any] | None) -> Records:
    if weights is None:
        return ends
    return np.hstack([ends, weights.reshape(-1, 1).view(np.uint32)])


class RecordFile:
    """Records of one width in a scratch file. Threads may append and read at the same time."""

    def __init__(self, file: IO[bytes]) -> None:
        self.count = 0
        self._words = 2
        self._file = file
        self._appending = threading.Lock()

    def append(self, records: Records) -> int:
        """Returns the position of the first record."""
        with self._appending:
            self._words = records.shape[1]
            self._file.write(records.reshape(-1).data)
            self._file.flush()
            self.count += len(records)
            return self.count - len(records)

    def read(self, start: int, stop: int) -> Records:
        records = np.empty((stop - start, self._words), np.uint32)
        position = start * self._words * WORD_BYTES
        if os.preadv(self._file.fileno(), [records.data], position) != records.nbytes:
            raise StorageError("a scratch file was cut short while the graph was being built")
        return records


@contextmanager
def record_file(folder: Path) -> Iterator[RecordFile]:
    """The file has no name, so not even a killed process leaves it behind."""
    with tempfile.TemporaryFile(dir=folder) as file:
        yield RecordFile(file)
