"""A cache's statistics."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from warpstore.io.datafile import DataFile

# ws::detail::Counters: the words in use, the words that it takes, and how many an array has.
COUNTERS, COUNTER_WORDS, STRIPES = 6, 8, 128


@dataclass(frozen=True, kw_only=True)
class PathStats:
    """The host's I/O on one file, not counting headers and labels.

    Attributes:
        reads: The number of reads.
        bytes_read: Their total size.
        writes: The number of writes.
        bytes_written: Their total size.
        errors: The failures, including reads that another replica then served.
    """

    # In the order of io/file_table.py.
    reads: int
    bytes_read: int
    writes: int
    bytes_written: int
    errors: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The counters of a Cache or an Array, since the last reset. Get one from `stats()`.

    The lanes of a warp that want the same page count as one lookup.

    Attributes:
        hits: Lookups that found their page, or waited for another's read of it.
        misses: Pages read, including prefetched ones, and rows read without their page.
        evictions: Pages dropped to make room, counted for the array that lost them.
        bytes_read: Bytes read from files.
        bytes_written: Bytes written back to files, counting replicas once.
        bytes_zero_copy: The part of `bytes_read` that kernels read straight from the OS cache.
        bytes_pinned: The bytes that they can now read so. A reset leaves it as it is.
        paths: The host's I/O on each file, by the path with which it was first opened.
    """

    hits: int
    misses: int
    evictions: int
    bytes_read: int
    bytes_written: int
    bytes_zero_copy: int
    bytes_pinned: int
    paths: Mapping[str, PathStats] = field(repr=False, hash=False)


@dataclass(frozen=True)
class Counts:
    """Running totals: the device's counters, and each file's."""

    device: NDArray[np.int64] = field(default_factory=lambda: np.zeros(COUNTERS, np.int64))
    paths: dict[str, NDArray[np.int64]] = field(default_factory=dict)

    @classmethod
    def of_files(cls, files: Iterable[DataFile]) -> Counts:
        counts = cls()
        for file in files:
            counts.add_file(file)
        return counts

    def add_file(self, file: DataFile) -> None:
        """Add a file's counters in place, since a sum copies the paths, which may be many."""
        self.paths[file.path] = self.paths.get(file.path, 0) + file.io_counters()

    def __add__(self, other: Counts) -> Counts:
        sums = {path: self.paths.get(path, 0) + counts for path, counts in other.paths.items()}
        return Counts(self.device + other.device, {**self.paths, **sums})

    def since(self, earlier: Counts, bytes_pinned: int) -> Stats:
        paths = {
            path: PathStats(**_named(PathStats, counts - earlier.paths.get(path, 0)))
            for path, counts in self.paths.items()
        }
        counts = _named(Stats, self.device - earlier.device)
        return Stats(**counts, bytes_pinned=bytes_pinned, paths=paths)


def _named(kind: type, counts: NDArray[np.int64]) -> dict[str, int]:
    names = (each.name for each in dataclasses.fields(kind))
    return dict(zip(names, counts.tolist(), strict=False))
