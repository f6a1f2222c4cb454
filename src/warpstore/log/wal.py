"""A write-ahead log that only the host uses. It keeps no copy of its contents in memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import Error
from warpstore.io import file_table
from warpstore.io.atomic_create import FileSpec, created
from warpstore.io.buffers import contiguous
from warpstore.io.datafile import DataFile
from warpstore.log import frames, journal
from warpstore.log.format import FRAMES_START, LARGEST_CAPACITY, Description, new_header
from warpstore.log.frames import BUFFER_BYTES, PIECE_BYTES
from warpstore.log.replay import Pieces, Replay
from warpstore.log.writer import Writer, new_epoch
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import copy, load64, widen

Bytes = NDArray[np.uint8]

_SMALL_COMMIT_BYTES = BUFFER_BYTES // 2  # which one native call writes and syncs


class Change(NamedTuple):
    data: bytes
    replaces: bool = False  # all that the partition has from `start` on; else it is appended
    start: int = 0


class WriteAheadLog:
    """Once it `has_failed`, it can only be closed. The file is its owner's to lock and close."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._replay = Replay(file)
        self._writer: Writer | None = None
        self._buffers: list[Bytes] = []
        self.has_failed = False
        self.is_in_doubt = False  # whether a commit that has raised may be in the file

    @classmethod
    def create(cls, path: str, contents: Sequence[bytes], *, overwrite: bool) -> None:
        """Create a log with these partitions. The file appears whole or not at all."""
        description = Description(False, False, len(contents), LARGEST_CAPACITY)
        file_spec = FileSpec(path, FRAMES_START, {0: new_header(description, new_epoch())})
        with contextlib.ExitStack() as stack, created([file_spec], overwrite=overwrite) as (file,):
            stack.callback(file.close)
            stack.callback(file.remove_writer)
            log = cls(file)
            log.commit(dict(enumerate(map(Change, contents))))
            log.mark_closed()

    @property
    def partitions(self) -> int:
        return self._replay.description.partitions

    @property
    def file_bytes(self) -> int:
        return self._file.get(file_table.SIZE)

    @property
    def was_closed(self) -> bool:
        return self._replay.superblock.closed

    def size(self, partition: int) -> int:
        return int(self._replay.sizes[partition])

    def replay(self) -> list[Bytes]:
        """Return each partition as of the last whole commit. Call it before anything else."""
        contents = [np.empty(0, np.uint8) for _ in range(self.partitions)]
        buffers = [contiguous(BUFFER_BYTES) for _ in range(self._replay.buffers_wanted)]

        def receive(pieces: Pieces, index: int) -> Callable[[], None]:
            ends = np.zeros(len(contents), np.int64)
            np.maximum.at(ends, pieces["partition"], pieces["kept"] + pieces["nbytes"])
            for partition, (old, end) in enumerate(zip(contents, ends.tolist(), strict=True)):
                if end > len(old):
                    contents[partition] = np.empty(2 * end, np.uint8)
                    contents[partition][: len(old)] = old
            starts = np.array([each.ctypes.data for each in contents], np.int64)
            return _mover(pieces, starts, buffers[index], into_frames=False)

        self._replay.run([each.ctypes.data for each in buffers], receive)
        return [each[: self.size(partition)] for partition, each in enumerate(contents)]

    def begin_writing(self) -> Writer:
        """Mark the log as open, and drop any torn tail for good."""
        if self._writer is None:
            self.has_failed = True
            writer = Writer(self._replay)
            writer.begin()
            # For each partition: its size after a commit, how much of it stays, and the address at
            # which its byte 0 would be.
            self._table = np.zeros((3, self.partitions), np.int64)
            self._pieces = np.empty(frames.MOST_PIECES, frames.PIECE)
            self._addresses = [each.ctypes.data for each in (*self._table, self._pieces)]
            self._writer, self.has_failed = writer, False
        return self._writer

    def commit(
        self, changes: Mapping[int, Change], confirm: Callable[[], None] = lambda: None
    ) -> None:
        """Write and sync all the changes, then call `confirm`. If either raises, undo them."""
        writer = self.begin_writing()
        joined = np.frombuffer(b"".join([each.data for each in changes.values()]), np.uint8)
        if not (nbytes := self._plan(changes, joined.ctypes.data)):
            return

        def fetch(pieces: Pieces, index: int) -> Callable[[], None]:
            return _mover(pieces, self._table[2], self._buffers[index], into_frames=True)

        end, self.has_failed, self.is_in_doubt = writer.end, True, True
        try:
            if nbytes <= _SMALL_COMMIT_BYTES:
                _commit_in_place(writer.address, *self._addresses)
                writer.raise_failure()
            else:
                count = writer.prepare(nbytes)
                self._buffers += map(contiguous, [BUFFER_BYTES] * (count - len(self._buffers)))
                buffers = [each.ctypes.data for each in self._buffers[:count]]
                writer.commit(self._table[0], self._table[1], buffers, fetch)
            confirm()
        except BaseException as error:
            # Its frames may be whole, and a caller who tried again would then have them twice.
            try:
                os.ftruncate(self._file.descriptor, end)
                os.fsync(self._file.descriptor)
                self.is_in_doubt = False
            except OSError:
                error.add_note("The disk would not undo the commit either, so it may yet stand.")
            raise
        self.has_failed = self.is_in_doubt = False

    def after_commit(self) -> None:
        """Write the high-water mark, and compact if due. A failure does not undo the commit."""
        writer, self.has_failed = self.begin_writing(), True
        with contextlib.suppress(Error):
            writer.after_commit()
            self.has_failed = False

    def shrink(self) -> None:
        writer, self.has_failed = self.begin_writing(), True
        writer.shrink()
        self.has_failed = False

    def mark_closed(self) -> None:
        if self._writer and not self.has_failed:
            self.has_failed = True
            self._writer.close()

    def _plan(self, changes: Mapping[int, Change], source: int) -> int:
        """Fill the table for changes whose data lie end to end at `source`. Return their bytes."""
        sizes = self._replay.sizes.tolist()
        kept, starts = sizes[:], [0] * len(sizes)
        for partition, (data, replaces, start) in changes.items():
            first = start if replaces else sizes[partition]
            kept[partition] = journal.SHRUNK | first if first < sizes[partition] else first
            sizes[partition], starts[partition] = first + len(data), source - first
            source += len(data)
        self._table[:] = sizes, kept, starts
        return journal.planned_bytes(self._addresses[0], self._addresses[1], len(sizes))


def _mover(
    pieces: Pieces, starts: NDArray[np.int64], buffer: Bytes, *, into_frames: bool
) -> Callable[[], None]:
    """Copy the pieces at once, and return the no-op that a replay.Mover gives to wait on."""
    _move(pieces.ctypes.data, len(pieces), starts.ctypes.data, buffer.ctypes.data, into_frames)
    return lambda: None


@jit
def _move(pieces: int, count: int, starts: int, buffer: int, into_frames: bool) -> None:
    for index in range(count):
        piece = frames.piece_at(pieces + index * PIECE_BYTES)
        place = load64(starts + 8 * piece.partition) + piece.kept
        if into_frames:
            copy(buffer + piece.place, place, widen(piece.nbytes))
        else:
            copy(place, buffer + piece.place, widen(piece.nbytes))


@jit
def _commit_in_place(address: int, sizes: int, kept: int, starts: int, pieces: int) -> None:
    """Write and sync a commit through the journal's own buffer."""
    state, partition = journal.journal_at(address), 0
    while partition < state.partitions and not state.failure:
        count, partition = journal.plan(address, state.batch, sizes, kept, partition, pieces)
        _move(pieces, count, starts, state.buffer, True)
        journal.append_batch(address, partition == state.partitions)
