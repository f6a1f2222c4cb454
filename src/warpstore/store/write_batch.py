"""One atomic batch. Its rows go to the disk as they come, and count once the log has committed."""

import contextlib
import math
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from warpstore.errors import CapacityError, StorageError
from warpstore.io import datafile
from warpstore.primitives import unique
from warpstore.primitives.columns import MOST_KEYS
from warpstore.primitives.unique import Groups, Sorted
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue
from warpstore.service import pinned
from warpstore.store import index
from warpstore.store.format import NOWHERE
from warpstore.store.index import Pending, Step
from warpstore.store.inputs import Keys, is_small
from warpstore.store.manifest import Slots
from warpstore.store.rows import PINNED_BYTES, SmallBatch
from warpstore.store.slot_allocator import SlotAllocator
from warpstore.store.status import Status
from warpstore.store.version import Version


class WriteBatch:
    """A store has one at a time, under its write lock. After an exception it must be abandoned."""

    def __init__(self, version: Version) -> None:
        self.version, self.pending = version, Pending()
        self.size, self.tag = version.size, version.tag
        self.launchers: set[threading.Thread] = set()  # of the kernels whose writes it has
        self.has_changes = False
        self._allocator = SlotAllocator(version.folder)
        self._file_sizes: tuple[int, int] | None = None  # before its first row

    @property
    def segments_taken(self) -> int:
        return self._allocator.segments_taken

    def put(self, queue: Queue, parts: Iterable[tuple[Keys, Buffer]]) -> None:
        for keys, rows in parts:
            groups = unique.group(queue, keys)
            self._append(queue, groups.keys, rows, groups)

    def put_small(self, queue: Queue, keys: Buffer, rows: Buffer) -> bool:
        """Put a few unchecked 64-bit keys. If one is negative, change nothing and return False.

        The rows are encoded before the keys have been seen, in the order given. That saves a round
        trip to the device, unless keys repeat or the rows need more than one run of slots.
        """
        version, count = self.version, math.prod(keys.shape)
        kept_keys, places = queue.empty(count, np.uint64), queue.empty(count, np.uint64)
        batch, room = SmallBatch(keys, None, None, rows, kept_keys, places), self._allocator.peek()
        run = range(room.start, room.start + count)
        with pinned.buffers(queue, PINNED_BYTES, 1) as (memory,):
            pages, entries, committed_slots = version.kernels.encode(
                queue, version.index_argument, batch, 0, run, memory
            )
            version.raise_errors()
            ascending = np.sort(entries["key"])
            if keys.dtype.kind == "i" and int(ascending[-1]) >> 63:
                return False
            if count <= len(room) and not np.count_nonzero(ascending[1:] == ascending[:-1]):
                runs = self._allocate(count)
                version.file.write(run, pages)
                self._allocator.fill(runs, entries)
                self._add_step(queue, kept_keys, places, committed_slots)
                return True
            on_host = entries["key"].copy()
        self.put(queue, [(on_host, rows)])
        return True

    def add(self, queue: Queue, parts: Iterable[tuple[Keys, Buffer]], addend: str) -> None:
        version = self.version
        for keys, rows in parts:
            groups = unique.group(queue, keys)
            sums = version.kernels.empty(queue, groups.keys.shape)
            found = queue.empty(groups.keys.shape, bool)
            with Status(queue) as status:
                version.read(queue, groups.keys, self.pending, sums, found, status)
                queue.wait()
                version.raise_errors()
                version.check_read(queue, groups.keys, status)
            version.kernels.add(queue, groups, rows, sums, addend)
            self._append(queue, groups.keys, sums)

    def erase(self, queue: Queue, keys: Keys) -> None:
        self._erase(queue, unique.group(queue, keys).keys)

    def put_or_erase(self, queue: Queue, keys: Buffer, erases: Buffer, rows: Buffer) -> None:
        """Apply each key's last write, which is a put or an erase."""
        everything = Sorted(queue, keys)
        self._erase(queue, everything.groups(erases, wanted=True).keys)
        puts = everything.groups(erases, wanted=False)
        self._append(queue, puts.keys, rows, puts)

    def evacuate(self, queue: Queue, segments: Sequence[int]) -> None:
        """Move the segments' live rows, with their old checksums, so that damage still shows."""
        version, self.has_changes = self.version, True
        if version.manifest.tail.segment in segments:
            self._allocator.drop_tail()
        size = version.geometry.slots
        slots = np.concatenate([each * size + version.manifest.live(each) for each in segments])
        if len(slots):
            entries = np.concatenate([version.entries(queue, each) for each in segments])
            keys = queue.upload(entries["key"])
            rows = version.kernels.empty(queue, keys.shape)
            version.file.take(queue.upload(slots), rows, queue)
            runs = self._allocate(len(keys))
            with version.file.writing(runs, rows, queue):
                places = self._fill(queue, runs, queue.upload(entries))
            self.pending.steps.append(Step(keys, places, only_replaces=True))
            self._allocator.free(slots.astype(np.uint32))

    def commit(self, queue: Queue, *, snapshot: bool = False) -> None:
        """Sync the rows and keys, commit the log, and only then show the batch to readers.

        If the index cannot take the batch, the log's commit is undone.
        """
        version, folder = self.version, self.version.folder
        folder.require_names()
        if not (self.has_changes or snapshot or self.tag != version.tag):
            return
        version.begin_writing()
        version.raise_errors()
        version.matches_log = False
        changes = version.manifest.apply(self._allocator.edit(self.tag), snapshot=snapshot)
        try:
            datafile.sync([folder.rows, folder.keys] if self.has_changes else [])
        except StorageError:
            version.can_read = False  # a file that has failed a sync refuses reads too
            raise
        # The lock is taken after the log's sync, and kept until the commit can no longer be undone.
        with contextlib.ExitStack() as held:
            is_index_changed = False

            def publish() -> None:
                nonlocal is_index_changed
                folder.require_names()
                held.enter_context(version.file.cache.exclusive())
                version.raise_errors()
                is_index_changed = True
                version.publish(self.pending, self.size, self.tag)

            try:
                folder.log.commit(changes, publish)
            except BaseException:
                version.can_read &= not (is_index_changed or folder.log.is_in_doubt)
                raise
            version.matches_log = True
        folder.after_commit()

    def abandon(self) -> None:
        """Cut the files back to their earlier sizes, since the disk may be full."""
        version = self.version
        if self._file_sizes and version.can_write:
            with contextlib.suppress(StorageError):
                version.trim(*self._file_sizes)

    def _erase(self, queue: Queue, keys: Buffer) -> None:
        if erased := self._free(self._current_slots(queue, keys)):
            self.pending.steps.append(Step(keys, None))
            self.size, self.has_changes = self.size - erased, True

    def _append(
        self, queue: Queue, keys: Buffer, rows: Buffer, groups: Groups | None = None
    ) -> None:
        """Write a row for each distinct key: the last of its group, if there are `groups`."""
        if not (count := len(keys)):
            return
        version, runs = self.version, self._allocate(count)
        if is_small(count, version.geometry):
            places = queue.empty(count, np.uint64)
            _, lasts, order = groups or (None, None, None)
            batch = SmallBatch(keys, lasts, order, rows, None, places)
            self._add_step(queue, keys, places, self._write_small(queue, batch, runs))
        else:
            rows = version.kernels.pack(queue, groups, rows) if groups else rows
            with version.file.writing(runs, rows, queue):
                places = self._fill(queue, runs, version.kernels.entries(queue, keys, rows))
                self._add_step(queue, keys, places)

    def _write_small(self, queue: Queue, batch: SmallBatch, runs: Sequence[range]) -> Slots:
        """Write each run with one launch, and return the keys' committed slots."""
        version, first = self.version, 0
        committed = np.empty(len(batch.keys), np.uint32)
        with pinned.buffers(queue, PINNED_BYTES, 1) as (memory,):
            for run in runs:
                pages, entries, committed[first : first + len(run)] = version.kernels.encode(
                    queue, version.index_argument, batch, first, run, memory
                )
                version.raise_errors()
                version.file.write(run, pages)
                self._allocator.fill([run], entries)
                first += len(run)
        return committed

    def _add_step(
        self, queue: Queue, keys: Buffer, places: Buffer, committed_slots: Slots | None = None
    ) -> None:
        """Free the keys' current slots, and note their new places for the index."""
        slots = None if self.pending.steps else committed_slots
        added = len(keys) - self._free(self._current_slots(queue, keys) if slots is None else slots)
        self.size += added
        if self.size > MOST_KEYS:
            raise CapacityError(f"a store holds at most {MOST_KEYS:,} keys")
        self.pending.steps.append(Step(keys, places, only_replaces=not added))

    def _allocate(self, count: int) -> list[range]:
        """Return runs of slots for so many rows, which the file is then ready to take."""
        version = self.version
        if not self._file_sizes:
            version.begin_writing()
            self._file_sizes = version.folder.rows.size, version.folder.blocks_size
        self.has_changes = True
        runs = self._allocator.allocate(count)
        version.file.reserve(runs)
        return runs

    def _fill(self, queue: Queue, runs: Sequence[range], entries: Buffer) -> Buffer:
        """Record the runs' entries, and return their places, which any stream may then use."""
        places = self.version.kernels.places(queue, entries, runs)
        self._allocator.fill(runs, queue.read(entries))
        return places

    def _current_slots(self, queue: Queue, keys: Buffer) -> Slots:
        slots, _ = index.find_slots(queue, self.version.index, self.pending, keys, None)
        found = queue.read(slots)
        self.version.raise_errors()
        return found

    def _free(self, slots: Slots) -> int:
        """Free the slots that are not NOWHERE, and return how many there were."""
        self._allocator.free(slots := slots[slots != NOWHERE])
        return len(slots)
