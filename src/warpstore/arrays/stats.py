"""What a cache has done."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# ws::detail::Counters, as its four words.
Counts = NDArray[np.uint64]
COUNTERS = 4
STRIPES = 128


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A lookup is the lanes of a warp that want one page. It is a miss if it starts a read."""

    hits: int
    misses: int
    evictions: int
    bytes_read: int
    bytes_written: int


def no_counts() -> Counts:
    return np.zeros(COUNTERS, np.uint64)


def as_stats(counts: Counts) -> Stats:
    hits, misses, evictions, read = counts.tolist()
    return Stats(hits=hits, misses=misses, evictions=evictions, bytes_read=read, bytes_written=0)
