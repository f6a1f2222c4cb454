"""A store's three files, open and locked. Needs no device."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from warpstore.errors import FormatError, StorageError, UnsupportedError
from warpstore.io import checksum, datafile, deletion, syscalls
from warpstore.io.atomic_create import sync_folder
from warpstore.io.datafile import DataFile
from warpstore.io.descriptors import naming
from warpstore.log.format import BLOCK, FRAMES_START
from warpstore.log.wal import Bytes, WriteAheadLog
from warpstore.sizes import format_size
from warpstore.store import commit_counter
from warpstore.store.format import ENTRY, KEYS, LOG, PAGE, ROWS, damage
from warpstore.store.manifest import Entries, Manifest

_MOST_PARTITIONS = 64  # of any version's log. One with more is not read into memory


class Folder:
    """The lock on the file of rows is the store's: one writer, or any number of readers."""

    def __init__(self, path: str, *, writes: bool) -> None:
        self.path, self.writes = path, writes
        self._process, self._is_open = os.getpid(), True
        with contextlib.ExitStack() as on_failure:
            if not os.path.lexists(Path(path, LOG)):
                raise _why_no_log(path)
            if os.path.lexists(Path(path, ROWS)):  # else the log may show a newer format
                self.rows = self._open(ROWS, on_failure)
            log_file = self._open(LOG, on_failure)
            self.log = WriteAheadLog(log_file)
            self.manifest = Manifest.decode(log_contents(self.log, path), path)
            self.geometry = self.manifest.geometry
            for name in (ROWS, KEYS):
                if not os.path.lexists(Path(path, name)):
                    raise damage(path, name, 0, "the file is missing")
            self.keys = self._open(KEYS, on_failure)
            self.files = {ROWS: self.rows, KEYS: self.keys, LOG: log_file}
            self._check_commit_counter()
            self._check_sizes()
            self._stamps = [] if writes else self._read_stamps()
            if writes:  # its creator may have been killed before it synced the names
                sync_names(Path(path))
            self._closing = on_failure.pop_all()

    def entries(self, segment: int) -> Entries:
        """Return a segment's entries, one for each slot that has been filled."""
        if segment == self.manifest.tail.segment:
            return self.manifest.tail.entries()
        entries, position = np.empty(self.geometry.slots, ENTRY), self._block_at(segment)
        if status := syscalls.read(self.keys.record, position, entries.nbytes, entries.ctypes.data):
            raise datafile.failure(status)
        if checksum.crc32c(entries.ctypes.data, entries.nbytes) != self.manifest.sums[segment]:
            raise damage(self.path, KEYS, position, "a block does not match its checksum")
        return entries

    def seal(self, segment: int, parts: tuple[Entries, ...]) -> int:
        """Write a full segment's entries, and return their checksum."""
        nbytes, position = self.geometry.slots * ENTRY.itemsize, self._block_at(segment)
        padding = np.zeros(self.geometry.block_bytes - nbytes, np.uint8)
        pieces = [each.view(np.uint8) for each in (*parts, padding) if len(each)]
        block = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        if position + len(block) > self.blocks_size:
            self.resize_blocks(position + len(block))
        if status := syscalls.write_for_sync(self.keys.record, position, len(block), _at(block)):
            raise datafile.failure(status)
        return checksum.crc32c(_at(block), nbytes)

    @property
    def blocks_size(self) -> int:
        """The bytes in the file of keys before its commit counter, once writing has begun."""
        return self.keys.size - PAGE

    def resize_blocks(self, size: int) -> None:
        """Resize the blocks to this many bytes, and write the commit counter after them."""
        commit_counter.write(self.keys, size, self.manifest.commits)
        if size != self.blocks_size:
            self.keys.resize(size + PAGE)

    def after_commit(self) -> None:
        """Write the commit counter, and mark and compact the log. No failure undoes the commit."""
        commit_counter.write(self.keys, self.blocks_size, self.manifest.commits)
        self.log.after_commit()

    def require_names(self) -> None:
        """Raise unless one folder still has all three files. If they have moved, update `path`."""
        if missing := self._missing_from(self.path):
            for folder in self._current_folders():
                if not self._missing_from(folder):
                    self.path = folder
                    return
            raise deletion.deleted_error(missing[0].path)

    def lock_after_fork(self) -> None:
        """Take a reader's locks, which a child does not inherit, unless a writer has been first."""
        with locking(self.path):
            for file in self.files.values():
                file.lock_shared()
        if self._read_stamps() != self._stamps:
            reason = "the store was changed after this process was forked; open it again"
            raise StorageError(errno.ESTALE, reason, self.path)

    def suspected_loss(self) -> str | None:
        """Say why a store with no commit counter may have lost batches, if its files suggest so.

        A killed writer mostly leaves zeros after its log. But one whose large batch failed to
        commit leaves just what a cut does, so this is no proof of damage.
        """
        if self.log.was_closed or commit_counter.read(self.keys) is not None:
            return None
        geometry, log, (tail, _, filled) = self.geometry, self.files[LOG], self.manifest.tail
        segments = len(self.manifest.counts)
        slots = (
            tail * geometry.slots + filled if tail == segments - 1 else segments * geometry.slots
        )
        unnamed = self.rows.size - geometry.rows_size(slots)
        if unnamed <= 0 or not any(log.read(log.size - BLOCK, BLOCK)):
            return None
        is_short = unnamed <= geometry.rows_size(geometry.slots)
        if is_short and not self.rows.read(self.rows.size - unnamed, unnamed).strip(b"\0"):
            return None  # the file has only grown ahead of its rows
        return (
            f"its log may have been cut short: no commit names the last {format_size(unnamed)} of "
            "rows, and its writer kept no count of commits to show that they are one failed batch"
        )

    def needed_sizes(self) -> tuple[int, int]:
        """Return the least sizes of the files of rows and of keys."""
        slots, blocks = self.manifest.ends()
        return self.geometry.rows_size(slots), self._block_at(blocks)

    def close(self) -> None:
        """Mark the log as closed, and close the files. No native call may be under way."""
        self._is_open = False
        with self._closing:
            # Every batch is on the disk either way, and the log then reads as after a crash.
            if self._process == os.getpid():
                with contextlib.suppress(StorageError):
                    self.log.mark_closed()

    def _block_at(self, segment: int) -> int:
        return segment * self.geometry.block_bytes

    def _open(self, name: str, on_failure: contextlib.ExitStack) -> DataFile:
        file = DataFile(Path(self.path, name))
        on_failure.callback(file.close)
        with locking(self.path):
            if self.writes:
                _add_writer(file)
                on_failure.callback(file.remove_writer)
            else:
                file.lock_shared()
        file.require_name(file.path)
        file.refresh_size()  # which its last writer may have changed until now
        return file

    def _missing_from(self, folder: str) -> list[DataFile]:
        files = self.files.items()
        return [f for name, f in files if not datafile.is_named(f.identity, f"{folder}/{name}")]

    def _current_folders(self) -> list[str]:
        files = self.files.values() if self._is_open else ()
        return [str(Path(f"/proc/self/fd/{each.descriptor}").readlink().parent) for each in files]

    def _read_stamps(self) -> list[object]:
        """Return what any writer changes. The log's superblocks differ even within a clock tick."""
        statuses = [os.fstat(each.descriptor) for each in self.files.values()]
        superblocks = self.files[LOG].read(0, FRAMES_START)
        return [superblocks, *((each.st_size, each.st_mtime_ns) for each in statuses)]

    def _check_commit_counter(self) -> None:
        is_past_the_blocks = self.keys.size > self.needed_sizes()[1]
        if (
            is_past_the_blocks
            and (seen := commit_counter.read(self.keys) or 0) > self.manifest.commits
        ):
            what = (
                f"it is older than {KEYS!r}, and has {self.manifest.commits:,} of the {seen:,} "
                "commits that were made"
            )
            raise damage(self.path, LOG, 0, what)

    def _check_sizes(self) -> None:
        files = (ROWS, self.rows), (KEYS, self.keys)
        for (name, file), size in zip(files, self.needed_sizes(), strict=True):
            if file.size < size:
                raise damage(self.path, name, file.size, f"it is cut short, from {size} bytes")


