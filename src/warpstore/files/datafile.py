"""An open data file, as Python sees it."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import resource
import stat
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import FormatError, StorageError
from warpstore.files import calls, sigbus, table
from warpstore.files.statuses import CUT_SHORT, READING, SYNCING, Failure

Path = str | os.PathLike[str]

_mmap, _munmap = table.libc.mmap, table.libc.munmap
_mmap.restype = ctypes.c_ssize_t
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_SYNCS_AT_ONCE = 16

_numbers = table.Numbers(table.MOST_FILES, "files")
_by_number = weakref.WeakValueDictionary[int, "DataFile"]()


class DataFile:
    """It is open for reading, and for writing while it has `writers`."""

    def __init__(self, path: Path) -> None:
        self.path = os.fsdecode(path)
        self.writers = 0
        self.descriptor = open_regular(path, os.O_RDONLY)
        try:
            status = os.fstat(self.descriptor)
            self._number = _numbers.take()
        except BaseException:
            os.close(self.descriptor)
            raise
        self.identity = status.st_dev, status.st_ino
        self.size, self.modified = status.st_size, status.st_mtime_ns
        self._locker = 0  # the process that took the lock
        self._place = table.RECORDS + self._number * table.RECORD_BYTES
        self.record = table.address(self._place)
        _by_number[self._number] = self
        sigbus.install()
        # A file that cannot be mapped is read with system calls.
        mapping = max(_mmap(0, self.size, mmap.PROT_READ, mmap.MAP_SHARED, self.descriptor, 0), 0)
        table.words(self._place, table.RECORD_BYTES)[:] = 0
        self.put(table.DESCRIPTOR, self.descriptor)
        self.put(table.DIRECT_DESCRIPTOR, -1)
        self.put(table.UNMAPPED, not mapping)
        self.put(table.SIZE, self.size)
        self.put(table.MAPPING, mapping)
        table.put(table.FILES_EVER, max(table.get(table.FILES_EVER), self._number + 1))

    def get(self, field: int) -> int:
        return table.get(self._place + field)

    def put(self, field: int, value: int) -> None:
        table.put(self._place + field, value)

    def add_writer(self) -> None:
        """The first takes the file's lock."""
        if not self.writers:
            with contextlib.ExitStack() as stack:
                writable = self.reopen(os.O_RDWR)
                stack.callback(os.close, writable)
                lock(writable, self.path)
                # Service threads may be reading, so the descriptors keep their numbers.
                if (direct := self.get(table.DIRECT_DESCRIPTOR)) >= 0:
                    writable_direct = self.reopen(os.O_RDWR | os.O_DIRECT)
                    stack.callback(os.close, writable_direct)
                    os.dup2(writable_direct, direct, inheritable=False)
                os.dup2(writable, self.descriptor, inheritable=False)
            self._locker = os.getpid()
            self.put(table.UNSYNCED, 1)  # whoever wrote it last may not have synced it
        self.writers += 1

    def remove_writer(self) -> None:
        self.writers -= 1
        # A forked child shares the lock: closing would not free it, and it is not the child's.
        if not self.writers and self._locker == os.getpid():
            self.modified = os.fstat(self.descriptor).st_mtime_ns
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def reopen(self, flags: int) -> int:
        """Another descriptor of this file, even if it has been renamed."""
        try:
            return open_regular(f"/proc/self/fd/{self.descriptor}", flags)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, self.path) from None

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
        source = np.frombuffer(data, np.uint8)
        if status := calls.write(self.record, position, len(data), source.ctypes.data):
            raise failure(status)

    def traffic(self) -> NDArray[np.int64]:
        """The counts from table.READS to table.ERRORS."""
        lines = table.words(self._place + table.TRAFFIC, table.RECORD_BYTES - table.TRAFFIC)
        totals = lines.reshape(table.MOST_THREADS, -1).sum(axis=0)
        return np.asarray(totals[: table.ERRORS // 8 + 1], np.int64)

    def close(self) -> None:
        """No native call may be under way."""
        mapping = self.get(table.MAPPING)
        self.put(table.MAPPING, 0)
        if mapping:
            _munmap(mapping, self.size)
        if (direct := self.get(table.DIRECT_DESCRIPTOR)) >= 0:
            os.close(direct)
        del _by_number[self._number]
        _numbers.give_back(self._number)
        os.close(self.descriptor)

    def _failure(self, action: int, code: int, position: int) -> StorageError:
        if code == CUT_SHORT:
            now = os.fstat(self.descriptor).st_size
            reason = f"the file was cut short while open, from {self.size} bytes to {now}"
            return StorageError(errno.ENODATA, reason, self.path)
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
    return file._failure(action, code, file.get(table.FAILED_AT))


def sync(files: Iterable[DataFile]) -> None:
    """All of them, whatever fails, and at once, since they may be on several drives."""
    records = [file.record for file in files]
    if len(records) > 1:
        # No thread can start while Python exits. The loop below does whatever is left.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
            for record in records:
                threads.submit(calls.sync, record)
    if status := max(map(calls.sync, records), default=0):
        raise failure(status)


def open_regular(path: Path, flags: int) -> int:
    # Without O_NONBLOCK, opening a pipe would wait for a writer.
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    except OSError as error:
        if error.errno != errno.EMFILE or not _allow_more_descriptors():
            raise
        return open_regular(path, flags)
    try:
        mode, name = os.fstat(descriptor).st_mode, os.fsdecode(path)
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
        if not stat.S_ISREG(mode):
            raise FormatError(f"{name!r} is a pipe or a device, not a regular file")
        os.set_blocking(descriptor, True)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def lock(descriptor: int, path: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        reason = "it is open for writing, in another cache or process or in an array of this one"
        raise StorageError(errno.EBUSY, reason, path) from None


def _allow_more_descriptors() -> bool:
    """The usual soft limit of 1,024 is less than the shards of a data set."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted > soft
