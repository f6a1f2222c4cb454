"""One atomic batch. Its rows go to the disk as they come, and count once the log names them."""

import contextlib
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from warpstore.errors import CapacityError, StorageError
from warpstore.io import datafile
from warpstore.primitives.columns import MOST_KEYS
from warpstore.primitives.unique import Groups, Sorted
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue
from warpstore.store import index
from warpstore.store.format import NOWHERE
from warpstore.store.index import Pending, Step
from warpstore.store.slot_allocator import SlotAllocator
from warpstore.store.version import Version


class WriteBatch:
    """There is one at a time. After an exception it can only be abandoned."""

    def __init__(self, version: Version) -> None:
        self.version, self.pending = version, Pending()
        self.size, self.tag = version.size, version.tag
        self.launchers: set[threading.Thread] = set()  # of the kernels whose writes it has
        self._allocator = SlotAllocator(version.folder)
        self._file_sizes: tuple[int, int] | None = None  # before its first row
        self.has_changes = False

    @property
    def segments_taken(self) -> int:
        return self._allocator.segments_taken

    def put(self, queue: Queue, parts: Iterable[tuple[Buffer, Buffer]]) -> None:
        for keys, rows in parts:
            self._put(queue, Sorted(queue, keys).groups(), rows)

    def add(self, queue: Queue, parts: Iterable[tuple[Buffer, Buffer]], addend: str) -> None:
        for keys, rows in parts:
            groups = Sorted(queue, keys).groups()
            with self.version.file.pool.lock:
                sums, located = self.version.fetch(queue, groups.keys, self.pending)
            self.version.verify(queue, groups.keys, sums, located)
            self.version.rows.add(queue, groups, rows, sums, addend)
            self._append(queue, groups.keys, sums)

    def erase(self, queue: Queue, keys: Buffer) -> None:
        self._erase(queue, Sorted(queue, keys).groups().keys)

    def put_or_erase(self, queue: Queue, keys: Buffer, erases: Buffer, rows: Buffer) -> None:
        """For each key, whichever came last."""
        everything = Sorted(queue, keys)
        self._erase(queue, everything.groups(erases, wanted=True).keys)
        self._put(queue, everything.groups(erases, wanted=False), rows)

    def evacuate(self, queue: Queue, segments: Sequence[int]) -> None:
        """Move their rows, each with its old checksum, so that any damage stays in sight."""
        version, self.has_changes = self.version, True
        if version.manifest.tail.segment in segments:
            self._allocator.give_up_tail()
        size = version.geometry.slots
        slots = np.concatenate([each * size + version.manifest.live(each) for each in segments])
        if len(slots):
            entries = np.concatenate([version.entries(queue, each) for each in segments])
            keys = queue.upload(entries["key"])
            rows = version.rows.empty(queue, keys.shape)
            version.file.take(queue.upload(slots), rows, queue)
            runs = self._allot(len(keys))
            with version.file.writing(runs, rows, queue):
                places = self._enter(queue, runs, queue.upload(entries))
            self.pending.steps.append(Step(keys, places))
            self._allocator.drop(slots.astype(np.uint32))

    def commit(self, queue: Queue, *, snapshot: bool = False) -> None:
        """The log comes last, so that whatever else raises leaves the files without the batch."""
        version, folder = self.version, self.version.folder
        folder.require_names()
        if not (self.has_changes or snapshot or self.tag != version.tag):
            return
        version.begin_writing()
        self.version.raise_errors()
        version.is_in_step = False
        changes = version.manifest.enter(self._allocator.outcome(self.tag), snapshot=snapshot)
        try:
            datafile.sync([folder.rows, folder.keys] if self.has_changes else [])
        except StorageError:
            version.can_read = False  # a file that has failed a sync refuses reads too
            raise
        with version.file.pool.idle():
            version.can_read = False
            index.apply(queue, version.index, self.pending)
            folder.log.commit(changes, folder.require_names)
            version.size, version.tag = self.size, self.tag
            version.can_read = version.is_in_step = True
        folder.after_commit()

    def abandon(self) -> None:
        """Give back the room that it took, as a full disk has need of."""
        version = self.version
        if self._file_sizes and version.can_write:
            with contextlib.suppress(StorageError):
                version.trim(*self._file_sizes)

    def _put(self, queue: Queue, groups: Groups, rows: Buffer) -> None:
        if len(groups.keys):
            self._append(queue, groups.keys, self.version.rows.last_of_each(queue, groups, rows))

    def _erase(self, queue: Queue, keys: Buffer) -> None:
        if erased := self._drop(queue, keys):
            self.pending.steps.append(Step(keys, None))
            self.size, self.has_changes = self.size - erased, True

    def _append(self, queue: Queue, keys: Buffer, rows: Buffer) -> None:
        runs = self._allot(len(keys))
        with self.version.file.writing(runs, rows, queue):
            places = self._enter(queue, runs, self.version.rows.entries(queue, keys, rows))
            self.size += len(keys) - self._drop(queue, keys)
            if self.size > MOST_KEYS:
                raise CapacityError(f"a store holds at most {MOST_KEYS:,} keys")
        self.pending.steps.append(Step(keys, places))

    def _allot(self, count: int) -> list[range]:
        if not self._file_sizes:
            self.version.begin_writing()
            self._file_sizes = self.version.folder.rows.size, self.version.folder.blocks_size
        self.has_changes = True
        return self._allocator.allot(count)

    def _enter(self, queue: Queue, runs: Sequence[range], entries: Buffer) -> Buffer:
        """Gives their places, which are then ready for any stream."""
        places = self.version.rows.places(queue, entries, runs)
        self._allocator.fill(runs, queue.read(entries))
        return places

    def _drop(self, queue: Queue, keys: Buffer) -> int:
        """The rows that these keys have now. Gives their number."""
        if not len(keys):
            return 0
        located = index.locate(queue, self.version.index, self.pending.overlay(queue), keys)
        slots = queue.read(located.slots)
        self.version.raise_errors()
        self._allocator.drop(slots := slots[slots != NOWHERE])
        return len(slots)
