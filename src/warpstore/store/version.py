"""A store's committed state: its folder, the index of its keys, and the cache of its rows."""

import contextlib
from collections.abc import Sequence

from warpstore.arrays.append_file import AppendFile
from warpstore.errors import CorruptionError, StorageError
from warpstore.io import datafile
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.error_record import ErrorRecord
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.skiplist.skiplist import state_of
from warpstore.store import index
from warpstore.store.folder import Folder
from warpstore.store.format import LOG, ROWS, damage
from warpstore.store.index import Located, Pending
from warpstore.store.manifest import Entries
from warpstore.store.rows import Rows


class Version:
    """A commit that fails midway is not undone in memory. The files are opened again instead."""

    def __init__(self, owner: Resource, path: str, cache_size: int | str, *, writes: bool) -> None:
        queue = owner.queue
        self.can_read = True
        self.is_in_step = True  # whether the manifest says what the log does
        self.has_begun = False  # to write
        with contextlib.ExitStack() as on_failure:
            self.folder = folder = Folder(path, writes=writes)
            on_failure.callback(folder.close)
            self.geometry, self.manifest = folder.geometry, folder.manifest
            self.size, self.tag = self.manifest.size, self.manifest.tag  # the manifest's run ahead
            dtype, shape, _ = self.geometry
            self.file = AppendFile(folder.rows, shape, dtype, cache_size, owner)
            on_failure.callback(self.file.close)
            self.rows = Rows(queue, self.geometry)
            self.index = index.load(owner, folder)
            if writes and not folder.log.was_closed:
                self._sync_log()
            on_failure.pop_all()

    @property
    def can_write(self) -> bool:
        return self.is_in_step and not self.folder.log.has_failed

    @property
    def records(self) -> Sequence[ErrorRecord]:
        """The error records of its index and its rows."""
        index = [state_of(self.index).record] if hasattr(self, "index") else []
        return *index, *self.file.pool.records

    def raise_errors(self) -> None:
        self.file.pool.runtime.raise_errors(self.records)

    def fetch(self, queue: Queue, keys: Buffer, pending: Pending | None) -> tuple[Buffer, Located]:
        """Start reading rows. The caller holds the runtime's lock, and then calls `verify`."""
        overlay = None if pending is None else pending.overlay(queue)
        located = index.locate(queue, self.index, overlay, keys)
        rows = self.rows.empty(queue, keys.shape)
        self.file.take(located.slots, rows, queue)
        return rows, located

    def verify(self, queue: Queue, keys: Buffer, rows: Buffer, located: Located) -> None:
        position = self.rows.find_damage(queue, keys, rows, located)
        self.raise_errors()  # a read that failed is no damage
        if position is not None:
            key, slot = (queue.read(each, position, 1)[0] for each in (keys, located.slots))
            raise self.damaged_row(int(key) % 2**64, int(slot))

    def damaged_row(self, key: int, slot: int) -> CorruptionError:
        what = f"the row of the key {key} does not match its checksum"
        return damage(self.folder.path, ROWS, slot * self.geometry.row_bytes, what)

    def begin_writing(self) -> None:
        """Drop what a crash or a failed batch has left. No file changes before this call.

        What the log calls dead must be so on the disk, before any of it is written or cut.
        """
        self.folder.log.begin_writing()
        if not self.has_begun:
            self.folder.resize_blocks(self.folder.needed_sizes()[1])
            self.trim()
            self.has_begun = True

    def trim(self, rows_size: int = 0, keys_size: int = 0) -> None:
        """Cut off what is dead and lies past these sizes."""
        rows, keys = map(max, self.folder.needed_sizes(), (rows_size, keys_size))
        if self.folder.rows.size > rows:
            self.file.resize(rows)
        if self.folder.blocks_size > keys:
            self.folder.resize_blocks(keys)

    def entries(self, queue: Queue, segment: int) -> Entries:
        """Those of the live slots. If their block is damaged, the index still has them."""
        try:
            return self.folder.entries(segment)[self.manifest.live(segment)]
        except CorruptionError:
            return index.entries_in(queue, self.index, segment, self.geometry.slots)

    def close(self) -> None:
        """Also frees the device's memory, since a table that replaces this one needs it."""
        self.can_read = self.is_in_step = False
        try:
            self.file.close()
        finally:
            if not self.file.pool.has_leaked:
                self.folder.close()
                with contextlib.suppress(AttributeError):
                    del self.index

    def _sync_log(self) -> None:
        """Make a killed writer's last commit durable, since it may be in the OS cache only.

        A disk that refuses this can still be read, and a write tries again.
        """
        try:
            datafile.sync([self.folder.files[LOG]])
        except StorageError:
            self.is_in_step = False
