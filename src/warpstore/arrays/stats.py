"""What a cache has done."""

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
COUNTERS, COUNTER_WORDS, STRIPES = 5, 8, 128


@dataclass(frozen=True, kw_only=True)
class PathStats:
    """What the host did with one file. The order is that of io/file_table.py."""

    reads: int
    bytes_read: int
    writes: int
    bytes_written: int
    errors: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A lookup is the lanes of a warp that want one page. It is a miss if it starts a read."""

    hits: int
    misses: int
    evictions: int
    bytes_read: int
    bytes_written: int
    paths: Mapping[str, PathStats] = field(repr=False, hash=False)


@dataclass(frozen=True)
class Tally:
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(COUNTERS, np.int64))
    paths: dict[str, NDArray[np.int64]] = field(default_factory=dict)

    @classmethod
    def of_files(cls, files: Iterable[DataFile]) -> Tally:
        tally = cls()
        for file in files:
            tally.absorb(file)
        return tally

    def absorb(self, file: DataFile) -> None:
        """In place, since a sum copies the paths, and there may be thousands."""
        self.paths[file.path] = self.paths.get(file.path, 0) + file.io_counters()

    def __add__(self, other: Tally) -> Tally:
        sums = {path: self.paths.get(path, 0) + counts for path, counts in other.paths.items()}
        return Tally(self.counts + other.counts, {**self.paths, **sums})

    def since(self, earlier: Tally) -> Stats:
        paths = {
            path: PathStats(**_named(PathStats, counts - earlier.paths.get(path, 0)))
            for path, counts in self.paths.items()
        }
        return Stats(**_named(Stats, self.counts - earlier.counts), paths=paths)


def _named(kind: type, counts: NDArray[np.int64]) -> dict[str, int]:
    names = (each.name for each in dataclasses.fields(kind))
    return dict(zip(names, counts.tolist(), strict=False))
