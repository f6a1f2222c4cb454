"""Selection of each file's read mode: mapped, buffered or direct."""

import ctypes
import mmap
import os
import random
import resource
import struct
import time
from collections.abc import Sequence

from warpstore.io import file_table, sigbus
from warpstore.io.datafile import DataFile
from warpstore.io.file_table import BUFFERED, DIRECT, MAPPED
from warpstore.limits import memory_bytes

_SAMPLES = 32
_REFRESH_SECONDS = 0.25
_FILES_PER_REFRESH = 32
# A page fault blocks its thread on one disk read, so even a few cold pages make a mapping slow.
_CACHED_BYTES_PER_COLD_BYTE = 256
_SECTOR_BYTES = 512  # the unit of ru_inblock

_AT_EMPTY_PATH, _STATX_DIOALIGN, _STATX_BYTES, _DIO_OFFSET_ALIGN = 0x1000, 0x2000, 256, 156
_LARGEST_ALIGNMENT = 4096

_random = random.Random()  # private, so as not to disturb the user's seeded generator


class ReadModeSelector:
    """Selects the read modes of one array's files, which must fit in the OS cache together."""

    def __init__(self, files: Sequence[DataFile], nbytes: int, *, direct: bool) -> None:
        self._files, self._direct = files, direct
        self.nbytes = nbytes  # a caller that resizes the files must update this
        self._memory_bytes = memory_bytes()
        self._refreshes = 0
        self._refreshed_at = time.monotonic()
        self._disk_bytes = _disk_bytes()
        self._bytes_read = dict.fromkeys(files, 0)
        self.drives: set[int] = set()  # the `st_dev` of each file that has needed a queue
        for file in files:
            self._set_mode(file, MAPPED if not direct and is_cached(file) else self._cold_mode)

    @property
    def _cold_mode(self) -> int:
        return DIRECT if self._direct or self.nbytes > self._memory_bytes else BUFFERED

    def refresh(self) -> None:
        """Select the modes again, as files enter and leave the OS cache. Calls are rate-limited.

        A file counts as cached if its recent reads did not reach the disk, even if other parts are
        cold.
        """
        if self._direct or time.monotonic() - self._refreshed_at < _REFRESH_SECONDS:
            return
        self._refreshed_at, before = time.monotonic(), self._disk_bytes
        self._disk_bytes = _disk_bytes()
        batch = self._refreshes % -(-len(self._files) // _FILES_PER_REFRESH)
        self._refreshes += 1
        for file in self._files[batch * _FILES_PER_REFRESH :][:_FILES_PER_REFRESH]:
            total = int(file.io_counters()[file_table.BYTES_READ // 8])
            recent, self._bytes_read[file] = total - self._bytes_read[file], total
            if recent:
                quiet = (self._disk_bytes - before) * _CACHED_BYTES_PER_COLD_BYTE < recent
                warm = (quiet and file.get(file_table.READ_MODE) != DIRECT) or is_cached(file)
                self._set_mode(file, MAPPED if warm else self._cold_mode)

    def _set_mode(self, file: DataFile, mode: int) -> None:
        with file.mode_lock:
            if mode == DIRECT and not open_direct(file):
                mode = BUFFERED
            if mode == DIRECT:
                for stop in file.pinners.copy():
                    stop()
            file.put(file_table.READ_MODE, mode)
        if mode != MAPPED:
            self.drives.add(file.identity[0])


def _disk_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * _SECTOR_BYTES


def is_cached(file: DataFile) -> bool:
    """Return whether a sample of the file's pages is in the OS cache, by non-blocking reads."""
    if not hasattr(os, "RWF_NOWAIT"):  # missing from a Python built against an old C library
        return _is_resident(file)
    byte = bytearray(1)
    try:
        for _ in range(min(_SAMPLES, -(-file.size // 4096))):
            os.preadv(file.descriptor, [byte], _random.randrange(file.size), os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return _is_resident(file)  # tmpfs, overlayfs and others lack RWF_NOWAIT
    return True


def _is_resident(file: DataFile) -> bool:
    """Return whether a sample of the mapping's pages is resident."""
    if not (mapping := file.get(file_table.MAPPING)):
        return True
    pages = [mapping + _random.randrange(0, file.size, mmap.PAGESIZE) for _ in range(_SAMPLES)]
    if may_ask_mincore(file):
        return all(map(_is_in_core, pages))
    # Touching a cold page blocks on the disk, so skip a file that is already known to be cold.
    return file.get(file_table.READ_MODE) == MAPPED and not any(map(_takes_major_fault, pages))


def may_ask_mincore(file: DataFile) -> bool:
    """Return whether mincore is reliable: only if the caller owns the file or may write it.

    For any other file, Linux reports every page as resident.
    """
    link = f"/proc/self/fd/{file.descriptor}"
    owner = os.fstat(file.descriptor).st_uid
    return owner == os.geteuid() or os.access(link, os.W_OK, effective_ids=True)


def _is_in_core(address: int) -> bool:
    resident = ctypes.c_uint8(1)
    file_table.libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(1), ctypes.byref(resident))
    return bool(resident.value & 1)


def _takes_major_fault(address: int) -> bool:
    sigbus.install()  # the file may have been truncated
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    ctypes.memmove(ctypes.create_string_buffer(1), address, 1)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt > before


def open_direct(file: DataFile) -> bool:
    """Open the file's O_DIRECT descriptor. Return False if the file system has no usable one."""
    if file.get(file_table.DIRECT_DESCRIPTOR) >= 0:
        return True
    status = ctypes.create_string_buffer(_STATX_BYTES)
    if hasattr(file_table.libc, "statx"):
        file_table.libc.statx(file.descriptor, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, status)
    alignment = struct.unpack_from("I", status, _DIO_OFFSET_ALIGN)[0] or _LARGEST_ALIGNMENT
    if alignment > _LARGEST_ALIGNMENT:
        return False
    with file.mode_lock:
        if file.get(file_table.DIRECT_DESCRIPTOR) < 0:  # else another thread has been first
            try:
                descriptor = file.reopen((os.O_RDWR if file.writers else os.O_RDONLY) | os.O_DIRECT)
            except OSError:
                return False
            file.put(file_table.ALIGNMENT, alignment)
            file.put(file_table.DIRECT_DESCRIPTOR, descriptor)
    return True
