"""Rows that kernels read through a cache, while the host adds runs of them past it."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from warpstore.arrays.array import Array, handle_of
from warpstore.arrays.cache import pages_in
from warpstore.arrays.formats.npy import Layout
from warpstore.arrays.gather import gather
from warpstore.arrays.indexing import Selection
from warpstore.arrays.page_cache import PageCache
from warpstore.arrays.sources import Source, plain
from warpstore.backends.protocol import Memory
from warpstore.io import datafile, syscalls
from warpstore.io.datafile import DataFile
from warpstore.io.parallel import in_background, overlapped
from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.service import pinned

PAGE_BYTES = 4096
MOST_ROWS = 2**32 - 1
LEAST_REACH = 1 << 30  # bytes. Reaching further empties the cache, so it is done in long steps

_PIECE_BYTES = 4 << 20
_MOST_WRITERS = 4


class AppendFile:
    """A raw file of rows, with a cache of its own. The file stays its owner's to sync and close.

    Kernels must not read ahead in it, or read a page while it is being written.
    """

    def __init__(
        self,
        file: DataFile,
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        cache_size: int | str,
        owner: Resource,
    ) -> None:
        self._file, self._row_shape, self._dtype = file, row_shape, dtype
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self.pool = PageCache(
            owner.device, pages_in(cache_size, PAGE_BYTES), PAGE_BYTES, direct=False, parent=owner
        )
        self.pool.release_with(self)
        self._array: Array | None = None
        self._reach = 0
        self.pool.sources.hold(self._source(0), writes=False)  # for good, so the cache leaves it

    @property
    def array(self) -> Array:
        """It reaches past the end of a file that has a writer. The caller holds the lock."""
        if self._array is None:
            size = self._file.size
            reach = max(2 * size, LEAST_REACH) if self._file.writers else size
            source = self._source(min(reach // self._row_bytes + 1, MOST_ROWS))
            self._file.map(source.layout.nbytes)
            handle = self.pool.add([source], source.layout.shape, writable=False)
            handle.paged.read_modes.nbytes = size
            self._reach, self._array = reach, Array(None, self.pool, handle)
        return self._array

    def take(self, indices: Buffer, out: Buffer, queue: Queue) -> None:
        """The index MOST_ROWS gives zeros."""
        with self.pool.lock:
            gather(
                self.array,
                handle_of(self.array),
                Selection(indices.shape, indices),
                out,
                queue,
                allows_strays=True,
            )

    def writing(
        self, runs: Sequence[range], rows: Buffer, queue: Queue
    ) -> AbstractContextManager[None]:
        """Deal `rows` to the runs by the end of a block. The rest of their pages become zeros."""
        spans = [range(run.start * self._row_bytes, run.stop * self._row_bytes) for run in runs]
        pages = [(span.start // PAGE_BYTES, -(-span.stop // PAGE_BYTES)) for span in spans]
        queue.wait()
        with self.pool.idle():
            if (size := max(end for _, end in pages) * PAGE_BYTES) > self._file.size:
                self.resize(size)
            self.pool.forget_pages(handle_of(self.array), pages)
        count = min(1 + rows.nbytes // _PIECE_BYTES, _MOST_WRITERS)

        def write() -> None:
            with pinned.borrowed(self.pool.queue, _PIECE_BYTES, count) as buffers:
                writes = self._writes(spans, address(rows), buffers)
                collections.deque(overlapped(writes, count), maxlen=0)

        return in_background(write, use_thread=count > 1)

    def resize(self, size: int) -> None:
        with self.pool.exclusive():
            if self._array is not None and size > self._reach:
                self._let_go()
            self._file.resize(size)
            handle_of(self.array).paged.read_modes.nbytes = size

    def close(self) -> None:
        """Unless the pool `has_leaked`, the file is then free. It raises no kernel's error."""
        with self.pool.exclusive():
            self.pool.finish_closing()

    def _let_go(self) -> None:
        array, self._array = self._array, None
        assert array is not None
        try:
            array.close()
        finally:
            if self.pool.has_leaked:
                self._file.leak_mapping()

    def _source(self, count: int) -> Source:
        return plain(self._file, Layout(0, (count, *self._row_shape), self._dtype))

    def _writes(
        self, spans: Sequence[range], source: int, buffers: Sequence[Memory]
    ) -> Iterator[Callable[[], None]]:
        turns = itertools.cycle(buffers)
        for span in spans:
            for base in range(span.start & -_PIECE_BYTES, span.stop, _PIECE_BYTES):
                begin, end = max(base, span.start), min(base + _PIECE_BYTES, span.stop)
                position, buffer = begin & -PAGE_BYTES, next(turns)
                pages = as_numpy(buffer, np.uint8)[
                    : (end - position + PAGE_BYTES - 1) & -PAGE_BYTES
                ]
                pages[: begin - position] = pages[end - position :] = 0
                self.pool.queue.copy_out(pages[begin - position : end - position], source)
                source += end - begin
                yield functools.partial(self._write, position, len(pages), buffer.address)

    def _write(self, position: int, nbytes: int, source: int) -> None:
        if status := syscalls.write_for_sync(self._file.record, position, nbytes, source):
            raise datafile.failure(status)
