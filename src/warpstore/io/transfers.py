"""Reads and writes of a volume's bytes, in native code."""

import errno

from warpstore.io import jobs, syscalls
from warpstore.io.extents import (
    MAP_BYTES,
    MEMBER_BYTES,
    MEMBER_COUNT,
    MEMBERS,
    RECORD,
    SEGMENT_COUNT,
    START,
    WRITABLE,
    copies,
    map_of,
    piece_at,
    segment_at,
)
from warpstore.io.file_table import DIRECT, MAPPED, READ_MODE, SYNC_ERROR
from warpstore.io.jobs import BLOCK, MAX_JOB_BYTES
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import load64

_EINVAL, _EROFS = errno.EINVAL, errno.EROFS


@inlined
def _should_queue(writes: bool, member: int, inner: int, nbytes: int) -> bool:
    record = load64(member + RECORD)
    if not writes:
        return load64(record + READ_MODE) != MAPPED and not load64(record + SYNC_ERROR)
    # A direct write of a partial block could undo a neighbouring write to the same block.
    whole_blocks = (load64(member + START) + inner | nbytes) % BLOCK == 0
    return (
        load64(record + READ_MODE) == DIRECT
        and whole_blocks
        and not syscalls.check_writable(record)
    )


@inlined
def transfer(
    queue: int,
    group: int,
    parts: int,
    writes: bool,
    volume: int,
    offset: int,
    nbytes: int,
    memory: int,
) -> None:
    """Read or write a range of a volume, synchronously or by queuing jobs.

    A failure is recorded for `parts` in the wait group.
    """
    extents = map_of(volume, offset, nbytes)
    if not extents or (writes and not load64(extents + WRITABLE)):
        jobs.fail(group, parts, _EROFS if extents else _EINVAL)
        return
    if not writes and load64(extents + SEGMENT_COUNT) == 1:
        # Fast path for one mapped file, where a small row takes tens of nanoseconds in all.
        segment = extents + MAP_BYTES
        member = load64(segment + MEMBERS)
        if (
            load64(segment + MEMBER_COUNT) == 1
            and load64(load64(member + RECORD) + READ_MODE) == MAPPED
        ):
            jobs.fail(
                group,
                parts,
                jobs.transfer_now(queue, False, segment, member, offset, nbytes, memory),
            )
            return
    while nbytes > 0:
        segment = segment_at(extents, offset)
        chosen, inner, length = piece_at(segment, offset, min(nbytes, MAX_JOB_BYTES))
        first, end = copies(segment, chosen) if writes else (chosen, chosen + MEMBER_BYTES)
        for member in range(first, end, MEMBER_BYTES):
            if _should_queue(writes, member, inner, length) and jobs.is_ready(queue):
                jobs.start(queue, group, parts, writes, segment, member, inner, length, memory)
            else:
                status = jobs.transfer_now(queue, writes, segment, member, inner, length, memory)
                jobs.fail(group, parts, status)
        offset, nbytes, memory = offset + length, nbytes - length, memory + length


@jit
def advise(volume: int, offset: int, nbytes: int) -> None:
    """Ask the OS to read these bytes ahead into its cache, unless their reads are direct."""
    extents = map_of(volume, offset, nbytes)
    while extents and nbytes > 0:
        member, inner, length = piece_at(segment_at(extents, offset), offset, nbytes)
        record, position = load64(member + RECORD), load64(member + START) + inner
        if load64(record + READ_MODE) != DIRECT:
            syscalls.will_need(record, position, length)
        offset, nbytes = offset + length, nbytes - length
