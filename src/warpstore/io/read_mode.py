"""Choosing how each file is read."""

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
_REVIEW_SECONDS = 0.25
_FILES_PER_REVIEW = 32
# A thread that faults waits for the disk alone, so even a few cold pages make a mapping slow.
_CACHED_BYTES_PER_COLD_BYTE = 256
_SECTOR_BYTES = 512  # the unit of ru_inblock

_AT_EMPTY_PATH, _STATX_DIOALIGN, _STATX_BYTES, _DIO_OFFSET_ALIGN = 0x1000, 0x2000, 256, 156
_LARGEST_ALIGNMENT = 4096

_random = random.Random()  # the user's seeded generator is left alone


class Chooser:
    """For the files of one array, which the OS cache would have to hold together."""

    def __init__(self, files: Sequence[DataFile], nbytes: int, *, direct: bool) -> None:
        self._files, self._direct = files, direct
        self.nbytes = nbytes  # whoever resizes the files keeps it current
        self._memory_bytes = memory_bytes()
        self._reviews = 0
        self._reviewed_at = time.monotonic()
        self._disk_bytes = _disk_bytes()
        self._bytes_read = dict.fromkeys(files, 0)
        self.drives: set[int] = set()  # the `st_dev` of each file that has needed a queue
        for file in files:
            self._set(file, MAPPED if not direct and is_cached(file) else self._cold_way)

    @property
    def _cold_way(self) -> int:
        return DIRECT if self._direct or self.nbytes > self._memory_bytes else BUFFERED

    def review(self) -> None:
        """Files warm up and cool down. What counts is the part of one that is being read."""
        if self._direct or time.monotonic() - self._reviewed_at < _REVIEW_SECONDS:
            return
        self._reviewed_at, before = time.monotonic(), self._disk_bytes
        self._disk_bytes = _disk_bytes()
        turn = self._reviews % -(-len(self._files) // _FILES_PER_REVIEW)
        self._reviews += 1
        for file in self._files[turn * _FILES_PER_REVIEW :][:_FILES_PER_REVIEW]:
            total = int(file.traffic()[file_table.BYTES_READ // 8])
            lately, self._bytes_read[file] = total - self._bytes_read[file], total
            if lately:
                quiet = (self._disk_bytes - before) * _CACHED_BYTES_PER_COLD_BYTE < lately
                warm = (quiet and file.get(file_table.WAY) != DIRECT) or is_cached(file)
                self._set(file, MAPPED if warm else self._cold_way)

    def _set(self, file: DataFile, way: int) -> None:
        file.put(file_table.WAY, BUFFERED if way == DIRECT and not open_direct(file) else way)
        if way != MAPPED:
            self.drives.add(file.identity[0])


def _disk_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * _SECTOR_BYTES


def is_cached(file: DataFile) -> bool:
    """Sample the file's pages, by reads that may not wait where the file system has those."""
    if not hasattr(os, "RWF_NOWAIT"):  # as in a Python that was built for an old C library
        return _is_resident(file)
    byte = bytearray(1)
    try:
        for _ in range(min(_SAMPLES, -(-file.size // 4096))):
            os.preadv(file.descriptor, [byte], _random.randrange(file.size), os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return _is_resident(file)  # tmpfs, overlayfs and others have no such reads
    return True


def _is_resident(file: DataFile) -> bool:
    if not (mapping := file.get(file_table.MAPPING)):
        return True
    pages = [mapping + _random.randrange(0, file.size, mmap.PAGESIZE) for _ in range(_SAMPLES)]
    if _may_ask_mincore(file):
        return all(map(_is_in_core, pages))
    # A cold page makes this wait for the disk, so a file that is known to be cold is left alone.
    return file.get(file_table.WAY) == MAPPED and not any(map(_takes_major_fault, pages))


def _may_ask_mincore(file: DataFile) -> bool:
    """Linux calls every page resident unless the caller owns the file or may write it."""
    link = f"/proc/self/fd/{file.descriptor}"
    owner = os.fstat(file.descriptor).st_uid
    return owner == os.geteuid() or os.access(link, os.W_OK, effective_ids=True)


def _is_in_core(address: int) -> bool:
    resident = ctypes.c_uint8(1)
    file_table.libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(1), ctypes.byref(resident))
    return bool(resident.value & 1)


def _takes_major_fault(address: int) -> bool:
    sigbus.install()  # the file may have been cut short
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    ctypes.memmove(ctypes.create_string_buffer(1), address, 1)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt > before


def open_direct(file: DataFile) -> bool:
    """False if its file system has no O_DIRECT that we can use."""
    if file.get(file_table.DIRECT_DESCRIPTOR) >= 0:
        return True
    status = ctypes.create_string_buffer(_STATX_BYTES)
    if hasattr(file_table.libc, "statx"):
        file_table.libc.statx(file.descriptor, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, status)
    alignment = struct.unpack_from("I", status, _DIO_OFFSET_ALIGN)[0] or _LARGEST_ALIGNMENT
    if alignment > _LARGEST_ALIGNMENT:
        return False
    try:
        descriptor = file.reopen((os.O_RDWR if file.writers else os.O_RDONLY) | os.O_DIRECT)
    except OSError:
        return False
    file.put(file_table.ALIGNMENT, alignment)
    file.put(file_table.DIRECT_DESCRIPTOR, descriptor)
    return True
