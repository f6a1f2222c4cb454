"""The constants and struct layouts that the host shares with the headers in checker/device/."""

import enum
import struct
from typing import NamedTuple

import numpy as np

# The bits of a tag, and the low bits of a shadow entry. device/state.cuh explains them.
MAY_EXIT_EARLY, CHECKED_IN_GLOBAL, CHECKED_IN_SHARED, CHECKED_IN_ARRAY = 1, 2, 4, 8
MAY_BE_ON_ELEMENT = 16
CLASS_SHIFT, SITE_SHIFT = 5, 10
SYNC_IN_BLOCK, SYNC_ACROSS_BLOCKS = 1 << 8, 1 << 9
MAX_SITES = 1 << 19


class Strength(enum.IntEnum):
    PLAIN = 0
    VOLATILE = 1
    BLOCK_ATOMIC = 2
    WIDE_ATOMIC = 3


class Space(enum.IntEnum):
    GLOBAL = 0
    SHARED = 1
    ARRAY = 2


class NoOp(enum.IntEnum):
    """The condition under which an atomic is a no-op, in terms of its operand and the old value."""

    NEVER = 0
    IF_OTHER = 1
    IF_SAME = 2
    IF_ZERO = 3
    IF_SUBSET = 4
    IF_SUPERSET = 5


class Note(enum.IntEnum):
    """The status flags that a checked kernel raises. device/reports.cuh explains them."""

    RACES = 0
    SUSPECTS = 1
    CONTESTED = 2
    SUSPECT_LOST = 3
    ACCESS_LOST = 4
    SHADOW_FULL = 5
    CLOCK_FULL = 6
    PAIRS_FULL = 7
    SHARED_OUT_OF_BOUNDS = 8
    LANE_EXITED = 9
    SUBSUMPTION_UNSOUND = 10
    ARRAYS_FULL = 11
    COPIES_FULL = 12


# The kinds of log record. They are plain integers, for loops that run with and without Numba.
SUSPECT, CELL_ENTRY, ACCESS, READ, WRITE, FENCE = range(1, 7)
TEAM, ARRIVE, DEPART, PASSED, EARLY_EXIT = range(7, 12)
RECENT_ACQUIRE = 1 << 8

SPACE_SHIFT, BLOCK_PLACE_SHIFT, ARRAY_PLACE_SHIFT = 50, 18, 44
PAGE_CELLS, MAX_PAGES = 1024, (1 << 22) - 2
HEAD_BYTES, EXTRAS_BYTES = 8, 16
BLOCK_BYTES, THREAD_BYTES = 272, 16
# The sizes of a thread's ColdState, of its first part, and of an Element.
COLD_BYTES, UNTRACKED_COLD_BYTES, ELEMENT_BYTES = 48, 16, 32
MAX_COPIES, COPIES_BYTES = 64, 1040
PAIRS, MIRRORED_RECORDS, ARRAYS, SHARED_VARIABLES = 2048, 16384, 64, 256

WINDOWS, WINDOW_BYTES = 4, 24
CONFIG = struct.Struct(f"<{3 * WINDOWS}Q9Q8I7B3?6x")

RECORD = np.dtype(
    [
        *((name, "u8") for name in ("entry", "place", "detail")),
        *((name, "u4") for name in ("block_floor", "warp_floor", "kind", "count")),
        ("checksum", "u8"),
    ]
)

MIRROR = np.dtype(
    [
        ("notes", "u4", 32),
        ("arrays", "u8", ARRAYS),
        ("shared_variables", "u4", SHARED_VARIABLES),
        ("pairs", RECORD, PAIRS),
        ("log", RECORD, MIRRORED_RECORDS),
    ]
)

PAIR_COUNTS_OFFSET = 384 + 8 * ARRAYS + 8 * PAIRS
HEADER_BYTES = PAIR_COUNTS_OFFSET + 8 * PAIRS + 4 * (8192 + 32768)


def class_of(writes: bool, strength: Strength) -> int:
    return strength << 1 | writes


def thread_shift_for(sites: int) -> int:
    return SITE_SHIFT + sites.bit_length()


class Packing(NamedTuple):
    """The bit positions of a shadow entry's fields. The clock gets the bits that are left over."""

    thread_shift: int
    block_shift: int
    time_shift: int
    rank_bits: int = 0  # the low bits of a block's number, which give its rank in its cluster

    @classmethod
    def of(cls, sites: int, block_threads: int, blocks: int) -> "Packing":
        thread_shift = thread_shift_for(sites)
        block_shift = thread_shift + max((block_threads - 1).bit_length(), 5)
        return cls(thread_shift, block_shift, max(block_shift + (blocks - 1).bit_length(), 33))

    @property
    def time_bits(self) -> int:
        return 64 - self.time_shift

    @property
    def masks(self) -> list[int]:
        """The masks of the bits that identify an entry's thread, warp and block."""
        starts = self.thread_shift, self.thread_shift + 5, self.block_shift
        return [(1 << self.time_shift) - (1 << start) for start in starts]
