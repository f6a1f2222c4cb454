"""A check, in native code, of whether a kernel may have read the zeros of a truncated file.

Truncating a file zeroes the rest of its last folio, even if that is pinned. Linux lowers the size
first, so a check of the size after a read shows the cut. If it has grown back, canaries.py does.
XFS also zeroes the rest of one block a moment before, which no reader of a mapping can detect.

Invariants
- A pinned file is listed in the file table from before a kernel can read it, until every launch
  that could has been verified, or its errors have been delivered.
- An entry is one word, and nothing that it names is ever freed. It is removed before its file is
  closed, and read again after the system calls, so a reused descriptor or address misleads no one.
- A volume's two counts differ from before a launch starts until it has been verified.
  runtime/verification.py keeps them.

The load of an entry pairs with its store in TruncationGuard: the two records. The load of the
counts pairs with the store of the verified one: the marks on all that the launches wrote.
"""

import weakref

from warpstore.io import canaries, file_table
from warpstore.io.datafile import DataFile
from warpstore.io.file_table import (
    DESCRIPTOR,
    FIRST_CANARY,
    GUARDS,
    LAST_CANARY,
    LAUNCH_COUNTS,
    RECORD_BYTES,
    RECORDS,
    RECORDS_USED,
    SIZE,
    UNMAPPED,
    table_address,
)
from warpstore.io.mapping import Mapping
from warpstore.native import intrinsics
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import load64, stack_words, store64

_STARTED, _VERIFIED, _THREADS, _COUNTS_BYTES = 0, 8, 16, 24
_COUNTS_SHIFT = 32
_AT_EMPTY_PATH, _AT_STATX_DONT_SYNC = 0x1000, 0x4000  # the size that the OS cache goes by
_STATX_SIZE, _SIZE_OFFSET, _STATX_WORDS = 0x200, 40, 32

_statx = intrinsics.libc("statx")
_count_numbers = file_table.IndexAllocator(file_table.MAX_VOLUMES, "arrays")


class LaunchCounts:
    """A volume's launches that have started and been verified, and a mask of their threads."""

    def __init__(self) -> None:
        number = _count_numbers.allocate()
        self.offset = LAUNCH_COUNTS + number * _COUNTS_BYTES
        file_table.words(self.offset, _COUNTS_BYTES)[:] = 0
        self.launches = file_table.words(self.offset, _THREADS).data
        threads = file_table.words(self.offset + _THREADS, 8)  # which an error record keeps too
        weakref.finalize(threads, _count_numbers.release, number).atexit = False
        self.threads = threads.data


class TruncationGuard:
    """Lists a volume's pinned files for `has_unverified_cut`, until it is closed or collected."""

    def __init__(self, mappings: dict[Mapping, DataFile], counts: LaunchCounts) -> None:
        self._mappings = dict(mappings)
        # It holds the mappings and the counts, whose numbers must not be reused before.
        weakref.finalize(self, _unlist, self._mappings, counts).atexit = False
        for mapping, file in mappings.items():
            record = file.record - file_table.address(0)
            file_table.put(GUARDS + 8 * mapping.number, counts.offset << _COUNTS_SHIFT | record)

    def cut_files(self) -> list[DataFile]:
        """Return the files whose mappings show a cut, whatever their sizes are now."""
        return [file for mapping, file in self._mappings.copy().items() if mapping.was_cut]

    def close(self) -> None:
        _unlist(self._mappings)


def _unlist(mappings: dict[Mapping, DataFile], *held: object) -> None:
    for mapping in mappings.copy():
        file_table.put(GUARDS + 8 * mapping.number, 0)
    mappings.clear()


@jit
def has_unverified_cut(threads: int) -> bool:
    """Return whether a pinned file that any of these threads uses is cut short under a launch."""
    for number in range(load64(table_address(RECORDS_USED))):
        place = table_address(GUARDS + 8 * number)
        entry = load64(place)
        counts = table_address(entry >> _COUNTS_SHIFT)
        if not (entry and load64(counts + _THREADS) & threads):
            continue
        if load64(counts + _VERIFIED) == load64(counts + _STARTED):
            continue
        mapping = table_address(RECORDS + number * RECORD_BYTES)
        file = table_address(entry % (1 << _COUNTS_SHIFT))
        if (_is_short(file) or _was_cut(mapping)) and load64(place) == entry:
            return True
    return False


@jit
def _was_cut(mapping: int) -> bool:
    last = load64(mapping + LAST_CANARY)
    first = load64(mapping + FIRST_CANARY)
    return load64(mapping + UNMAPPED) != 0 or canaries.show_a_cut(first, last)


@jit
def _is_short(record: int) -> bool:
    buffer, empty = stack_words(_STATX_WORDS), stack_words(1)
    store64(empty, 0)
    flags = _AT_EMPTY_PATH | _AT_STATX_DONT_SYNC
    if _statx(load64(record + DESCRIPTOR), empty, flags, _STATX_SIZE, buffer) & 0xFFFFFFFF:
        return False
    return load64(buffer + _SIZE_OFFSET) < load64(record + SIZE)
