"""Recovery: replaying a log's file, and telling a torn tail from damage. It needs no device."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.io import datafile
from warpstore.io.buffers import contiguous
from warpstore.io.datafile import DataFile
from warpstore.io.parallel import overlapped
from warpstore.limits import usable_cores
from warpstore.log import compaction, frames, windows
from warpstore.log.format import BLOCK, Superblock, damage, read_header
from warpstore.log.journal import JOURNAL

Pieces = NDArray[np.void]
# Takes pieces that do not overlap, and the index of the buffer for their bytes. It starts to copy
# them, and returns a function that waits for the copy.
Mover = Callable[[Pieces, int], Callable[[], object]]

_MOST_READERS = 14


class Replay:
    """The header of a log's file and, after `run`, the state of its journal."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.description, self.superblock, self.spare_superblock = read_header(file)
        self.file_bytes = file.size
        self.sizes = np.zeros(self.description.partitions, np.int64)
        self._limit = self.superblock.end if self.superblock.closed else self.file_bytes & -BLOCK
        self._fields = np.zeros(1, JOURNAL)
        self.address: int = self._fields.ctypes.data
        self.journal: Any = self._fields.view(np.recarray)[0]
        self.journal.file, self.journal.sizes = file.record, self.sizes.ctypes.data
        self.journal.partitions, self.journal.capacity = self.description[2:]
        self.journal.epoch = self.superblock.epoch
        self.journal.start = self.journal.end = self.journal.committed = self.superblock.start
        self._is_replaying = False

    @property
    def buffers_wanted(self) -> int:
        """The buffers that `run` can use: one for each reader, and one being copied from."""
        count = max(len(self._bases(self._limit)), 1)
        return min(count, 2 * usable_cores(), _MOST_READERS) + 1

    def field(self, name: str) -> memoryview:
        """Return a view whose one item is a field of the journal."""
        return self._fields[name].data

    def run(self, buffers: Sequence[int] = (), receive: Mover | None = None) -> None:
        """Replay up to the last whole commit, and pass the data to `receive`.

        `buffers` are the addresses of two or more buffers of frames.BUFFER_BYTES.
        """
        own = [
            contiguous(frames.BUFFER_BYTES) for _ in range(0 if buffers else self.buffers_wanted)
        ]
        buffers = buffers or [each.ctypes.data for each in own]
        journal, self._is_replaying = self.journal, True
        synced = self._follow(self._limit, buffers, receive)
        if journal.committed < max(synced, self.superblock.end):
            raise damage(self.file.path, journal.end, "a frame that was synced is not intact")
        if journal.end != journal.committed:
            # The frames of a commit that never ended have been applied, so it starts again.
            self._follow(int(journal.committed), buffers, receive)
        self._is_replaying = False

    def run_again(self) -> None:
        """Return a writer to its last commit. If this is interrupted, it can be called again."""
        if not self._is_replaying:
            start, self._limit = int(self.journal.start), int(self.journal.committed)
            self.superblock = Superblock(int(self.journal.epoch), start, self._limit, closed=False)
        self.run()

    def _bases(self, limit: int) -> range:
        return range(self.superblock.start, limit, windows.SPAN)

    def _follow(self, limit: int, buffers: Sequence[int], receive: Mover | None) -> int:
        """Apply the frames, and return the greatest `synced` of any, even one past a gap."""
        compaction.rewind(self.address, self.superblock.start)
        views = np.zeros(len(buffers), windows.WINDOW)
        views["buffer"] = buffers
        addresses = [views[index:].ctypes.data for index in range(len(views))]
        pieces = np.empty(frames.MOST_PIECES, frames.PIECE)
        reads = (
            functools.partial(windows.read, self.address, window, base, limit)
            for window, base in zip(itertools.cycle(addresses), self._bases(limit))
        )
        synced, copies = 0, []
        with contextlib.closing(overlapped(reads, len(buffers) - 1)) as statuses:
            try:
                for status, index in zip(statuses, itertools.cycle(range(len(buffers)))):
                    if status:
                        raise datafile.failure(status)
                    synced = max(synced, int(views["synced"][index]))
                    found = self._pieces(addresses[index], pieces)
                    if receive:
                        windows.trim(self.address, found.ctypes.data, len(found))
                        copies.append(receive(found, index))
                    if len(copies) > 1:
                        copies.pop(0)()
            finally:
                for wait in copies:
                    wait()
        return synced

    def _pieces(self, window: int, room: Pieces) -> Pieces:
        count = windows.follow(self.address, window, room.ctypes.data)
        if count == windows.INVALID:
            raise damage(self.file.path, self.journal.end, "a frame makes no sense")
        return room[:count]
