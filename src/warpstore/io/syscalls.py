"""Reads, writes and syncs of one open file, for threads that hold no GIL. Each gives a status."""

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
    HOLLOW,
    MAPPED,
    MAPPING,
    PREAD,
    PWRITE,
    SIZE,
    SYNC_ERROR,
    SYNC_LOCK,
    UNMAPPED,
    UNSYNCED,
    WAY,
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
_LOCK_NAP_MICROSECONDS = 50
_errno_location = intrinsics.libc("__errno_location")
_lseek = intrinsics.libc("lseek")
_posix_fadvise = intrinsics.libc("posix_fadvise")
_sync_file_range = intrinsics.libc("sync_file_range")


@jit
def last_errno() -> int:
    return load32(_errno_location(0))


@jit
def _by_system_calls(
    record: int, descriptor: int, action: int, position: int, nbytes: int, memory: int
) -> int:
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
    if load64(record + SYNC_ERROR):
        return status_of(record, SYNCING, load64(record + SYNC_ERROR))
    last_page = (load64(record + SIZE) - 1) // _SYSTEM_PAGE * _SYSTEM_PAGE
    # Past the end of a file, the rest of that page reads as zeros with no signal. Touching the
    # file's last page raises the signal for any cut before it, and that page is never copied.
    mapped = load64(record + WAY) == MAPPED and not load64(record + UNMAPPED)
    if mapped and position + nbytes <= last_page:
        mapping = load64(record + MAPPING)
        copy(target, mapping + position, nbytes)
        touch(mapping + last_page)
        if not load64(record + UNMAPPED):
            return 0
    return _by_system_calls(record, load64(record + DESCRIPTOR), READING, position, nbytes, target)


@jit
def refusal_to_write(record: int) -> int:
    """A write past the end of a file that was cut short would hide the cut behind zeros."""
    if load64(record + SYNC_ERROR):
        return status_of(record, SYNCING, load64(record + SYNC_ERROR))
    if _lseek(load64(record + DESCRIPTOR), 0, _SEEK_END) < load64(record + SIZE):
        return status_of(record, WRITING, CUT_SHORT)
    return 0


@jit
def will_need(record: int, position: int, nbytes: int) -> None:
    """Have the OS cache start reading these bytes."""
    _posix_fadvise(load64(record + DESCRIPTOR), position, nbytes, _WILL_NEED)


@jit
def note_written(record: int) -> None:
    """An exchange, so that a sync which clears the flag begins after this thread's write."""
    exchange64(record + UNSYNCED, 1)


@jit
def write(record: int, position: int, nbytes: int, source: int) -> int:
    """Through the OS cache, which keeps the neighbours of bytes that share a sector."""
    status = refusal_to_write(record)
    if not status:
        if load64(record + HOLLOW) and load64(record + WAY) != DIRECT:
            # Writes to one file take turns. This makes the new page beforehand, with no disk read.
            will_need(record, position, nbytes)
        descriptor = load64(record + DESCRIPTOR)
        status = _by_system_calls(record, descriptor, WRITING, position, nbytes, source)
        note_written(record)
    return status


@jit
def move_blocks(record: int, action: int, position: int, nbytes: int, memory: int) -> int:
    """Read or write whole, aligned blocks: past the OS cache, if the file is open for that."""
    direct = load64(record + DIRECT_DESCRIPTOR)
    descriptor = direct if direct >= 0 else load64(record + DESCRIPTOR)
    status = refusal_to_write(record) if action == WRITING else 0
    if not status:
        status = _by_system_calls(record, descriptor, action, position, nbytes, memory)
        if action == WRITING:
            note_written(record)
    return status


@jit
def write_for_sync(record: int, position: int, nbytes: int, source: int) -> int:
    """Whole blocks, which start for the disk now. The OS cache keeps them if reads go by it."""
    if load64(record + WAY) == DIRECT:
        return move_blocks(record, WRITING, position, nbytes, source)
    status = write(record, position, nbytes, source)
    _sync_file_range(load64(record + DESCRIPTOR), position, nbytes, _SYNC_FILE_RANGE_WRITE)
    return status


@jit
def resize(record: int, size: int) -> int:
    """Within any mapping. Only reads may be under way, and only if the file grows."""
    status = refusal_to_write(record)
    if status:
        return status
    while call(load64(table_address(FTRUNCATE)), load64(record + DESCRIPTOR), size) & 0xFFFFFFFF:
        if last_errno() != _EINTR:
            store64(record + FAILED_AT, size)
            return status_of(record, WRITING, last_errno())
    store64(record + SIZE, size)
    note_written(record)
    return 0


@jit
def sync(record: int) -> int:
    """Linux reports a lost write to one sync only, so they take turns, and a failure is for good.

    Those who waited for a sync that began after their writes need none of their own.
    """
    mutex.acquire(record + SYNC_LOCK, _LOCK_NAP_MICROSECONDS)
    due = not load64(record + SYNC_ERROR) and exchange64(record + UNSYNCED, 0) != 0
    if due and call(load64(table_address(FDATASYNC)), load64(record + DESCRIPTOR)) & 0xFFFFFFFF:
        store64(record + SYNC_ERROR, last_errno() or _EIO)
    status = refusal_to_write(record)
    mutex.release(record + SYNC_LOCK)
    return status
