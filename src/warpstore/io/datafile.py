"""An open data file: the Python owner of one record in the file table."""

import contextlib
import ctypes
import errno
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import StorageError
from warpstore.io import file_table, sigbus, syscalls
from warpstore.io.descriptors import naming, open_regular
from warpstore.io.locks import FileLock
from warpstore.io.parallel import thread_pool
from warpstore.io.statuses import CUT_SHORT, READING, SYNCING, Failure

Path = str | os.PathLike[str]
Identity = tuple[int, int]  # st_dev and st_ino

_fallocate = file_table.libc.fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)

_KEEP_SIZE, _MIN_PREALLOCATION = 1, 1 << 20
_SPARSE_RATIO = 16  # a file is sparse if less than 1/16 of it is allocated
_MAX_PARALLEL_SYNCS = 16
_NO_LOCKS = "the file system has no flock, so a writer in another process will not be refused"

_by_number = weakref.WeakValueDictionary[int, "DataFile"]()
_latest_writers = weakref.WeakValueDictionary[Identity, "DataFile"]()


class DataFile:
    """A file that is open for reading, and also for writing while it has `writers`."""

    def __init__(self, path: Path) -> None:
        self.path = os.fsdecode(path)
        self.writers = 0
        self.has_been_written = False  # by its current writers
        # A launch may open the direct descriptor, in the mode that `writers` needs, at any time.
        self.mode_lock = threading.RLock()
        # Each stops a use of its pages in the OS cache, which direct writes would outdate.
        self.pinners: set[Callable[[], None]] = set()
        with naming(self.path), contextlib.ExitStack() as on_failure:
            self.descriptor = open_regular(path, os.O_RDONLY)
            on_failure.callback(os.close, self.descriptor)
            status = os.fstat(self.descriptor)
            self._number = file_table.new_record()
            on_failure.pop_all()
        self.identity = _identity(status)
        self.size, self.modified = status.st_size, status.st_mtime_ns
        self._lock: FileLock | None = None
        self._record_offset = file_table.record_offset(self._number)
        self.record = file_table.address(self._record_offset)
        sigbus.install()
        self.put(file_table.DESCRIPTOR, self.descriptor)
        self.put(file_table.DIRECT_DESCRIPTOR, -1)
        self.put(file_table.SIZE, self.size)
        self._mapped_bytes = 0
        self.map(self.size)
        _by_number[self._number] = self

    def get(self, field: int) -> int:
        """Return a word of the file's record. `field` is an offset from `file_table`."""
        return file_table.get(self._record_offset + field)

    def put(self, field: int, value: int) -> None:
        file_table.put(self._record_offset + field, value)

    def add_writer(self) -> None:
        """Register a writer. The first one takes the file's exclusive lock."""
        with self.mode_lock:
            if not self.writers:
                if (direct := self.get(file_table.DIRECT_DESCRIPTOR)) >= 0:
                    self._reopen_as(direct, os.O_RDWR | os.O_DIRECT)
                if not self._take_lock(shared=False):
                    warnings.warn(_NO_LOCKS, RuntimeWarning, stacklevel=1)
                self.put(file_table.UNSYNCED, 1)  # the previous writer may not have synced
                self.update_sparse()
                _latest_writers[self.identity] = self
            self.writers += 1

    @property
    def has_other_writer(self) -> bool:
        """Whether this process is writing the same file through another DataFile."""
        writer = _latest_writers.get(self.identity, self)
        return writer is not self and writer.writers > 0

    def lock_shared(self) -> None:
        """Take a shared lock until the file is closed. A forked child must take its own."""
        if not self.is_locked:
            self._take_lock(shared=True)

    @property
    def is_locked(self) -> bool:
        return self._lock is not None and self._lock.is_held

    def require_name(self, path: str) -> None:
        """Raise unless `path` still names this file, so that a new writer's data is not lost."""
        if not is_named(self.identity, path):
            raise StorageError(errno.EBUSY, "it was replaced while being opened", path)

    def refresh_size(self) -> None:
        """Unmap the file and read its size again. Call it if the size may change."""
        self.unmap()
        with naming(self.path):
            self.size = os.fstat(self.descriptor).st_size
        self.put(file_table.SIZE, self.size)

    def update_sparse(self) -> None:
        """Record whether the file is mostly holes."""
        with contextlib.suppress(OSError):
            allocated = os.fstat(self.descriptor).st_blocks * 512
            self.put(file_table.SPARSE, allocated * _SPARSE_RATIO < self.size)

    def remove_writer(self) -> None:
        """Unregister a writer. The last one releases the file's lock."""
        is_last = self.writers == 1 and self.is_locked
        # Before the count falls, after which a reader's FileWatch compares the times.
        if is_last and self.has_been_written:  # otherwise any change came from elsewhere
            with contextlib.suppress(OSError):  # at worst, the file appears modified
                self.modified = os.fstat(self.descriptor).st_mtime_ns
        self.writers -= 1
        if is_last:
            self.has_been_written = False
            self._unlock()

    def reopen(self, flags: int) -> int:
        """Open and return another descriptor for this file, even if it has been renamed."""
        with naming(self.path):
            return open_regular(f"/proc/self/fd/{self.descriptor}", flags)

    def read(self, position: int, nbytes: int) -> bytes:
        """Read `nbytes` at `position`. The result is shorter only at the end of the file."""
        data = b""
        try:
            while len(data) < nbytes and (
                more := os.pread(self.descriptor, nbytes - len(data), position + len(data))
            ):
                data += more
        except OSError as error:
            raise self.error_for(READING, error.errno or errno.EIO, position) from None
        return data

    def write(self, position: int, data: bytes) -> None:
        source, self.has_been_written = np.frombuffer(data, np.uint8), True
        if status := syscalls.write(self.record, position, len(data), source.ctypes.data):
            raise failure(status)

    def mark_faulty(self) -> None:
        """Mark this replica as faulty, so that reads go to the others, and count an error."""
        self.put(file_table.FAULTY, 1)
        self.put(
            file_table.TRAFFIC + file_table.ERRORS,
            self.get(file_table.TRAFFIC + file_table.ERRORS) + 1,
        )

    def io_counters(self) -> NDArray[np.int64]:
        """Return the I/O counters, `file_table.READS` to `ERRORS`, summed over the threads."""
        lines = file_table.words(
            self._record_offset + file_table.TRAFFIC, file_table.RECORD_BYTES - file_table.TRAFFIC
        )
        totals = lines.reshape(file_table.MAX_IO_THREADS, -1).sum(axis=0)
        return np.asarray(totals[: file_table.ERRORS // 8 + 1], np.int64)

    def resize(self, size: int) -> None:
        if status := syscalls.resize(self.record, size):
            raise failure(status)
        old, self.size = self.size, size
        if size - old >= _MIN_PREALLOCATION:
            # Best effort: writes to preallocated blocks are faster.
            _fallocate(self.descriptor, _KEEP_SIZE, old, size - old)

    def map(self, nbytes: int) -> None:
        """Map the file, with room to grow to `nbytes`. If that fails, reads use system calls."""
        self.unmap()
        mapping = 0
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            source = self.descriptor
            if self.is_locked:  # a forked child would keep the lock through the mapping
                source = self.reopen(os.O_RDONLY)
                stack.callback(os.close, source)
            mapping = file_table.map_file(source, 0, nbytes)
        self._mapped_bytes = nbytes
        self.put(file_table.MAPPING, mapping)
        self.put(file_table.UNMAPPED, not mapping)

    def leak_mapping(self) -> None:
        """Never unmap the current mapping. Use it when a native call may never return."""
        self._mapped_bytes = 0

    def unmap(self) -> None:
        """Unmap the file, as before a change of size. No native call may be in flight."""
        mapping = self.get(file_table.MAPPING)
        self.put(file_table.UNMAPPED, 1)
        self.put(file_table.MAPPING, 0)
        if mapping:
            file_table.libc.munmap(mapping, self._mapped_bytes)

    def close(self) -> None:
        """Close the file and free its record. No native call may be in flight."""
        self.unmap()
        self._unlock()
        if self.get(file_table.SYNC_ERROR):
            # Linux keeps pages whose write-back failed, marked clean. Drop them, or the next open
            # would read them as if they were on disk.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        for descriptor in {self.descriptor, self.get(file_table.DIRECT_DESCRIPTOR)} - {-1}:
            # close() frees the descriptor even on error, and a sync has reported any lost write.
            with contextlib.suppress(OSError):
                os.close(descriptor)
        del _by_number[self._number]
        file_table.record_numbers.release(self._number)

    def truncated_error(self) -> StorageError:
        """Return the error for a file that was truncated while open."""
        before, now = self.get(file_table.SIZE), os.fstat(self.descriptor).st_size
        change = f"from {before} bytes to {now}" if now < before else "and has grown back"
        reason = f"the file was cut short while open, {change}"
        return StorageError(errno.ENODATA, reason, self.path)

    def _take_lock(self, *, shared: bool) -> bool:
        """Lock the file, and return whether the lock also excludes other processes.

        The lock is on a new open file description, which no mapping shares.
        """
        self._unlock()
        self._reopen_as(self.descriptor, os.O_RDONLY if shared else os.O_RDWR)
        with naming(self.path):
            self._lock = FileLock(self.descriptor, self.path, shared=shared)
        return self._lock.is_enforced

    def _unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def _reopen_as(self, descriptor: int, flags: int) -> None:
        """Reopen the file under the same descriptor, since service threads may be reading."""
        fresh = self.reopen(flags)
        try:
            with naming(self.path):
                os.dup2(fresh, descriptor, inheritable=False)
        finally:
            os.close(fresh)

    def error_for(self, action: int, code: int, position: int) -> StorageError:
        """Return the exception for an action on this file that failed with `code`."""
        if code == CUT_SHORT:
            return self.truncated_error()
        if action == SYNCING:
            reason = f"a sync failed, so writes since the last may be lost: {os.strerror(code)}"
        else:
            verb = "reading" if action == READING else "writing"
            reason = f"{verb} byte {position}: {os.strerror(code)}"
        return StorageError(code, reason, self.path)


def failure(status: int) -> StorageError:
    """Return the exception for a nonzero status from native code."""
    number, action, code = Failure.of(status)
    if (file := _by_number.get(number)) is None:
        return StorageError(code, f"the host refused a kernel's request: {os.strerror(code)}")
    return file.error_for(action, code, file.get(file_table.FAILED_AT))


def sync(files: Iterable[DataFile]) -> None:
    """Sync every file, even if some fail. The syncs run in parallel, to use several drives."""
    files = list(files)
    if len(due := [file.record for file in files if file.get(file_table.UNSYNCED)]) > 1:
        with thread_pool(_MAX_PARALLEL_SYNCS) as submit:  # the loop below syncs any that are left
            for record in due:
                submit(functools.partial(syscalls.sync, record))
    if status := max((syscalls.sync(file.record) for file in files), default=0):
        raise failure(status)
    for file in files:
        if file.get(file_table.SPARSE):
            file.update_sparse()


def is_named(identity: Identity, path: Path) -> bool:
    """Return whether `path` names the file with this identity."""
    try:
        return _identity(os.stat(path)) == identity  # noqa: PTH116
    except OSError:
        return False


def _identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino
