"""From a volume's flat bytes to places in files. Native code; volume.py builds the maps.

A map is a list of segments, end to end. A segment's members are stripes, which take its bytes in
turns, or else replicas, which each have them all. A plain file is one replica.
"""

from warpstore.io import stamps, syscalls
from warpstore.io.file_table import (
    AVOIDED,
    BYTES_READ,
    ERRORS,
    MAPPED,
    MAPPING,
    READS,
    STAMPS,
    TRAFFIC,
    TRAFFIC_BYTES,
    VOLUMES,
    WAY,
    table_address,
)
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import load64, prefetch_to_read, prefetch_to_write, store64

# Byte offsets of int64 words: in a map, which its segments follow,
LENGTH, SEGMENT_COUNT, WRITABLE, MAP_BYTES = 0, 8, 16, 24
# in a segment,
BEGIN, END, STRIPE_BYTES, MEMBER_COUNT, MEMBERS, SEGMENT_BYTES = 0, 8, 16, 24, 32, 40
# and in a member.
RECORD, START, MEMBER_BYTES = 0, 8, 16

_CACHE_LINE = 64
_SCATTER = 0x2545F4914F6CDD1D


@inlined
def map_of(volume: int, offset: int, nbytes: int) -> int:
    """Zero unless the volume is open and has these bytes."""
    extents = load64(table_address(VOLUMES + 8 * volume))
    return extents if extents and 0 <= offset <= load64(extents + LENGTH) - nbytes else 0


@inlined
def segment_at(extents: int, offset: int) -> int:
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
    """The member to read, the position past its start, and how many of the bytes lie there."""
    members, count = load64(segment + MEMBERS), load64(segment + MEMBER_COUNT)
    inner, stripe = offset - load64(segment + BEGIN), load64(segment + STRIPE_BYTES)
    nbytes = min(nbytes, load64(segment + END) - offset)
    if stripe:
        turn, skip = inner // stripe, inner % stripe
        member = members + turn % count * MEMBER_BYTES
        return member, turn // count * stripe + skip, min(nbytes, stripe - skip)
    if count == 1:
        return members, inner, nbytes
    # By the offset, so that the OS cache holds each page of the set once.
    choice = ((inner >> 12) * _SCATTER >> 33) & 0x7FFFFFFF
    for turn in range(count):
        member = members + (choice + turn) % count * MEMBER_BYTES
        if not load64(load64(member + RECORD) + AVOIDED):
            break
    return member, inner, nbytes


@inlined
def copies(segment: int, member: int) -> tuple[int, int]:
    """The first and the end of the members that hold what `member` does."""
    if load64(segment + STRIPE_BYTES):
        return member, member + MEMBER_BYTES
    members = load64(segment + MEMBERS)
    return members, members + load64(segment + MEMBER_COUNT) * MEMBER_BYTES


@inlined
def count(record: int, thread: int, calls_word: int, nbytes: int, status: int) -> None:
    """`calls_word` is READS or WRITES. The bytes follow each."""
    line = record + TRAFFIC + thread * TRAFFIC_BYTES
    if status:
        store64(line + ERRORS, load64(line + ERRORS) + 1)
    else:
        total = line + calls_word + (BYTES_READ - READS)
        store64(line + calls_word, load64(line + calls_word) + 1)
        store64(total, load64(total) + nbytes)


@inlined
def read_any(segment: int, member: int, inner: int, nbytes: int, target: int, thread: int) -> int:
    """From `member`, or if that fails from each other replica in turn."""
    first, end = copies(segment, member)
    given = member
    while True:
        record = load64(member + RECORD)
        status = syscalls.read(record, load64(member + START) + inner, nbytes, target)
        count(record, thread, READS, nbytes, status)
        if not status:
            return 0
        store64(record + AVOIDED, 1)
        member = member + MEMBER_BYTES if member + MEMBER_BYTES < end else first
        if member == given:
            return status


@inlined
def expect(volume: int, offset: int, nbytes: int, target: int) -> None:
    """Start bringing both ends of a coming read into the processor's cache. Cannot fault."""
    extents = map_of(volume, offset, max(nbytes, 1))
    if extents:
        member, inner, nbytes = piece_at(segment_at(extents, offset), offset, nbytes)
        record = load64(member + RECORD)
        if load64(record + WAY) == MAPPED:
            source = load64(record + MAPPING) + load64(member + START) + inner
            for address in range(source & -_CACHE_LINE, source + nbytes, _CACHE_LINE):
                prefetch_to_read(address)
            for address in range(target, target + nbytes, _CACHE_LINE):
                prefetch_to_write(address)


@jit
def sync(extents: int) -> int:
    """Every file, whatever fails. One that has not been written costs no sync."""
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
