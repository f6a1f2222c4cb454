"""The slow path of a load or store: check the address, and cache its range for the fast path."""

from warpstore.backends.cpu.runtime.primitives import outlined
from warpstore.backends.cpu.runtime.run_queue import stop
from warpstore.backends.cpu.runtime.state import (
    RANK_SHIFT,
    SHARED_OFFSET_MASK,
    WINDOW_SHIFT,
    Hint,
    Range,
    Ranges,
    Space,
    Status,
    Thread,
)

# The fields of the word that describes an access.
SIZE_MASK = 0xFF
SPACE_SHIFT = 8
WRITES = 1 << 16
ATOMIC = 1 << 17


def find(ranges: Ranges, address: int) -> Range | None:
    low = 0
    high = ranges.count
    while low < high:
        middle = (low + high) // 2
        found = ranges.items[middle]
        if address < found.start:
            high = middle
        elif address >= found.end:
            low = middle + 1
        else:
            return found
    return None


def resolve(thread: Thread, site: int, address: int, access: int, hint: Hint) -> int:
    """Return the host address of an access. If it is invalid, stop the launch and never return."""
    return _resolve(thread, site, address, access, access & SIZE_MASK, hint)


@outlined
def resolve_range(thread: Thread, site: int, address: int, access: int, nbytes: int) -> int:
    """Resolve an access of any length. The size in `access` is only its alignment."""
    return _resolve(thread, site, address, access, nbytes, None)


def describe(space: int, size: int, flags: int) -> int:
    return size | space << SPACE_SHIFT | flags


def _resolve(
    thread: Thread, site: int, address: int, access: int, nbytes: int, hint: Hint | None
) -> int:
    machine = thread.machine
    machine.bad_access = access
    machine.bad_bytes = nbytes
    size = access & SIZE_MASK
    stated = access >> SPACE_SHIFT & 0xFF
    space = stated
    offset = address
    if stated == Space.GENERIC:
        space = address >> WINDOW_SHIFT
        offset = address - (space << WINDOW_SHIFT)
    if address & size - 1:
        stop(thread, site, Status.MISALIGNED, address)
    if space == Space.LOCAL and offset >= 0 and offset <= thread.local_bytes - nbytes:
        return thread.stack + offset

    ranges = machine.writable if access & WRITES else machine.readable
    base = 0
    valid = space == Space.GLOBAL
    if space == Space.SHARED or stated == Space.CLUSTER:
        ranges = machine.shared_ranges
        block = thread.block
        rank = offset >> RANK_SHIFT
        offset &= SHARED_OFFSET_MASK
        if stated == Space.SHARED:
            # A program may have masked the rank off, which the GPU does not need here.
            valid = rank == block.rank or not rank
        elif rank < machine.cluster_blocks:
            valid = True
            block = block.cluster.blocks[rank]
        if not block.live:
            stop(thread, site, Status.BLOCK_EXITED, address)
        base = block.shared
    elif space == Space.CONST:
        ranges = machine.constant_ranges
        base = machine.constants
        valid = not access & WRITES
    found = find(ranges, offset)
    if not valid or not found or offset + nbytes > found.end:
        stop(thread, site, Status.BAD_ADDRESS, address)
    elif hint and (stated != Space.GENERIC or space == Space.GLOBAL):
        # The fast path of a generic access treats its address as a host address.
        hint.start = found.start + size - 1 & -size
        hint.count = (found.end - hint.start) // size
    return base + offset
