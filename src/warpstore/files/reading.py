"""Reads of an open data file, for threads that hold no GIL."""

import errno
import mmap

from warpstore import intrinsics
from warpstore.files.table import (
    DESCRIPTOR,
    LENGTH,
    MAPPING,
    PREAD,
    RECORD_BYTES,
    RECORDS,
    START,
    UNMAPPED,
    table_address,
)
from warpstore.intrinsics import call, copy, load32, load64, prefetch, touch
from warpstore.native import jit

CUT_SHORT = -2  # a status, beside zero and the errnos

_SYSTEM_PAGE = mmap.PAGESIZE
_CACHE_LINE = 64
_EINTR, _EINVAL = errno.EINTR, errno.EINVAL
_errno_location = intrinsics.libc("__errno_location")


@jit
def expect(file: int, offset: int, nbytes: int) -> None:
    """Start bringing bytes that are about to be read into the processor's cache. Cannot fault."""
    record = table_address(RECORDS + file * RECORD_BYTES)
    source = load64(record + MAPPING) + load64(record + START) + offset
    for address in range(source, source + nbytes, _CACHE_LINE):
        prefetch(address)


@jit
def read(file: int, offset: int, nbytes: int, target: int) -> int:
    """Copy bytes of the array in `file` to `target`, and give a status."""
    record = table_address(RECORDS + file * RECORD_BYTES)
    length = load64(record + LENGTH)
    if offset < 0 or nbytes > length - offset:
        return _EINVAL
    position = load64(record + START) + offset
    last_page = (load64(record + START) + length - 1) // _SYSTEM_PAGE * _SYSTEM_PAGE
    # Past the end of a file, the rest of that page reads as zeros with no signal. Touching the
    # array's last page raises the signal for any cut before it, and that page is never copied.
    if position + nbytes <= last_page and not load64(record + UNMAPPED):
        mapping = load64(record + MAPPING)
        copy(target, mapping + position, nbytes)
        touch(mapping + last_page)
        if not load64(record + UNMAPPED):
            return 0
    while nbytes > 0:
        pread = load64(table_address(PREAD))
        count = call(pread, load64(record + DESCRIPTOR), target, nbytes, position)
        if count > 0:
            target, position, nbytes = target + count, position + count, nbytes - count
        elif count == 0:
            return CUT_SHORT
        elif load32(_errno_location(0)) != _EINTR:
            return load32(_errno_location(0))
    return 0
