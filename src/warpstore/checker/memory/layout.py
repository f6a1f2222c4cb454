"""The structures that the host shares with the guards. guards.cu has the device's view."""

import enum
import struct

import numpy as np

EXAMPLE = np.dtype([("address", "u8"), ("block", "u8"), ("thread", "u4"), ("is_valid", "u4")])
EXAMPLES_OFFSET = 8  # in the mirror
MIRROR_POINTER_OFFSET, COUNTS_OFFSET = 32, 40  # in the area

# The guarded kernel's last parameter is a header, and then the bounds of each guarded pointer.
# The header: the area, the table, the kernel's own dynamic shared bytes, and the offset and size of
# the shadow of shared memory.
HEADER = struct.Struct("<QQIII4x")
# A pointer's start and end, and what to add to an address's word number to get its shadow's.
BOUNDS = struct.Struct("<QQQ")

# A shadow byte says whether any of a word's bytes has been written.
WORD_SHIFT = 2
# Shadows start at a multiple of the widest access, so an access's shadow is aligned as it is.
WIDEST_ACCESS = 32
# Above these bits, a shared address has the rank of a block in its cluster.
SHARED_OFFSET_BITS = 24


class Event(enum.IntEnum):
    """What a guard can report. Each instruction has a slot for each."""

    OUTSIDE = 0  # an access outside all known global memory
    STRAY = 1  # an access outside its argument, in other known memory
    OUTSIDE_SHARED = 2
    UNWRITTEN = 3  # a read of global memory that nothing has written
    UNWRITTEN_SHARED = 4
    USED = 5  # a use of a value that came from such a read


def shadow_bytes(nbytes: int) -> int:
    """Return the size of the shadow of so many bytes, wherever they start."""
    return (nbytes // WIDEST_ACCESS + 2) * WIDEST_ACCESS >> WORD_SHIFT
