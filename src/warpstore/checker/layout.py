"""The constants and struct layouts that the host shares with the headers in checker/device/."""

import enum
import struct
from typing import NamedTuple

import numpy as np

from warpstore.backends.protocol import Dim3

# The bits of a tag, and the low bits of a shadow entry. device/state.cuh explains them.
MAY_EXIT_EARLY, CHECKED_IN_GLOBAL, CHECKED_IN_SHARED, CHECKED_IN_ARRAY = 1, 2, 4, 8
MAY_BE_ON_ELEMENT, UNTRACKED_ATOMIC, SPARE = 16, CHECKED_IN_ARRAY, 31
CLASS_SHIFT, QUEUE_SHIFT, SITE_SHIFT = 5, 10, 13
SYNC_IN_BLOCK, SYNC_ACROSS_BLOCKS = 1 << 8, 1 << 9
CLUSTER_SCOPE = NONCOHERENT = FIRST_PHASE = 1 << 12
MAX_SITES = 1 << 17

# The qualifiers of a barrier's operation. device/clocks.cuh and device/phases.cuh explain them.
ORDERS, MAY_BE_REMOTE, DROPS, AFTER_COPIES = 1, 2, 4, 8
OWN_PHASE = 2


class Feature(enum.IntFlag):
    """What the hooks are compiled for."""

    ASYNC = 1  # asynchronous accesses
    PHASES = 2  # named barriers, mbarriers, the cluster's barrier and the async proxy
    CLUSTERS = 4  # of more than one block
    CELLS_IN_ARENA = 8  # those of shared memory
    THREADS_IN_ARENA = 16
    COARSE_CELLS = 32
    COARSE_IN_ARENA = 64
    COARSE_READERS = 128  # without it, a coarse cell holds only a write

    @property
    def has_arena(self) -> bool:
        return bool(self & ~(Feature.COARSE_CELLS | Feature.COARSE_READERS))

    @property
    def coarse_bytes(self) -> int:
        """The size of a coarse cell. Its mark takes one more byte."""
        return 16 if Feature.COARSE_READERS in self else 8


class Queue(enum.IntEnum):
    """How an asynchronous access completes. An entry has SIGNALLED for PRODUCTS too."""

    NONE = 0
    COPIES = 1
    BULK = 2
    SIGNALLED = 3
    PRODUCTS = 4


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
    MBARRIERS_FULL = 12
    LIFETIME_UNJUDGED = 13
    PRODUCTS_LOST = 14


# The kinds of log record. They are plain integers, for loops that run with and without Numba.
SUSPECT, CELL_ENTRY, ACCESS, READ, WRITE, FENCE = range(1, 7)
TEAM, ARRIVE, DEPART, PASSED, EARLY_EXIT, SIGNAL, GROUP, PROXY_FENCE = range(7, 15)
RECENT_ACQUIRE, CAUSE_SHIFT, COMMIT = 1 << 8, 16, 2**32 - 1
# The kind of a certain race, by its cause. The device has no cause for most.
CAUSES = {
    1: "missing-async-wait",
    2: "missing-proxy-fence",
    3: "stale-read",
    4: "out-of-bounds",
}

SPACE_SHIFT, BLOCK_PLACE_SHIFT, ARRAY_PLACE_SHIFT = 50, 18, 44
PAGE_CELLS, MAX_PAGES = 1024, (1 << 22) - 2
HEAD_BYTES, EXTRAS_BYTES, LINE_BYTES = 8, 16, 1024
BLOCK_BYTES, THREAD_BYTES = 464, 16
# The sizes of a thread's ColdState, of its first part, and of an Element.
COLD_BYTES, UNTRACKED_COLD_BYTES, ELEMENT_BYTES = 48, 16, 32
PAIRS, MIRRORED_RECORDS, ARRAYS, SHARED_VARIABLES = 2048, 16384, 64, 256

COARSE_SITES = 1 << 11  # that a key can name
COPY_TIME_BITS = 24  # see announce_copies() in device/completion.cuh
WINDOWS, WINDOW_BYTES = 4, 24
ARENA = struct.Struct("<3Q15I5H2B6?2x")
CONFIG = struct.Struct(f"<{3 * WINDOWS}Q{ARENA.size}s10Q10I8B3?5x")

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


def unravel(number: int, extent: Dim3) -> Dim3:
    """Return the index of a thread or a block, from its number."""
    return number % extent[0], number // extent[0] % extent[1], number // extent[0] // extent[1]


def thread_shift_for(sites: int) -> int:
    return SITE_SHIFT + sites.bit_length()


class Packing(NamedTuple):
    """The bit positions of a shadow entry's fields. The clock gets the bits that are left over."""

    thread_shift: int
    block_shift: int
    time_shift: int
    rank_bits: int = 0  # the low bits of a block's number, which give its rank in its cluster

    @classmethod
    def of(cls, sites: int, block_threads: int, blocks: int, cluster_blocks: int = 1) -> "Packing":
        thread_shift, rank_bits = thread_shift_for(sites), (cluster_blocks - 1).bit_length()
        block_shift = thread_shift + max((block_threads - 1).bit_length(), 5)
        time_shift = block_shift + rank_bits + (blocks // cluster_blocks - 1).bit_length()
        return cls(thread_shift, block_shift, max(time_shift, 33), rank_bits)

    def with_time_bits(self, most: int) -> "Packing":
        return self._replace(time_shift=max(self.time_shift, 64 - most))

    @property
    def time_bits(self) -> int:
        return 64 - self.time_shift

    @property
    def masks(self) -> list[int]:
        """The masks of the bits that identify an entry's thread, warp, block and cluster."""
        cluster_shift = self.block_shift + self.rank_bits
        starts = self.thread_shift, self.thread_shift + 5, self.block_shift, cluster_shift
        return [(1 << self.time_shift) - (1 << start) for start in starts]
