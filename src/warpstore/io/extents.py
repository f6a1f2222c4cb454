"""Extent maps, from a volume's byte offsets to file positions. Native code; volume.py builds them.

A map is a list of consecutive segments. A segment's members are either stripes, which hold its
bytes round-robin, or replicas, which each hold all of them. A plain file is a single replica.
"""

from warpstore.io import stamps, syscalls
from warpstore.io.file_table import (
    BYTES_READ,
    ERRORS,
    FAULTY,
    MAPPED,
    MAPPING,
    READ_MODE,
    READS,
    STAMPS,
    TRAFFIC,
    TRAFFIC_BYTES,
    VOLUMES,
    table_address,
)
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import load64, prefetch_to_read, prefetch_to_write, store64

# Byte offsets of the int64 words in a map's header, which its segments follow.
LENGTH, SEGMENT_COUNT, WRITABLE, MAP_BYTES = 0, 8, 16, 24
# In a segment.
BEGIN, END, STRIPE_BYTES, MEMBER_COUNT, MEMBERS, SEGMENT_BYTES = 0, 8, 16, 24, 32, 40
# In a member.
RECORD, START, MEMBER_BYTES = 0, 8, 16

_CACHE_LINE = 64
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


@inlined
def map_of(volume: int, offset: int, nbytes: int) -> int:
    """Return the address of a volume's map, or zero if it is closed or the range is outside it."""
    extents = load64(table_address(VOLUMES + 8 * volume))
    return extents if extents and 0 <= offset <= load64(extents + LENGTH) - nbytes else 0


@inlined
def segment_at(extents: int, offset: int) -> int:
    """Return the address of the segment that contains `offset`."""
    low, high = 0, load64(extents + SEGMENT_COUNT) - 1
    while low < high:
        middle = (low + high) >> 1
        if load64(extents + MAP_BYTES + middle * SEGMENT_BYTES + END) > offset:
            high = middle
        else:
            low = middle + 1
    return extents + MAP_BYTES + low * SEGMENT_BYTES


@inlined
def piece_at(segment: int, offset: int, nbytes: int) -> tuple[int, int, int]:
    """Return the member to read, the offset from its start, and how many bytes are contiguous."""
    members, count = load64(segment + MEMBERS), load64(segment + MEMBER_COUNT)
    inner, stripe = offset - load64(segment + BEGIN), load64(segment + STRIPE_BYTES)
    nbytes = min(nbytes, load64(segment + END) - offset)
    if stripe:
        index, skip = inner // stripe, inner % stripe
        member = members + index % count * MEMBER_BYTES
        return member, index // count * stripe + skip, min(nbytes, stripe - skip)
    if count == 1:
        return members, inner, nbytes
    # Hash the offset to pick a replica, so that the OS cache holds only one copy of each page.
    choice = ((inner >> 12) * _HASH_MULTIPLIER >> 33) & 0x7FFFFFFF
    for index in range(count):
        member = members + (choice + index) % count * MEMBER_BYTES
        if not load64(load64(member + RECORD) + FAULTY):
            break
    return member, inner, nbytes


@inlined
def copies(segment: int, member: int) -> tuple[int, int]:
    """Return the address range of the members that hold the same bytes as `member`."""
    if load64(segment + STRIPE_BYTES):
        return member, member + MEMBER_BYTES
    members = load64(segment + MEMBERS)
    return members, members + load64(segment + MEMBER_COUNT) * MEMBER_BYTES


@inlined
def count(record: int, thread: int, calls_word: int, nbytes: int, status: int) -> None:
    """Count one read or write, or an error if `status` is nonzero.

    `calls_word` is READS or WRITES. The matching byte counter follows it.
    """
    line = record + TRAFFIC + thread * TRAFFIC_BYTES
    if status:
        store64(line + ERRORS, load64(line + ERRORS) + 1)
    else:
        total = line + calls_word + (BYTES_READ - READS)
        store64(line + calls_word, load64(line + calls_word) + 1)
        store64(total, load64(total) + nbytes)


@inlined
def read_with_failover(
    segment: int, member: int, inner: int, nbytes: int, target: int, thread: int
) -> int:
    """Read from `member`, falling back on each other replica if it fails. Return a status."""
    first, end = copies(segment, member)
    first_tried = member
    while True:
        record = load64(member + RECORD)
        status = syscalls.read(record, load64(member + START) + inner, nbytes, target)
        count(record, thread, READS, nbytes, status)
        if not status:
            return 0
        store64(record + FAULTY, 1)
        member = member + MEMBER_BYTES if member + MEMBER_BYTES < end else first
        if member == first_tried:
            return status


@inlined
def prefetch_read(volume: int, offset: int, nbytes: int, target: int) -> None:
    """Prefetch the source and target of a coming read into the CPU cache. It cannot fault."""
    extents = map_of(volume, offset, max(nbytes, 1))
    if extents:
        member, inner, nbytes = piece_at(segment_at(extents, offset), offset, nbytes)
        record = load64(member + RECORD)
        if load64(record + READ_MODE) == MAPPED:
            source = load64(record + MAPPING) + load64(member + START) + inner
            for address in range(source & -_CACHE_LINE, source + nbytes, _CACHE_LINE):
                prefetch_to_read(address)
            for address in range(target, target + nbytes, _CACHE_LINE):
                prefetch_to_write(address)


@jit
def sync(extents: int) -> int:
    """Sync every dirty file of a map, even if some fail, and return a status."""
    status = 0
    for index in range(load64(extents + SEGMENT_COUNT)):
        segment = extents + MAP_BYTES + index * SEGMENT_BYTES
        state = load64(load64(load64(segment + MEMBERS) + RECORD) + STAMPS)
        if state:
            status = stamps.flush(state, stamps.ALL_STEPS) or status
        for member in range(load64(segment + MEMBER_COUNT)):
            record = load64(load64(segment + MEMBERS) + member * MEMBER_BYTES + RECORD)
            status = syscalls.sync(record) or status
    return status
