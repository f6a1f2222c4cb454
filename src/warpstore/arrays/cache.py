"""The page cache, as Python sees it."""

import os
from collections.abc import Iterable, Sequence

from numpy.typing import DTypeLike

from warpstore.arrays.array import Array, handle_of, page_cache_of
from warpstore.arrays.slots import MOST_SLOTS
from warpstore.arrays.stats import Stats
from warpstore.runtime.closing import Closing
from warpstore.runtime.device import Device, as_device
from warpstore.runtime.queue import runtime_of
from warpstore.runtime.tracing import compilable
from warpstore.sizes import format_size, parse_size

Path = str | os.PathLike[str]

_SMALLEST_PAGE, _LARGEST_PAGE = 512, 2 << 20
_FEWEST_PAGES = 8


@compilable
class Cache(Closing):
    """Pages of files, in `size` bytes of a device's memory that all of its arrays share."""

    def __init__(
        self,
        size: int | str,
        *,
        page_size: int | str = 4096,
        io: str = "auto",
        device: Device | str | None = None,
    ) -> None:
        # It loads Numba, which a program with no cache need not wait for.
        from warpstore.arrays.open import Opener
        from warpstore.arrays.page_cache import PageCache

        page_size = parse_size(page_size)
        if page_size.bit_count() != 1 or not _SMALLEST_PAGE <= page_size <= _LARGEST_PAGE:
            raise ValueError(f"a page size is a power of two from 512 B to 2 MiB, not {page_size}")
        pages = pages_in(size, page_size)
        if io not in ("auto", "direct"):
            raise ValueError(f"io must be 'auto' or 'direct', not {io!r}")
        device = as_device(device)
        self._capacity = pages * page_size
        self._runtime = runtime_of(device)
        self._runtime.raise_errors()
        self._pool = PageCache(device, pages, page_size, direct=io == "direct")
        self._pool.release_with(self)
        self._opener = Opener(self._pool)

    @property
    def capacity(self) -> int:
        """The size in bytes, rounded down to whole pages."""
        return self._capacity

    def open(
        self,
        path: Path | Iterable[Path],
        *,
        mode: str = "r",
        dtype: DTypeLike | None = None,
        offset: int = 0,
        shape: int | Sequence[int] | None = None,
        name: str | None = None,
    ) -> Array:
        """A .npy file, a safetensors tensor by `name`, a set by its paths, or a raw file.

        A raw file needs its `dtype`. One length in its `shape` may be -1.
        """
        if mode not in ("r", "r+"):
            raise ValueError(f"mode must be 'r' or 'r+', not {mode!r}; create() makes a new file")
        self._runtime.raise_errors()  # which closes the caches that have been dropped
        with self._pool.lock:
            handle = self._opener.open(path, dtype, offset, shape, name, writes=mode == "r+")
            return Array(self, self._pool, handle)

    def create(
        self,
        path: Path | Iterable[Path],
        shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        layout: str | None = None,
        overwrite: bool = False,
    ) -> Array:
        """Create a writable file of zeros in its suffix's format, or with several paths a set."""
        self._runtime.raise_errors()  # which closes the caches that have been dropped
        with self._pool.lock:
            return Array(
                self, self._pool, self._opener.create(path, shape, dtype, layout, overwrite)
            )

    def concatenate(self, arrays: Iterable[Array]) -> Array:
        """One array over these, along the first axis. It is writable if they all are."""
        parts = [] if isinstance(arrays, Array) else list(arrays)
        if isinstance(arrays, Array) or not all(isinstance(each, Array) for each in parts):
            raise TypeError("concatenate takes a list of Arrays, such as those that open gives")
        if any(page_cache_of(each) is not self._pool for each in parts):
            raise ValueError("only arrays of this cache can be concatenated")
        self._runtime.raise_errors()  # which closes the caches that have been dropped
        with self._pool.lock:
            return Array(
                self, self._pool, self._opener.concatenate([handle_of(each) for each in parts])
            )

    def flush(self) -> None:
        """Wait for the launches on the cache, and return when all that they wrote is on disk.

        Raises StorageError if any write before it is not in its file.
        """
        with self._pool.exclusive():
            self._pool.flush()

    def stats(self, *, reset: bool = False) -> Stats:
        """Counts since the last reset, once the launches on the cache are done.

        They include arrays that have been closed. A reset here resets each array's too.
        """
        with self._pool.idle():
            return self._pool.stats(reset=reset)

    def close(self) -> None:
        """Wait for the launches on the cache, flush and close its arrays, and free its memory."""
        with self._pool.exclusive():
            records = self._pool.records
            try:
                self._pool.close_writers()
                self._runtime.raise_errors(records)
            finally:
                self._pool.finish_closing()

    def __repr__(self) -> str:
        return f"Cache({format_size(self._capacity)!r}, device={self._pool.device.name!r})"


def pages_in(size: int | str, page_size: int) -> int:
    nbytes = parse_size(size)
    pages = nbytes // page_size
    if not _FEWEST_PAGES <= pages <= MOST_SLOTS:
        raise ValueError(
            f"a cache holds from {_FEWEST_PAGES} to 2**30 pages, "
            f"and {format_size(nbytes)} is {pages:,} pages of {format_size(page_size)}"
        )
    return pages
