"""The slow path of a load or store: check the address, and cache its range for the fast path."""

from warpstore.backends.cpu.runtime.run_queue import stop
from warpstore.backends.cpu.runtime.state import (
    WINDOW_SHIFT,
    Hint,
    Range,
    Ranges,
    Space,
    Status,
    Thread,
)

# An access is described by `size | space << SPACE_SHIFT`, plus WRITES.
SPACE_SHIFT = 8
WRITES = 1 << 16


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
    machine = thread.machine
    size = access & 0xFF
    stated = access >> SPACE_SHIFT & 0xFF
    space = stated
    offset = address
    if stated == Space.GENERIC:
        space = address >> WINDOW_SHIFT
        offset = address - (space << WINDOW_SHIFT)
    if address & size - 1:
        stop(thread, site, Status.MISALIGNED, address)
    if space == Space.LOCAL and offset >= 0 and offset <= thread.local_bytes - size:
        return thread.stack + offset

    ranges = machine.writable if access & WRITES else machine.readable
    base = 0
    valid = space == Space.GLOBAL
    if space == Space.SHARED:
        ranges = machine.shared_ranges
        base = thread.block.shared
        valid = True
    elif space == Space.CONST:
        ranges = machine.constant_ranges
        base = machine.constants
        valid = not access & WRITES
    found = find(ranges, offset)
    if not valid or not found or offset + size > found.end:
        stop(thread, site, Status.BAD_ADDRESS, address)
    elif stated != Space.GENERIC or space == Space.GLOBAL:
        # The fast path of a generic access treats its address as a host address.
        hint.start = found.start + size - 1 & -size
        hint.count = (found.end - hint.start) // size
    return base + offset
