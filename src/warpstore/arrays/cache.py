"""The public Cache."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

from numpy.typing import DTypeLike

from warpstore.arrays.array import Array, handle_of, page_cache_of
from warpstore.arrays.slots import MOST_SLOTS
from warpstore.arrays.stats import Stats
from warpstore.runtime.closing import Closing
from warpstore.runtime.device import Device, as_device
from warpstore.runtime.queue import queue_for, runtime_of
from warpstore.runtime.tracing import compilable
from warpstore.sizes import format_size, parse_size

Path = str | os.PathLike[str]

_SMALLEST_PAGE, _LARGEST_PAGE = 512, 2 << 20
_FEWEST_PAGES = 8


@compilable
class Cache(Closing):
    """A page cache in a device's memory, which all the arrays that it opens share.

    Any thread may use it. As a context manager, it closes at the end of the block.

    Args:
        size: The memory for pages, in bytes or as text such as "2GiB". At least 8 pages.
        page_size: A power of two from 512 B to 2 MiB.
        io: "auto" chooses how to read each file, and "direct" bypasses the OS cache.
        device: A Device or its name. None is the default device.

    Raises:
        ValueError: A size or `io` is not allowed.
        CapacityError: The device has no room for it.
        DeviceError: A CUDA graph is being captured.
    """

    def __init__(
        self,
        size: int | str,
        *,
        page_size: int | str = 4096,
        io: str = "auto",
        device: Device | str | None = None,
    ) -> None:
        # It loads Numba, which a program with no cache need not wait for.
        from warpstore.arrays.page_cache import PageCache

        page_size = parse_size(page_size)
        if page_size.bit_count() != 1 or not _SMALLEST_PAGE <= page_size <= _LARGEST_PAGE:
            raise ValueError(f"a page size is a power of two from 512 B to 2 MiB, not {page_size}")
        pages = pages_in(size, page_size)
        if io not in ("auto", "direct"):
            raise ValueError(f"io must be 'auto' or 'direct', not {io!r}")
        device = as_device(device)
        queue_for(device).refuse_capture("Cache()")
        self._capacity = pages * page_size
        self._runtime = runtime_of(device)
        self._runtime.raise_errors()
        self._page_cache = PageCache(device, pages, page_size, direct=io == "direct")
        self._page_cache.release_with(self)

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
        """Open a .npy file, a safetensors tensor, a raw file, or a striped or replicated set.

        Args:
            path: The file, or a list of all of a set's files in any order.
            mode: "r" to read, or "r+" to write too.
            dtype: The type of a raw file's elements.
            offset: Where a raw file's data starts, in bytes.
            shape: A raw file's shape, in which one length may be -1. None makes it flat.
            name: Which tensor of a safetensors file.

        Returns:
            The Array. It has read only the header so far.

        Raises:
            FileNotFoundError: There is no such file.
            FormatError: The file is damaged, or is not what the arguments say.
            StorageError: It cannot be read, or for "r+" another cache is writing it.
            ValueError: The arguments do not go together, or the cache is closed.
            DeviceError: A CUDA graph is being captured.
        """
        from warpstore.arrays.open import open_array

        if mode not in ("r", "r+"):
            raise ValueError(f"mode must be 'r' or 'r+', not {mode!r}; create() makes a new file")
        with self._opening("open()"):
            handle = open_array(
                self._page_cache, path, dtype, offset, shape, name, writes=mode == "r+"
            )
            return Array(self, self._page_cache, handle)

    def create(
        self,
        path: Path | Iterable[Path],
        shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        layout: str | None = None,
        overwrite: bool = False,
    ) -> Array:
        """Create a sparse file of zeros, or a set of files, and open it for writing.

        The files appear whole or not at all.

        Args:
            path: The file, whose suffix chooses the format, or a list of paths for a set.
            shape: The length of each axis.
            dtype: The type of the elements.
            layout: For a set, "stripe" or "replicate".
            overwrite: Whether to replace files that exist.

        Returns:
            The writable Array.

        Raises:
            FileExistsError: A file exists, and `overwrite` is false.
            StorageError: A file cannot be made, or the one to replace has a writer.
            ValueError: The shape, suffix or layout is not allowed, or the cache is closed.
            DeviceError: A CUDA graph is being captured.
        """
        from warpstore.arrays.open import create_array

        with self._opening("create()"):
            handle = create_array(self._page_cache, path, shape, dtype, layout, overwrite)
            return Array(self, self._page_cache, handle)

    def concatenate(self, arrays: Iterable[Array]) -> Array:
        """Join arrays along their first axis, with no copy.

        Args:
            arrays: Open arrays of this cache, with the same dtype and the same further axes. They
                may be closed afterwards.

        Returns:
            One Array over their files. It is writable if they all are and no bytes appear twice.

        Raises:
            TypeError: `arrays` is not a list of Arrays.
            ValueError: There are none, they do not match, or one is closed or of another cache.
            DeviceError: A CUDA graph is being captured.
        """
        from warpstore.arrays.open import concatenate_arrays

        parts = [] if isinstance(arrays, Array) else list(arrays)
        if isinstance(arrays, Array) or not all(isinstance(each, Array) for each in parts):
            raise TypeError("concatenate takes a list of Arrays, such as those that open gives")
        if any(page_cache_of(each) is not self._page_cache for each in parts):
            raise ValueError("only arrays of this cache can be concatenated")
        with self._opening("concatenate()"):
            handle = concatenate_arrays(self._page_cache, [handle_of(each) for each in parts])
            return Array(self, self._page_cache, handle)

    def flush(self) -> None:
        """Wait for the launches on the cache, and write and sync all that they wrote.

        Other threads' launches go on during the sync.

        Raises:
            StorageError: A write before this call is not in its file.
            KernelError: A launch on one of the arrays failed.
            ValueError: The cache is closed.
            DeviceError: A CUDA graph is being captured.
        """
        queue_for(self._page_cache.device).refuse_capture("flush()")
        with self._page_cache.locked_for_io():
            self._page_cache.flush()

    def stats(self, *, reset: bool = False) -> Stats:
        """Wait for the launches on the cache, and return its counters.

        Args:
            reset: Whether to start counting from zero afterwards, in each array too.

        Returns:
            The counts since the last reset, including those of arrays that have been closed.

        Raises:
            KernelError, StorageError: A launch on one of the arrays failed.
            ValueError: The cache is closed.
            DeviceError: A CUDA graph is being captured.
        """
        queue_for(self._page_cache.device).refuse_capture("stats()")
        with self._page_cache.idle():
            return self._page_cache.stats(reset=reset)

    def close(self) -> None:
        """Wait for the launches on the cache, flush and close its arrays, and free its memory.

        Closing it again does nothing. A CUDA graph that uses it keeps the memory until the graph
        is destroyed, and its replays fail.

        Raises:
            StorageError: A write is not in its file. The cache is closed all the same.
            KernelError: A launch on one of the arrays failed. The cache is closed all the same.
            ValueError: A view of one of the arrays is open.
        """
        with self._page_cache.locked_for_io():
            self._page_cache.close_all()

    def __repr__(self) -> str:
        return f"Cache({format_size(self._capacity)!r}, device={self._page_cache.device.name!r})"

    @contextlib.contextmanager
    def _opening(self, call: str) -> Iterator[None]:
        queue_for(self._page_cache.device).refuse_capture(call)
        self._runtime.raise_errors()  # which closes the caches that have been dropped
        with self._page_cache.io_lock:
            yield


def pages_in(size: int | str, page_size: int) -> int:
    """Return how many pages a cache of this size holds, or raise if that is not allowed."""
    nbytes = parse_size(size)
    pages = nbytes // page_size
    if not _FEWEST_PAGES <= pages <= MOST_SLOTS:
        raise ValueError(
            f"a cache holds from {_FEWEST_PAGES} to 2**30 pages, "
            f"and {format_size(nbytes)} is {pages:,} pages of {format_size(page_size)}"
        )
    return pages
