"""Rows that kernels read through a cache, while the host appends runs of them to the file."""

import collections
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.arrays.array import Array, handle_of
from warpstore.arrays.cache import pages_in
from warpstore.arrays.formats.npy import Layout
from warpstore.arrays.gather import gather
from warpstore.arrays.indexing import Selection
from warpstore.arrays.page_cache import PageCache
from warpstore.arrays.sources import Source, plain
from warpstore.backends.protocol import Memory
from warpstore.io import datafile, file_table, syscalls
from warpstore.io.datafile import DataFile
from warpstore.io.parallel import in_background, overlapped
from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.service import pinned

PAGE_BYTES = 4096
MOST_ROWS = 2**32 - 1
LEAST_REACH = 1 << 30  # bytes. Extending the array empties the cache, so it takes long steps

_PIECE_BYTES = 4 << 20
_MOST_WRITERS = 4
_GROWTH_SHARE = 4  # the file grows by up to a quarter more than it must


class AppendFile:
    """A raw file of rows, with a cache of its own. The file stays its owner's to sync and close.

    One thread at a time writes, and fills each segment of `segment_rows` in ascending order.
    Kernels must not read ahead in the file, or read a page while it is being written. No write or
    resize holds the lock.
    """

    def __init__(
        self,
        file: DataFile,
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        segment_rows: int,
        cache_size: int | str,
        owner: Resource,
    ) -> None:
        self._file, self._row_shape, self._dtype, self._owner = file, row_shape, dtype, owner
        self._row_bytes, self._segment_rows = math.prod(row_shape) * dtype.itemsize, segment_rows
        self.cache = PageCache(
            owner.device, pages_in(cache_size, PAGE_BYTES), PAGE_BYTES, direct=False, parent=owner
        )
        self.cache.release_with(self)
        self._array: Array | None = None
        self._reach = 0  # the bytes that the array spans
        self._uncached = range(0)  # unwritten pages of the last run's segment
        self.cache.sources.hold(self._source(0), writes=False)  # so the cache never closes the file

    @property
    def array(self) -> Array:
        """The rows, with room for a writer to grow the file. The caller holds the lock."""
        return self._open_array(self._file.size) if self._array is None else self._array

    def take(self, indices: Buffer, out: Buffer, queue: Queue) -> None:
        """Start gathering rows into `out`. The index MOST_ROWS gives zeros."""
        with self.cache.lock:
            array, chosen = self.array, Selection(indices.shape, indices)
            gather(array, handle_of(array), chosen, out, queue, allows_out_of_range=True)

    def reserve(self, runs: Sequence[range]) -> None:
        """Grow the file to hold the runs, and evict their pages' old contents from the cache.

        Both go on to the rest of a segment, so that most small writes need neither.
        """
        stale, uncached, size = [], self._uncached, self._file.size
        for run in runs:
            first, end = run.start * self._row_bytes // PAGE_BYTES, self._pages(run.stop)
            limit = self._pages((run.start // self._segment_rows + 1) * self._segment_rows)
            if first < uncached.start or end > uncached.stop:
                stale.append((first, limit))
            if end * PAGE_BYTES > size:
                size = min(end + end // _GROWTH_SHARE, limit) * PAGE_BYTES
            uncached = range(end, limit)
        if size > self._file.size:
            self._grow(size)
        if stale:
            with self.cache.idle():
                handle = handle_of(self.array)
                pages = self._pages(handle.shape[0])
                self.cache.invalidate_pages(
                    handle, [(first, min(end, pages)) for first, end in stale]
                )
        self._uncached = uncached

    def write(self, run: range, pages: NDArray[np.uint8]) -> None:
        """Write a reserved run from aligned memory, in which it starts as far into a page."""
        position, skip = divmod(run.start * self._row_bytes, PAGE_BYTES)
        end = skip + len(run) * self._row_bytes
        nbytes = end + -end % PAGE_BYTES
        pages[:skip] = pages[end:nbytes] = 0
        self._write(position * PAGE_BYTES, nbytes, pages.ctypes.data)

    def writing(
        self, runs: Sequence[range], rows: Buffer, queue: Queue
    ) -> AbstractContextManager[None]:
        """Write `rows` to reserved runs during a block. The rest of their pages become zeros."""
        spans = [range(run.start * self._row_bytes, run.stop * self._row_bytes) for run in runs]
        queue.wait()
        self.cache.raise_errors()
        count = min(1 + rows.nbytes // _PIECE_BYTES, _MOST_WRITERS)

        def write() -> None:
            with pinned.buffers(self.cache.queue, _PIECE_BYTES, count) as buffers:
                writes = self._writes(spans, address(rows), buffers)
                collections.deque(overlapped(writes, count), maxlen=0)

        return in_background(write, use_thread=count > 1)

    def shrink(self, size: int) -> None:
        """Cut off the file's end, which no later kernel reads."""
        try:
            with self.cache.exclusive():
                # A read through the mapping touches the last page that this word gives.
                self._file.put(file_table.SIZE, size)
            self._file.resize(size)
        except KeyboardInterrupt:  # which may have come just after the cut
            if os.fstat(self._file.descriptor).st_size == size:
                self._file.size = size
            raise
        finally:
            self._file.put(file_table.SIZE, self._file.size)
        self._note_size()

    def close(self) -> None:
        """Free the cache, raising no kernel's error. Unless it `has_leaked`, the file is free."""
        with self.cache.exclusive():
            self.cache.finish_closing()

    def _grow(self, size: int) -> None:
        if size > self._reach:
            with self.cache.exclusive():
                try:
                    self._close_array()
                    self._open_array(size)
                finally:
                    self._owner.update_graphs()
        self._file.resize(size)
        self._note_size()

    def _note_size(self) -> None:
        with self.cache.lock:
            handle_of(self.array).paged.read_modes.nbytes = self._file.size

    def _open_array(self, size: int) -> Array:
        reach = max(2 * size, LEAST_REACH) if self._file.writers else size
        source = self._source(min(reach // self._row_bytes + 1, MOST_ROWS))
        self._file.map(source.layout.nbytes)
        handle = self.cache.add([source], source.layout.shape, writable=False)
        handle.paged.read_modes.nbytes = size
        self._reach, self._array = reach, Array(None, self.cache, handle)
        return self._array

    def _close_array(self) -> None:
        array, self._array, self._reach = self._array, None, 0
        if array is None:
            return
        try:
            array.close()
        finally:
            if self.cache.has_leaked:
                self._file.leak_mapping()

    def _pages(self, rows: int) -> int:
        return -(-rows * self._row_bytes // PAGE_BYTES)

    def _source(self, count: int) -> Source:
        return plain(self._file, Layout(0, (count, *self._row_shape), self._dtype))

    def _writes(
        self, spans: Sequence[range], source: int, buffers: Sequence[Memory]
    ) -> Iterator[Callable[[], None]]:
        free = itertools.cycle(buffers)
        for span in spans:
            for base in range(span.start & -_PIECE_BYTES, span.stop, _PIECE_BYTES):
                begin, end = max(base, span.start), min(base + _PIECE_BYTES, span.stop)
                position, buffer = begin & -PAGE_BYTES, next(free)
                pages = as_numpy(buffer, np.uint8)[
                    : (end - position + PAGE_BYTES - 1) & -PAGE_BYTES
                ]
                pages[: begin - position] = pages[end - position :] = 0
                self.cache.queue.copy_out(pages[begin - position : end - position], source)
                source += end - begin
                yield functools.partial(self._write, position, len(pages), buffer.address)

    def _write(self, position: int, nbytes: int, source: int) -> None:
        if status := syscalls.write_for_sync(self._file.record, position, nbytes, source):
            raise datafile.failure(status)
