"""A read-only mapping of a part of a data file, which may outlive the file's descriptor."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from warpstore.io import file_table
from warpstore.io.canaries import Canaries
from warpstore.io.datafile import DataFile
from warpstore.io.file_table import libc

_MADV_POPULATE_READ = 22  # Linux 5.14
_ANONYMOUS_IN_PLACE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | file_table.MAP_FIXED


class Mapping:
    """It has a record in the file table, so that the SIGBUS handler covers it.

    `start` is a multiple of the system's page size. Making one may raise OSError.
    """

    def __init__(self, file: DataFile, start: int, nbytes: int) -> None:
        descriptor = file.reopen(os.O_RDONLY)  # or a forked child would keep the file's lock
        try:
            self._canaries = Canaries(descriptor, file.size)
            self.address = file_table.map_file(descriptor, start, nbytes)
        finally:
            os.close(descriptor)
        if not self.address:
            raise OSError(ctypes.get_errno(), "mmap failed", file.path)
        numbers: list[int] = []
        weakref.finalize(self, _close, self.address, nbytes, numbers).atexit = False
        numbers.append(file_table.new_record())
        self.number = numbers[0]
        self._record = file_table.record_offset(self.number)
        file_table.put(self._record + file_table.SIZE, nbytes)
        file_table.put(self._record + file_table.MAPPING, self.address)

    @property
    def was_cut(self) -> bool:
        """Whether SIGBUS or the canaries have shown a cut, even if the file has grown back."""
        return bool(file_table.get(self._record + file_table.UNMAPPED)) or self._canaries.show_a_cut

    def watch_for_cuts(self) -> None:
        """Arm the canaries, unless that has been done. It may raise OSError."""
        if not (canaries := self._canaries).is_armed:
            canaries.arm()
            file_table.put(self._record + file_table.FIRST_CANARY, canaries.first)
            file_table.put(self._record + file_table.LAST_CANARY, canaries.last)

    def replace_page(self, first: int, data: bytes) -> None:
        """Put private memory with these bytes in place of a page. It may raise OSError."""
        address, protection = self.address + first, mmap.PROT_READ | mmap.PROT_WRITE
        if libc.mmap(address, mmap.PAGESIZE, protection, _ANONYMOUS_IN_PLACE, -1, 0) != address:
            raise OSError(ctypes.get_errno(), "mmap failed")
        ctypes.memmove(address, data, len(data))

    def cached_share(self, first: int, end: int) -> float:
        """Return the share of a range's pages that mincore finds in the OS cache."""
        pages = np.zeros(-(-(end - first) // mmap.PAGESIZE), np.uint8)
        libc.mincore(*self._range(first, end), ctypes.c_void_p(pages.ctypes.data))
        return np.count_nonzero(pages & 1) / len(pages)

    def populate(self, first: int, end: int) -> None:
        """Fault a range in, if Linux can. It raises no signal."""
        libc.madvise(*self._range(first, end), _MADV_POPULATE_READ)

    def _range(self, first: int, end: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        return ctypes.c_void_p(self.address + first), ctypes.c_size_t(end - first)


def _close(address: int, nbytes: int, numbers: list[int]) -> None:
    for number in numbers:
        file_table.put(file_table.record_offset(number) + file_table.MAPPING, 0)
        file_table.record_numbers.release(number)
    libc.munmap(address, nbytes)
