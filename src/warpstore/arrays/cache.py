"""The page cache, as Python sees it."""

import os
from collections.abc import Sequence
from typing import Self

from numpy.typing import DTypeLike

from warpstore.arrays.array import Array
from warpstore.arrays.slots import MOST_SLOTS
from warpstore.arrays.stats import Stats, as_stats
from warpstore.devices.device import Device
from warpstore.devices.device import device as open_device
from warpstore.sizes import format_size, parse_size

_SMALLEST_PAGE, _LARGEST_PAGE = 512, 2 << 20
_FEWEST_PAGES = 8


class Cache:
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
        from warpstore.arrays.pool import Pool

        page_size = parse_size(page_size)
        if page_size.bit_count() != 1 or not _SMALLEST_PAGE <= page_size <= _LARGEST_PAGE:
            raise ValueError(f"a page size is a power of two from 512 B to 2 MiB, not {page_size}")
        pages = parse_size(size) // page_size
        if not _FEWEST_PAGES <= pages <= MOST_SLOTS:
            raise ValueError(
                f"a cache holds from {_FEWEST_PAGES} to 2**30 pages, "
                f"and {size!r} is {pages} pages of {format_size(page_size)}"
            )
        if io != "auto":
            raise ValueError(f"io must be 'auto', not {io!r}")
        device = device if isinstance(device, Device) else open_device(device)
        self._capacity = pages * page_size
        self._runtime = device._runtime
        with self._runtime.lock:
            self._runtime.check()
            self._pool = Pool(device, pages, page_size)
            self._release = self._runtime.finalize(self, self._pool.release)

    @property
    def capacity(self) -> int:
        """The size in bytes, rounded down to whole pages."""
        return self._capacity

    def open(
        self,
        path: str | os.PathLike[str],
        *,
        mode: str = "r",
        dtype: DTypeLike | None = None,
        offset: int = 0,
        shape: int | Sequence[int] | None = None,
    ) -> Array:
        """A .npy file, or with `dtype` a raw one. One length in `shape` may be -1."""
        if mode != "r":
            raise ValueError(f"mode must be 'r', not {mode!r}")
        with self._runtime.lock:
            self._runtime.check()
            return Array(self, self._pool.open(path, dtype, offset, shape))

    def stats(self, *, reset: bool = False) -> Stats:
        """Counts since the last reset, once the launches on the cache are done.

        They include arrays that have been closed. A reset here resets each array's too.
        """
        pool = self._pool
        self._runtime.wait_for_leases(pool)
        with self._runtime.lock:
            self._runtime.check()
            counts, before = pool.counts(reset=reset), pool.counts_at_reset
            if reset:
                pool.counts_at_reset = counts
        return as_stats(counts - before)

    def close(self) -> None:
        """Wait for the launches on the cache, close its arrays and free its memory."""
        self._runtime.wait_for_leases(self._pool)
        with self._runtime.lock:
            self._runtime.wait_for_leases(self._pool)  # any that another thread made meanwhile
            try:
                self._runtime.check()
            finally:
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        with self._runtime.leaving(exception):
            self.close()

    def __repr__(self) -> str:
        return f"Cache({format_size(self._capacity)!r}, device={self._pool.device.name!r})"
