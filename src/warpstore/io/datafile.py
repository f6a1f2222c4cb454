"""An open data file, as Python sees it."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import warnings
import weakref
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import StorageError
from warpstore.io import file_table, sigbus, syscalls
from warpstore.io.descriptors import naming, open_regular
from warpstore.io.locks import FileLock
from warpstore.io.parallel import thread_pool
from warpstore.io.statuses import CUT_SHORT, READING, SYNCING, Failure

Path = str | os.PathLike[str]
Identity = tuple[int, int]  # a device and an inode

_mmap, _munmap = file_table.libc.mmap, file_table.libc.munmap
_mmap.restype = ctypes.c_ssize_t
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_fallocate = file_table.libc.fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)

_KEEP_SIZE, _LEAST_RESERVED = 1, 1 << 20
_HOLLOW_SHARE = 16  # a file is hollow if less than one part in so many is on the disk
_SYNCS_AT_ONCE = 16
_NO_LOCKS = "the file system has no flock, so a writer in another process will not be refused"

_numbers = file_table.Numbers(file_table.MOST_FILES, "files")
_by_number = weakref.WeakValueDictionary[int, "DataFile"]()


class DataFile:
    """It is open for reading, and for writing while it has `writers`."""

    def __init__(self, path: Path) -> None:
        self.path = os.fsdecode(path)
        self.writers = 0
        self.has_been_written = False  # by its present writers
        with naming(self.path), contextlib.ExitStack() as on_failure:
            self.descriptor = open_regular(path, os.O_RDONLY)
            on_failure.callback(os.close, self.descriptor)
            status = os.fstat(self.descriptor)
            self._number = _numbers.take()
            on_failure.pop_all()
        self.identity = _identity(status)
        self.size, self.modified = status.st_size, status.st_mtime_ns
        self._lock: FileLock | None = None
        self._place = file_table.RECORDS + self._number * file_table.RECORD_BYTES
        self.record = file_table.address(self._place)
        sigbus.install()
        file_table.words(self._place, file_table.RECORD_BYTES)[:] = 0
        self.put(file_table.DESCRIPTOR, self.descriptor)
        self.put(file_table.DIRECT_DESCRIPTOR, -1)
        self.put(file_table.SIZE, self.size)
        self._mapped_bytes = 0
        self.map(self.size)
        _by_number[self._number] = self
        file_table.put(
            file_table.FILES_EVER, max(file_table.get(file_table.FILES_EVER), self._number + 1)
        )

    def get(self, field: int) -> int:
        return file_table.get(self._place + field)

    def put(self, field: int, value: int) -> None:
        file_table.put(self._place + field, value)

    def add_writer(self) -> None:
        """The first takes the file's lock."""
        if not self.writers:
            if (direct := self.get(file_table.DIRECT_DESCRIPTOR)) >= 0:
                self._reopen_as(direct, os.O_RDWR | os.O_DIRECT)
            if not self._take_lock(shared=False):
                warnings.warn(_NO_LOCKS, RuntimeWarning, stacklevel=1)
            self.put(file_table.UNSYNCED, 1)  # whoever wrote it last may not have synced it
            self.note_holes()
        self.writers += 1

    def keep_writers_out(self) -> None:
        """Take a shared lock until the file is closed. A forked child must take its own."""
        if not self.is_locked:
            self._take_lock(shared=True)

    @property
    def is_locked(self) -> bool:
        return self._lock is not None and self._lock.is_held

    def require_name(self, path: str) -> None:
        """For a new writer, whose writes would otherwise go to a file with no name."""
        if not is_named(self.identity, path):
            raise StorageError(errno.EBUSY, "it was replaced while being opened", path)

    def note_size(self) -> None:
        """For a file whose size may have changed, or will. It is then not mapped."""
        self.unmap()
        with naming(self.path):
            self.size = os.fstat(self.descriptor).st_size
        self.put(file_table.SIZE, self.size)

    def note_holes(self) -> None:
        with contextlib.suppress(OSError):
            allocated = os.fstat(self.descriptor).st_blocks * 512
            self.put(file_table.HOLLOW, allocated * _HOLLOW_SHARE < self.size)

    def remove_writer(self) -> None:
        self.writers -= 1
        if not self.writers and self.is_locked:
            if self.has_been_written:  # else any change was someone else's
                with contextlib.suppress(OSError):  # then the file only looks changed
                    self.modified = os.fstat(self.descriptor).st_mtime_ns
            self.has_been_written = False
            self._unlock()

    def reopen(self, flags: int) -> int:
        """Another descriptor of this file, even if it has been renamed."""
        with naming(self.path):
            return open_regular(f"/proc/self/fd/{self.descriptor}", flags)

    def read(self, position: int, nbytes: int) -> bytes:
        """Fewer bytes only at the end of the file."""
        data = b""
        try:
            while len(data) < nbytes and (
                more := os.pread(self.descriptor, nbytes - len(data), position + len(data))
            ):
                data += more
        except OSError as error:
            raise self._failure(READING, error.errno or errno.EIO, position) from None
        return data

    def write(self, position: int, data: bytes) -> None:
        source, self.has_been_written = np.frombuffer(data, np.uint8), True
        if status := syscalls.write(self.record, position, len(data), source.ctypes.data):
            raise failure(status)

    def avoid(self) -> None:
        """Send a replica's reads to the others, and count that as an error."""
        self.put(file_table.AVOIDED, 1)
        self.put(
            file_table.TRAFFIC + file_table.ERRORS,
            self.get(file_table.TRAFFIC + file_table.ERRORS) + 1,
        )

    def traffic(self) -> NDArray[np.int64]:
        """The counts from file_table.READS to file_table.ERRORS."""
        lines = file_table.words(
            self._place + file_table.TRAFFIC, file_table.RECORD_BYTES - file_table.TRAFFIC
        )
        totals = lines.reshape(file_table.MOST_THREADS, -1).sum(axis=0)
        return np.asarray(totals[: file_table.ERRORS // 8 + 1], np.int64)

    def resize(self, size: int) -> None:
        if status := syscalls.resize(self.record, size):
            raise failure(status)
        old, self.size = self.size, size
        if size - old >= _LEAST_RESERVED:
            # Only a hint: writes go faster to blocks that are there already.
            _fallocate(self.descriptor, _KEEP_SIZE, old, size - old)

    def map(self, nbytes: int) -> None:
        """The file may grow to `nbytes`. One that cannot be mapped is read with system calls."""
        self.unmap()
        mapping = 0
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            source = self.descriptor
            if self.is_locked:  # a forked child would keep the lock through the mapping
                source = self.reopen(os.O_RDONLY)
                stack.callback(os.close, source)
            mapping = max(_mmap(0, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, source, 0), 0)
        self._mapped_bytes = nbytes
        self.put(file_table.MAPPING, mapping)
        self.put(file_table.UNMAPPED, not mapping)

    def leak_mapping(self) -> None:
        """In place of unmapping, if a native call may never end."""
        self._mapped_bytes = 0

    def unmap(self) -> None:
        """For a file whose size will change. No native call may be under way."""
        mapping = self.get(file_table.MAPPING)
        self.put(file_table.UNMAPPED, 1)
        self.put(file_table.MAPPING, 0)
        if mapping:
            _munmap(mapping, self._mapped_bytes)

    def close(self) -> None:
        """No native call may be under way."""
        self.unmap()
        self._unlock()
        if self.get(file_table.SYNC_ERROR):
            # Linux keeps the pages that it failed to write, as clean, so they would pass for the
            # disk's when the file is next opened.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        for descriptor in {self.descriptor, self.get(file_table.DIRECT_DESCRIPTOR)} - {-1}:
            # It is closed regardless, and a sync has reported whatever was not written.
            with contextlib.suppress(OSError):
                os.close(descriptor)
        del _by_number[self._number]
        _numbers.give_back(self._number)

    def cut_short(self) -> StorageError:
        """Return the error for a file that has lost its end."""
        before, now = self.get(file_table.SIZE), os.fstat(self.descriptor).st_size
        reason = f"the file was cut short while open, from {before} bytes to {now}"
        return StorageError(errno.ENODATA, reason, self.path)

    def _take_lock(self, *, shared: bool) -> bool:
        """Lock a description that no mapping shares, and say whether other processes see that."""
        self._unlock()
        self._reopen_as(self.descriptor, os.O_RDONLY if shared else os.O_RDWR)
        with naming(self.path):
            self._lock = FileLock(self.descriptor, self.path, shared=shared)
        return self._lock.is_enforced

    def _unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def _reopen_as(self, descriptor: int, flags: int) -> None:
        """Open the file again under the same number, since service threads may be reading."""
        fresh = self.reopen(flags)
        try:
            with naming(self.path):
                os.dup2(fresh, descriptor, inheritable=False)
        finally:
            os.close(fresh)

    def _failure(self, action: int, code: int, position: int) -> StorageError:
        if code == CUT_SHORT:
            return self.cut_short()
        if action == SYNCING:
            reason = f"a sync failed, so writes since the last may be lost: {os.strerror(code)}"
        else:
            verb = "reading" if action == READING else "writing"
            reason = f"{verb} byte {position}: {os.strerror(code)}"
        return StorageError(code, reason, self.path)


def failure(status: int) -> StorageError:
    """The error for a status of native code."""
    number, action, code = Failure.of(status)
    if (file := _by_number.get(number)) is None:
        return StorageError(code, f"the host refused a kernel's request: {os.strerror(code)}")
    return file._failure(action, code, file.get(file_table.FAILED_AT))


def sync(files: Iterable[DataFile]) -> None:
    """All of them, whatever fails, and at once, since they may be on several drives."""
    files = list(files)
    if len(due := [file.record for file in files if file.get(file_table.UNSYNCED)]) > 1:
        with thread_pool(_SYNCS_AT_ONCE) as offer:  # the loop below does whatever is left
            for record in due:
                offer(functools.partial(syscalls.sync, record))
    if status := max((syscalls.sync(file.record) for file in files), default=0):
        raise failure(status)
    for file in files:
        if file.get(file_table.HOLLOW):
            file.note_holes()


def is_named(identity: Identity, path: Path) -> bool:
    try:
        return _identity(os.stat(path)) == identity  # noqa: PTH116
    except OSError:
        return False


def _identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino
