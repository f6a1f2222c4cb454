"""Opening and closing a data file."""

import ctypes
import errno
import itertools
import mmap
import os
import stat

from warpstore.errors import CapacityError, FormatError, StorageError
from warpstore.files import sigbus, table
from warpstore.files.reading import CUT_SHORT

_mmap, _munmap = table.libc.mmap, table.libc.munmap
_mmap.restype = ctypes.c_ssize_t
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_never_used = itertools.count()
_free_numbers: list[int] = []


class DataFile:
    """A file open for reading. Once it is exposed, native code reads it by its `number`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fsdecode(path)
        self.number: int | None = None
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(self._descriptor)
        self.size = status.st_size
        if not stat.S_ISREG(status.st_mode):
            self.close()
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.path)
            raise FormatError(f"{self.path!r} is a pipe or a device, not a regular file")
        os.set_blocking(self._descriptor, True)

    def read(self, position: int, nbytes: int) -> bytes:
        """Fewer bytes only at the end of the file."""
        data = b""
        try:
            while len(data) < nbytes and (
                more := os.pread(self._descriptor, nbytes - len(data), position + len(data))
            ):
                data += more
        except OSError as error:
            raise self.failure(error.errno or errno.EIO, position) from None
        return data

    def expose(self, start: int, nbytes: int) -> int:
        """Let native code read `nbytes` from `start`, as an array's bytes from zero."""
        try:
            number = _free_numbers.pop()
        except IndexError:
            number = next(_never_used)
        if number >= table.MOST_FILES:
            raise CapacityError(f"a process can have {table.MOST_FILES} arrays open at once")
        sigbus.install()
        # A file that cannot be mapped is read with system calls.
        mapping = max(
            _mmap(0, start + nbytes, mmap.PROT_READ, mmap.MAP_SHARED, self._descriptor, 0), 0
        )
        self.number = number
        self._put(table.DESCRIPTOR, self._descriptor)
        self._put(table.START, start)
        self._put(table.UNMAPPED, not mapping)
        self._put(table.LENGTH, nbytes)
        self._put(table.MAPPING, mapping)
        table.put(table.FILES_EVER, max(table.get(table.FILES_EVER), number + 1))
        return number

    def failure(self, status: int, position: int) -> StorageError:
        """The error for a read at `position` that gave `status`."""
        if status == CUT_SHORT:
            now = os.fstat(self._descriptor).st_size
            reason = f"the file was cut short while open, from {self.size} bytes to {now}"
            return StorageError(errno.ENODATA, reason, self.path)
        return StorageError(status, f"reading byte {position}: {os.strerror(status)}", self.path)

    def close(self) -> None:
        """No native read may be under way."""
        if self.number is not None:
            record = table.RECORDS + self.number * table.RECORD_BYTES
            mapping = table.get(record + table.MAPPING)
            mapped = table.get(record + table.START) + table.get(record + table.LENGTH)
            self._put(table.MAPPING, 0)
            self._put(table.LENGTH, 0)
            if mapping:
                _munmap(mapping, mapped)
            _free_numbers.append(self.number)
            self.number = None
        os.close(self._descriptor)

    def _put(self, field: int, value: int) -> None:
        assert self.number is not None
        table.put(table.RECORDS + self.number * table.RECORD_BYTES + field, value)
