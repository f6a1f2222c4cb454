"""Private copies of a file's first and last pages, which show a truncation that has been undone.

Writes to the file leave such a copy alone, but truncating it discards the copies past the new end.
If both are gone the file was emptied, which zeroes no page. A cut within the last page leaves both,
so kernels do not read that page itself (see arrays/pinning.py).

Only system calls touch the copies, so a page that is unmapped or past the end raises no signal.
"""

import ctypes
import mmap
import os
import weakref

from warpstore.io import file_table, futex
from warpstore.io.file_table import libc
from warpstore.native.decorators import jit

_MARK = 0x5D3CA7A1


class Canaries:
    """Making them reads nothing. They show nothing until they are armed. Both may raise OSError."""

    def __init__(self, descriptor: int, file_bytes: int) -> None:
        self.first = self._map(descriptor, 0)
        self.last = self._map(descriptor, (file_bytes - 1) & -mmap.PAGESIZE)
        self.is_armed = False

    @property
    def show_a_cut(self) -> bool:
        """The same as the function, with no need to load native code."""
        holds = futex.holds_in_python
        return self.is_armed and not holds(self.last, _MARK) and holds(self.first, _MARK)

    def arm(self) -> None:
        """Copy and mark the two pages, which may take two reads from the disk."""
        reader, writer = os.pipe()
        try:
            os.write(writer, 2 * _MARK.to_bytes(4, "little"))
            for page in (self.first, self.last):
                os.readv(reader, [(ctypes.c_char * 4).from_address(page)])
        finally:
            os.close(reader)
            os.close(writer)
        self.is_armed = True

    def _map(self, descriptor: int, start: int) -> int:
        if not (address := file_table.map_file(descriptor, start, mmap.PAGESIZE, is_private=True)):
            raise OSError(ctypes.get_errno(), "mmap failed")
        weakref.finalize(self, libc.munmap, address, mmap.PAGESIZE).atexit = False
        libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), mmap.MADV_RANDOM)
        return address


@jit
def show_a_cut(first: int, last: int) -> bool:
    """Return whether the armed canaries at these addresses show a cut. Zero means not armed."""
    return last != 0 and not futex.holds(last, _MARK) and futex.holds(first, _MARK)
