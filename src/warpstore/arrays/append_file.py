"""Rows that kernels read through a cache, while the host adds runs of them past it."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.arrays.formats.npy import Layout
from warpstore.arrays.gather import gather
from warpstore.arrays.indexing import Selection
from warpstore.arrays.sources import Source, plain
from warpstore.backends.protocol import Memory, Stream
from warpstore.io import datafile, syscalls
from warpstore.io.datafile import DataFile
from warpstore.io.parallel import meanwhile, overlapped
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.memory import as_numpy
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
        device: Device,
    ) -> None:
        self._file, self._row_shape, self._dtype = file, row_shape, dtype
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self._cache = Cache(cache_size, page_size=PAGE_BYTES, device=device)
        self.pool, self._runtime = self._cache._pool, device._runtime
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
            handle.paged.chooser.nbytes = size
            self._reach, self._array = reach, Array(self._cache, handle)
        return self._array

    def take(self, indices: Buffer, out: Buffer, stream: Stream) -> None:
        """The index MOST_ROWS gives zeros."""
        with self._runtime.lock:
            gather(self.array, Selection(indices.shape, indices), out, stream, allows_strays=True)

    def writing(
        self, runs: Sequence[range], rows: Buffer, stream: Stream
    ) -> AbstractContextManager[None]:
        """Deal `rows` to the runs by the end of a block. The rest of their pages become zeros."""
        spans = [range(run.start * self._row_bytes, run.stop * self._row_bytes) for run in runs]
        pages = [(span.start // PAGE_BYTES, -(-span.stop // PAGE_BYTES)) for span in spans]
        self._runtime.drain(stream)
        with self._runtime.idle(self.pool):
            if (size := max(end for _, end in pages) * PAGE_BYTES) > self._file.size:
                self.resize(size)
            self.pool.forget_pages(self.array._opened(), pages)
        count = min(1 + rows.nbytes // _PIECE_BYTES, _MOST_WRITERS)

        def write() -> None:
            with pinned.borrowed(self._runtime.backend, _PIECE_BYTES, count) as buffers:
                writes = self._writes(spans, rows._memory.address, buffers)
                collections.deque(overlapped(writes, count), maxlen=0)

        return meanwhile(write, is_worth_a_thread=count > 1)

    def resize(self, size: int) -> None:
        with self._runtime.exclusive(self.pool):
            if self._array is not None and size > self._reach:
                self._let_go()
            self._file.resize(size)
            self.array._opened().paged.chooser.nbytes = size

    def close(self) -> None:
        """Unless the pool `has_leaked`, the file is then free. It raises no kernel's error."""
        with self._runtime.exclusive(self.pool):
            self._cache._release()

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
        turns, stream = itertools.cycle(buffers), self._runtime.backend.side_stream()
        for span in spans:
            for base in range(span.start & -_PIECE_BYTES, span.stop, _PIECE_BYTES):
                begin, end = max(base, span.start), min(base + _PIECE_BYTES, span.stop)
                position, buffer = begin & -PAGE_BYTES, next(turns)
                pages = as_numpy(buffer, np.uint8)[
                    : (end - position + PAGE_BYTES - 1) & -PAGE_BYTES
                ]
                pages[: begin - position] = pages[end - position :] = 0
                target = buffer.address + begin - position
                self._runtime.backend.download(target, source, end - begin, stream)
                source += end - begin
                yield functools.partial(self._write, position, len(pages), buffer.address)

    def _write(self, position: int, nbytes: int, source: int) -> None:
        if status := syscalls.write_for_sync(self._file.record, position, nbytes, source):
            raise datafile.failure(status)
