"""Reads, writes and syncs of one open file, in native code. Errors are returned as statuses."""

import errno
import mmap
import os

from warpstore.io import mutex
from warpstore.io.file_table import (
    DESCRIPTOR,
    DIRECT,
    DIRECT_DESCRIPTOR,
    FAILED_AT,
    FDATASYNC,
    FTRUNCATE,
    MAPPED,
    MAPPING,
    PREAD,
    PWRITE,
    READ_MODE,
    SIZE,
    SPARSE,
    SYNC_ERROR,
    SYNC_LOCK,
    UNMAPPED,
    UNSYNCED,
    table_address,
)
from warpstore.io.statuses import CUT_SHORT, READING, SYNCING, WRITING, status_of
from warpstore.native import intrinsics
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import call, copy, exchange64, load32, load64, store64, touch

_SYSTEM_PAGE = mmap.PAGESIZE
_EINTR, _EIO, _SEEK_END = errno.EINTR, errno.EIO, os.SEEK_END
_WILL_NEED = os.POSIX_FADV_WILLNEED
_SYNC_FILE_RANGE_WRITE = 2
_LOCK_SLEEP_MICROSECONDS = 50
_errno_location = intrinsics.libc("__errno_location")
_lseek = intrinsics.libc("lseek")
_posix_fadvise = intrinsics.libc("posix_fadvise")
_sync_file_range = intrinsics.libc("sync_file_range")


@jit
def last_errno() -> int:
    return load32(_errno_location(0))


@jit
def _transfer_all(
    record: int, descriptor: int, action: int, position: int, nbytes: int, memory: int
) -> int:
    """Repeat pread or pwrite until all the bytes are transferred, and return a status."""
    while nbytes > 0:
        function = load64(table_address(PREAD if action == READING else PWRITE))
        count = call(function, descriptor, memory, nbytes, position)
        if count > 0:
            memory, position, nbytes = memory + count, position + count, nbytes - count
        elif count == 0 or last_errno() != _EINTR:
            code = last_errno() if count else CUT_SHORT if action == READING else _EIO
            store64(record + FAILED_AT, position)
            return status_of(record, action, code)
    return 0


@inlined
def read(record: int, position: int, nbytes: int, target: int) -> int:
    """Read by memcpy if the file is mapped, and otherwise by pread. Return a status."""
    if load64(record + SYNC_ERROR):
        return status_of(record, SYNCING, load64(record + SYNC_ERROR))
    last_page = (load64(record + SIZE) - 1) // _SYSTEM_PAGE * _SYSTEM_PAGE
    # Within a truncated file's final page, bytes past the end read as zeros with no SIGBUS. So
    # touch the last page, which faults after any truncation before it, and never copy from that
    # page.
    mapped = load64(record + READ_MODE) == MAPPED and not load64(record + UNMAPPED)
    if mapped and position + nbytes <= last_page:
        mapping = load64(record + MAPPING)
        copy(target, mapping + position, nbytes)
        touch(mapping + last_page)
        if not load64(record + UNMAPPED):
            return 0
    return _transfer_all(record, load64(record + DESCRIPTOR), READING, position, nbytes, target)


@jit
def check_writable(record: int) -> int:
    """Return a nonzero status if a sync has failed or the file has been truncated.

    A write past the end of a truncated file would hide the truncation behind zeros.
    """
    if load64(record + SYNC_ERROR):
        return status_of(record, SYNCING, load64(record + SYNC_ERROR))
    if _lseek(load64(record + DESCRIPTOR), 0, _SEEK_END) < load64(record + SIZE):
        return status_of(record, WRITING, CUT_SHORT)
    return 0


@jit
def will_need(record: int, position: int, nbytes: int) -> None:
    """Ask the OS to read these bytes ahead into its cache."""
    _posix_fadvise(load64(record + DESCRIPTOR), position, nbytes, _WILL_NEED)


@jit
def mark_unsynced(record: int) -> None:
    """Flag the file as unsynced, by an exchange: a sync that clears it begins after this write."""
    exchange64(record + UNSYNCED, 1)


@jit
def write(record: int, position: int, nbytes: int, source: int) -> int:
    """Write through the OS cache, which preserves the rest of a partly written sector."""
    status = check_writable(record)
    if not status:
        if load64(record + SPARSE) and load64(record + READ_MODE) != DIRECT:
            # The kernel serialises writes to a file. Creating the page first, which needs no disk
            # read in a hole, keeps that work outside its lock.
            will_need(record, position, nbytes)
        descriptor = load64(record + DESCRIPTOR)
        status = _transfer_all(record, descriptor, WRITING, position, nbytes, source)
        mark_unsynced(record)
    return status


@jit
def transfer_blocks(record: int, action: int, position: int, nbytes: int, memory: int) -> int:
    """Read or write whole, aligned blocks, with O_DIRECT if the file is open for it."""
    direct = load64(record + DIRECT_DESCRIPTOR)
    descriptor = direct if direct >= 0 else load64(record + DESCRIPTOR)
    status = check_writable(record) if action == WRITING else 0
    if not status:
        status = _transfer_all(record, descriptor, action, position, nbytes, memory)
        if action == WRITING:
            mark_unsynced(record)
    return status


@jit
def write_for_sync(record: int, position: int, nbytes: int, source: int) -> int:
    """Write whole blocks and start their write-back. They stay cached unless reads are direct."""
    if load64(record + READ_MODE) == DIRECT:
        return transfer_blocks(record, WRITING, position, nbytes, source)
    status = write(record, position, nbytes, source)
    _sync_file_range(load64(record + DESCRIPTOR), position, nbytes, _SYNC_FILE_RANGE_WRITE)
    return status


@jit
def resize(record: int, size: int) -> int:
    """Set the file's size, which must stay within any mapping. Return a status.

    Only reads may be in flight, and only if the file grows.
    """
    status = check_writable(record)
    if status:
        return status
    while call(load64(table_address(FTRUNCATE)), load64(record + DESCRIPTOR), size) & 0xFFFFFFFF:
        if last_errno() != _EINTR:
            store64(record + FAILED_AT, size)
            return status_of(record, WRITING, last_errno())
    store64(record + SIZE, size)
    mark_unsynced(record)
    return 0


@jit
def sync(record: int) -> int:
    """Sync the file if it has unsynced writes, and return a status.

    Linux reports a lost write to only one sync, so syncs are serialised and a failure is permanent.
    A thread that waited for a sync which began after its writes needs no sync of its own.
    """
    mutex.acquire(record + SYNC_LOCK, _LOCK_SLEEP_MICROSECONDS)
    due = not load64(record + SYNC_ERROR) and exchange64(record + UNSYNCED, 0) != 0
    if due and call(load64(table_address(FDATASYNC)), load64(record + DESCRIPTOR)) & 0xFFFFFFFF:
        store64(record + SYNC_ERROR, last_errno() or _EIO)
    status = check_writable(record)
    mutex.release(record + SYNC_LOCK)
    return status
