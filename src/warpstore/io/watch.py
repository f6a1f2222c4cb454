"""Detecting, by polling their times and sizes, that someone else has changed open files."""

import enum
import errno
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warpstore.errors import StorageError
from warpstore.io import file_table
from warpstore.io.datafile import DataFile
from warpstore.io.descriptors import naming
from warpstore.io.volume import Segment

_STALE_SECONDS = 1.0  # the longest that a reader may go on with old data
_LONGEST_PAUSE_SECONDS = _STALE_SECONDS / 2
_PAUSE_PER_POLL = 50  # so that polling takes a fiftieth of the time, however slow the file system
# For this long after a change, a file's times are not trusted to show the next.
# A store through a mapping moves the file's time only if its page is clean, which takes Linux up
# to 35 s. And a long write moves it before copying anything.
_UNTRUSTED_SECONDS = 40.0
_COARSEST_CLOCK_SECONDS = 2.0

# The checksums of each file's first bytes when it was opened, by the number of bytes.
_headers = weakref.WeakKeyDictionary[DataFile, dict[int, int]]()
_watches = weakref.WeakSet["FileWatch"]()


class Change(enum.Enum):
    NONE = enum.auto()
    POSSIBLE = enum.auto()  # as after a rename, or so soon after a write that another may not show
    WRITTEN = enum.auto()


class _Status(NamedTuple):
    modified: int
    size: int
    changed: int  # it moves on a rename too, but no program can set it back

    @classmethod
    def of(cls, file: DataFile) -> "_Status":
        with naming(file.path):
            status = os.fstat(file.descriptor)
        return cls(status.st_mtime_ns, status.st_size, status.st_ctime_ns)

    def has_data_of(self, other: "_Status") -> bool:
        return (self.modified, self.size) == (other.modified, other.size)


class FileWatch:
    """Detects when the cached pages of a volume may be out of date. Any thread may call it.

    `header_bytes` says how much of a file describes the array at an offset. Files for which
    `is_being_written` is true are left out, since their changes are our own.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        header_bytes: Callable[[DataFile, int], int],
        is_being_written: Callable[[DataFile], bool],
    ) -> None:
        # Held while the files are used, so that none is after `stop`. No other lock is taken in it.
        self.lock = threading.RLock()
        _watches.add(self)
        self._is_being_written = is_being_written
        self._header_sizes: dict[DataFile, set[int]] = {}
        self._statuses: dict[DataFile, _Status] = {}
        self._replica_sets = [e.files for e in segments if len(e.files) > 1 and not e.stripe_bytes]
        self.next_poll = self._untrusted_until = 0.0
        self._polled_at = self._renewed_at = time.monotonic()
        for segment in segments:
            for file in segment.files:
                nbytes = header_bytes(file, segment.start)
                self._header_sizes.setdefault(file, set()).add(nbytes)
                if nbytes not in (known := _headers.setdefault(file, {})):
                    known[nbytes] = _checksum(file, nbytes)
        for file in self._header_sizes:
            status = _Status.of(file)
            # Its header was read when it was opened, which for a concatenation may be long ago.
            self._statuses[file] = (
                status if file.writers else status._replace(modified=file.modified)
            )
            seconds, fraction = divmod(status.modified, 10**9)
            if not fraction and abs(time.time() - seconds) < _COARSEST_CLOCK_SECONDS:
                self._untrusted_until = self._polled_at + _COARSEST_CLOCK_SECONDS

    def poll(self) -> Change:
        """Return whether the files have changed. It checks them unless the last poll was recent."""
        if (start := time.monotonic()) >= self.next_poll:
            with self.lock:
                if changes := self._changes():
                    return Change.WRITTEN if self._written(changes) else Change.POSSIBLE
                self._polled_at = end = time.monotonic()
                self.next_poll = end + min(_PAUSE_PER_POLL * (end - start), _LONGEST_PAUSE_SECONDS)
        is_due = start > self._renewed_at + _LONGEST_PAUSE_SECONDS
        is_untrusted = self._renewed_at < self._untrusted_until
        return Change.POSSIBLE if is_due and is_untrusted else Change.NONE

    def renew(self, require_same_arrays: Callable[[set[DataFile]], None]) -> None:
        """Accept the files as they now are, or raise if one may no longer hold the same array.

        `require_same_arrays` makes any further checks, of the files that have been written.
        """
        with self.lock:
            changes, now = self._changes(), time.monotonic()
            written = self._written(changes)
            for replicas in self._replica_sets:
                # One that has changed alone has been cut, or restored from a copy.
                if any(
                    file not in written and not file.get(file_table.FAULTY) for file in replicas
                ):
                    for file in written.intersection(replicas):
                        file.mark_faulty()
                        written.remove(file)
                        self._statuses[file] = changes.pop(file)
            for file, status in changes.items():
                for nbytes in self._header_sizes[file]:
                    if status.size < nbytes:
                        raise file.truncated_error()
                    if _checksum(file, nbytes) != _headers[file][nbytes]:
                        raise rewritten(file, "open it again")
            require_same_arrays(written)
            self._statuses |= changes
            self._polled_at = self._renewed_at = now
            if written:
                self._untrusted_until = now + _UNTRUSTED_SECONDS

    def verify_launches(self, last_read: Callable[[], float]) -> StorageError | None:
        """Return an error if launches that have now ended were reading long after a change.

        `last_read` gives the time at which any kernel last asked the host for anything.
        """
        limit = self._polled_at + _STALE_SECONDS
        if (now := time.monotonic()) < limit or last_read() < limit:
            return None
        self._polled_at = now
        try:
            with self.lock:
                written = self._written(self._changes())
        except StorageError as error:
            return error
        outcome = "a kernel may have read a mix of old and new data"
        return rewritten(written.pop(), outcome) if written else None

    def stop(self) -> None:
        """Stop using the files. Call it before they are closed."""
        with self.lock:
            self._statuses.clear()

    def _written(self, changes: dict[DataFile, _Status]) -> set[DataFile]:
        return {file for file, new in changes.items() if not new.has_data_of(self._statuses[file])}

    def _changes(self) -> dict[DataFile, _Status]:
        changes = {}
        for file, old in self._statuses.items():
            if self._is_being_written(file) or (new := _Status.of(file)) == old:
                continue
            if self._is_being_written(file):  # another thread has just begun to
                continue
            if new.modified == file.modified != old.modified:  # by a writer of ours, now closed
                self._statuses[file] = new
                _headers[file] |= {n: _checksum(file, n) for n in self._header_sizes[file]}
            else:
                changes[file] = new
        return changes


def rewritten(file: DataFile, outcome: str) -> StorageError:
    return StorageError(errno.ESTALE, f"the file was rewritten while open; {outcome}", file.path)


def _checksum(file: DataFile, nbytes: int) -> int:
    return zlib.crc32(file.read(0, nbytes))


def _reset_locks_in_child() -> None:
    for watch in _watches:
        watch.lock = threading.RLock()  # its holder may have stayed in the parent


os.register_at_fork(after_in_child=_reset_locks_in_child)
