"""A log's partitions in a device's memory. The device side is include/warpstore/partition.cuh."""

import contextlib
import enum
import struct
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from warpstore.backends.protocol import Memory
from warpstore.log import frames
from warpstore.log.format import Description
from warpstore.log.replay import Pieces
from warpstore.runtime.arguments import Address
from warpstore.runtime.buffer import address
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import Queue
from warpstore.service import pinned

_WORD = np.dtype(np.uint32)
_WARP, _BLOCK_THREADS = 32, 256
# Bytes. Fresh memory takes longer to fault in than to fill, but pinned memory is never freed.
_PINNED_SIZES = range(1 << 20, (32 << 20) + 1)


class Column(enum.IntEnum):
    """A word for each partition, in the order of ws::detail::Partitions."""

    SIZES = 0
    KEPT = 1
    TOPS = 2  # this and the rest in a shared log only
    STABLE_SIZES = 3
    COMMITS = 4


class Partitions:
    """The data and counters. Each call but `move` is synchronous. No kernel may be using them."""

    def __init__(self, queue: Queue, description: Description) -> None:
        self._queue, self._description = queue, description
        self._count = description.partitions
        self._words_each = -(-description.capacity // 4)
        self._group_shift = 0 if description.shared else (min(self._count, _WARP) - 1).bit_length()
        places = -(-self._count >> self._group_shift) << self._group_shift
        self._words = queue.empty((places * self._words_each,), _WORD)
        self._columns = list(Column) if description.shared else [Column.SIZES, Column.KEPT]
        nbytes = 8 * self._count * len(self._columns)
        self._states = self._queue.allocate(nbytes, zeroed=True)
        self._pieces = self._queue.allocate(frames.PIECE_BYTES)
        self._wait()
        # Compiled now, since the last commit may come as Python exits.
        queue.kernel("log/partitions.move<false>")

    def describe(self) -> bytes:
        """Return a ws::detail::Partitions."""
        columns = (self._address(each) if each in self._columns else 0 for each in Column)
        return self._layout() + struct.pack(
            "<7Q", self._count, self._description.capacity, *columns
        )

    def get(self, column: Column, first: int = 0, count: int | None = None) -> NDArray[np.int64]:
        values = np.empty(self._count if count is None else count, np.int64)
        source = self._address(column) + 8 * first
        self._queue.copy_out(values, source)
        return values

    def set(self, column: Column, values: NDArray[np.int64]) -> None:
        self._queue.copy_in(self._address(column), values)
        self._wait()

    def set_committed_sizes(self, sizes: NDArray[np.int64]) -> None:
        for column in self._columns[: Column.STABLE_SIZES]:
            self.set(column, sizes)

    def save_stable_sizes(self) -> None:
        """Save the sizes for `repair`, before a launch that may be stopped at any instruction."""
        if self._description.shared:
            self.set(Column.STABLE_SIZES, self.sizes())

    def repair(self) -> tuple[bool, int]:
        """After a kernel was stopped, unlock the partitions and cut off any holes.

        Return whether that was needed, and the bytes of finished appends that went with the holes.
        """
        if not self._description.shared:
            return False, 0
        sizes, tops = self.sizes(), self.get(Column.TOPS)
        whole = np.where(sizes == tops, sizes, self.get(Column.STABLE_SIZES))
        self.set(Column.SIZES, whole)
        self.set(Column.TOPS, whole)
        return not np.array_equal(sizes, tops), int(np.maximum(sizes - whole, 0).sum())

    def clear(self) -> None:
        self._queue.clear(self._states.address, self._states.nbytes)
        self._wait()

    def sizes(self) -> NDArray[np.int64]:
        return self.get(Column.SIZES)

    @contextlib.contextmanager
    def sizes_and_kept(self) -> Iterator[NDArray[np.int64]]:
        """Yield the first two columns, as rows that are valid until the block ends."""
        nbytes = 2 * 8 * self._count
        with contextlib.ExitStack() as stack:
            if nbytes in _PINNED_SIZES:
                size = 1 << (nbytes - 1).bit_length()
                (memory,) = stack.enter_context(pinned.buffers(self._queue, size, 1))
                both = as_numpy(memory, np.int64)[: 2 * self._count]
            else:
                both = np.empty(2 * self._count, np.int64)
            self._queue.copy_out(both, self._states.address)
            yield both.reshape(2, -1)

    def read(self, partition: int) -> NDArray[np.uint8]:
        nbytes = int(self.get(Column.SIZES, partition, 1)[0])
        starts = np.arange(0, nbytes, frames.LONGEST_ENTRY)
        pieces = np.empty(len(starts), frames.PIECE)
        pieces["partition"], pieces["kept"], pieces["place"] = partition, starts, starts
        pieces["nbytes"] = np.minimum(nbytes - starts, frames.LONGEST_ENTRY)
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            target = self._queue.allocate(-(-nbytes // 4) * 4)
            self.move(pieces, target, into_partitions=False)
            self._queue.copy_out(data, target.address)
        return data

    def move(
        self, pieces: Pieces, memory: Memory, *, into_partitions: bool
    ) -> Callable[[], object]:
        """Start copying pieces to or from `memory`, and return a function that waits for it."""
        if not len(pieces):
            return self._wait
        if self._pieces.nbytes < pieces.nbytes:
            self._pieces = self._queue.allocate(pieces.nbytes)
        self._queue.copy_in(self._pieces.address, pieces)
        numbers = Address(self._pieces.address), len(pieces), Address(memory.address)
        name = f"log/partitions.move<{str(into_partitions).lower()}>"
        blocks = -(-len(pieces) * _WARP // _BLOCK_THREADS)
        keep_alive = [self._words, self._pieces, memory]
        launch = self._queue.prepare(name, blocks, _BLOCK_THREADS, internal=True)
        end = launch((self._layout(), *numbers), keep_alive)

        def wait() -> None:
            self._queue.runtime.wait([end])
            keep_alive.clear()  # or closing the log would free nothing until the next call

        return wait

    def _layout(self) -> bytes:
        """Return a ws::detail::PartitionLayout."""
        return struct.pack("<3Q", address(self._words), self._words_each, self._group_shift)

    def _address(self, column: Column) -> int:
        return self._states.address + 8 * self._count * column

    def _wait(self) -> None:
        self._queue.wait()