def _add_writer(file: DataFile) -> None:
    try:
        file.add_writer()
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EACCES):
            error.add_note("A store that cannot be written can be opened with mode='r'.")
        raise


def log_contents(log: WriteAheadLog, path: str) -> list[Bytes]:
    if log.partitions > _MOST_PARTITIONS:
        raise UnsupportedError(f"{path!r} has a log, but is not a warpstore store")
    return log.replay()


def _why_no_log(path: str) -> Exception:
    if not Path(path).is_dir():
        with naming(path):
            os.stat(path)  # noqa: PTH116
        return UnsupportedError(f"{path!r} is a file, and a store is a folder")
    if Path(path, ROWS).is_file() and Path(path, KEYS).is_file():
        if Path(path, ROWS).stat().st_size:
            return damage(path, LOG, 0, "the file is missing")
        return FormatError(f"the store {path!r} was never finished; create it again")
    return UnsupportedError(f"{path!r} is not a warpstore store: it has no file {LOG!r}")


@contextlib.contextmanager
def locking(path: str) -> Iterator[None]:
    """Make a refusal of a file's lock in the block name the store instead."""
    try:
        yield
    except StorageError as error:
        if error.errno != errno.EBUSY:
            raise
        raise StorageError(errno.EBUSY, error.strerror, path) from None


def sync_names(folder: Path) -> None:
    for each in (folder, folder.resolve().parent):
        with contextlib.suppress(PermissionError):
            sync_folder(each)


def _at(array: np.ndarray) -> int:
    return int(array.ctypes.data)
