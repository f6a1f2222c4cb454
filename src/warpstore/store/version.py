"""A store's committed state: its folder, the index of its keys, and the cache of its rows."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from warpstore.arrays.append_file import AppendFile
from warpstore.arrays.array import Array
from warpstore.errors import CorruptionError, StorageError
from warpstore.io import datafile
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Lease
from warpstore.runtime.error_record import ErrorRecord
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.skiplist.skiplist import state_of
from warpstore.store import index, inputs
from warpstore.store.folder import Folder
from warpstore.store.format import LOG, ROWS, damage
from warpstore.store.index import IndexArgument, Pending
from warpstore.store.manifest import Entries
from warpstore.store.rows import RowKernels
from warpstore.store.status import Status


class LastRead(NamedTuple):
    """The lease of the last get, which the same caller's next can use again."""

    caller: Caller
    array: Array
    lease: Lease


class Version:
    """A commit that fails midway is not undone in memory. The files are reopened instead."""

    def __init__(self, owner: Resource, path: str, cache_size: int | str, *, writes: bool) -> None:
        self._owner = owner
        self.can_read = True
        self.matches_log = True  # false while the manifest is ahead of the log, or may be
        self.has_begun = False  # to write
        self.last_read: LastRead | None = None
        with contextlib.ExitStack() as on_failure:
            self.folder = folder = Folder(path, writes=writes)
            on_failure.callback(folder.close)
            self.geometry, self.manifest = folder.geometry, folder.manifest
            # What readers see. The manifest changes earlier, before a commit is durable.
            self.size, self.tag = self.manifest.size, self.manifest.tag
            dtype, shape, slots = self.geometry
            self.file = AppendFile(folder.rows, shape, dtype, slots, cache_size, owner)
            on_failure.callback(self.file.close)
            self.kernels = RowKernels(owner.queue, self.geometry)
            self.index = index.load(owner, folder)
            self.index_argument = IndexArgument(self.index)
            self._index_record = state_of(self.index).record
            self._published_view = state_of(self.index).view_version
            if writes and not folder.log.was_closed:
                self._sync_log()
            on_failure.pop_all()

    @property
    def can_write(self) -> bool:
        return self.matches_log and not self.folder.log.has_failed

    @property
    def records(self) -> Sequence[ErrorRecord]:
        """The error records of its index and its rows."""
        return self._index_record, *self.file.cache.records

    def raise_errors(self) -> None:
        self._owner.runtime.raise_errors(self.records)

    def read(
        self,
        queue: Queue,
        keys: Buffer,
        pending: Pending | None,
        rows: Buffer,
        found: Buffer,
        status: Status,
    ) -> None:
        """Start filling `rows` and `found`. The caller holds the lock or the write lock.

        It must then wait, raise the launches' errors, and call `check_read`.
        """
        slots, sums = index.find_slots(queue, self.index, pending, keys, status.address)
        self.file.take(slots, rows, queue)
        given = keys, index.key_type(keys), len(slots), slots, sums, self.kernels.crc_table
        results = rows, self.geometry.row_bytes, found, status.address
        queue.run("store/read.verify", len(slots), *given, *results)

    def check_read(self, queue: Queue, keys: Buffer, status: Status) -> None:
        """Raise if a finished read has met a negative key or a damaged row."""
        if status.has_negative_key:
            inputs.check_keys(queue, keys)
        if damaged := status.damage:
            position, slot = damaged
            raise self.damaged_row(int(queue.read(keys, position, 1)[0]), slot)

    def publish(self, pending: Pending, size: int, tag: bytes) -> None:
        """Show a committed batch to readers. The lock is held, and no kernel is reading."""
        if not pending.only_replaces:
            self.last_read = None  # which would keep the index's old memory
        index.apply(self._owner.queue, self.index, pending)
        self.size, self.tag = size, tag
        if (view := state_of(self.index).view_version) != self._published_view:
            self.last_read, self._published_view = None, view
            self._owner.update_graphs()

    def damaged_row(self, key: int, slot: int) -> CorruptionError:
        what = f"the row of the key {key} does not match its checksum"
        return damage(self.folder.path, ROWS, slot * self.geometry.row_bytes, what)

    def begin_writing(self) -> None:
        """Drop what a crash or a failed batch has left. No file changes before this call.

        The log is synced first, so that what it calls dead is dead on the disk before it is reused.
        """
        self.folder.log.begin_writing()
        if not self.has_begun:
            self.folder.resize_blocks(self.folder.needed_sizes()[1])
            self.trim()
            self.has_begun = True

    def trim(self, rows_size: int = 0, keys_size: int = 0) -> None:
        """Cut off what is dead and lies past these sizes."""
        if self.folder.rows.size <= rows_size and self.folder.blocks_size <= keys_size:
            return
        rows, keys = map(max, self.folder.needed_sizes(), (rows_size, keys_size))
        if self.folder.rows.size > rows:
            self.file.shrink(rows)
        if self.folder.blocks_size > keys:
            self.folder.resize_blocks(keys)

    def entries(self, queue: Queue, segment: int) -> Entries:
        """Return a segment's live entries, from the index if their block is damaged."""
        try:
            return self.folder.entries(segment)[self.manifest.live(segment)]
        except CorruptionError:
            return index.entries_in(queue, self.index, segment, self.geometry.slots)

    def close(self) -> None:
        """Close the files, and free the device's memory for a Version that may replace this."""
        self.can_read = self.matches_log = False
        self.last_read = None
        try:
            self.file.close()
        finally:
            if not self.file.cache.has_leaked:
                self.folder.close()
                with contextlib.suppress(AttributeError):
                    del self.index, self.index_argument, self.kernels

    def _sync_log(self) -> None:
        """Make a killed writer's last commit durable, since it may be in the OS cache only.

        A disk that refuses this can still be read, and a write tries again.
        """
        try:
            datafile.sync([self.folder.files[LOG]])
        except StorageError:
            self.matches_log = False
