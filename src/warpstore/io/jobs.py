"""One thread's reads and writes that are under way. Native code; queue.py sets it up.

The queue only makes things faster. A job that fails or falls short is done again by a plain call,
which says what is wrong or finds another replica.
"""

import mmap

from warpstore.io import extents, syscalls, thread_pool, uring
from warpstore.io.extents import RECORD, START
from warpstore.io.file_table import (
    ALIGNMENT,
    DESCRIPTOR,
    DIRECT,
    DIRECT_DESCRIPTOR,
    READS,
    WAY,
    WRITES,
)
from warpstore.native import intrinsics
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import copy, load64, store32, store64

# Byte offsets of int64 words. In a queue, which has a ring, helpers or so far neither:
THREAD, RING, HELPERS, FREE, UNDER_WAY, LIMIT, QUEUE_BYTES = 0, 8, 16, 24, 32, 40, 128
# In an errand, which is up to 32 parts that someone waits for together:
PENDING, FAILURES, STATUSES, ERRAND_BYTES = 0, 8, 16, 24
# In a job:
NEXT, BOUNCE, _ERRAND, _PARTS, _WRITES, _SEGMENT, _MEMBER, _INNER, _NBYTES, _MEMORY, _SKIP = range(
    0, 88, 8
)
JOB_BYTES = 88

LONGEST_JOB = 32 * 1024
BLOCK = max(mmap.PAGESIZE, 4096)
BOUNCE_BYTES = LONGEST_JOB + 2 * BLOCK

_NOT_BOUNCED = -1
_sched_yield = intrinsics.libc("sched_yield")


@inlined
def fail(errand: int, parts: int, status: int) -> None:
    """`parts` is a mask. A status of zero is no failure."""
    if status:
        store64(errand + FAILURES, load64(errand + FAILURES) | parts)
        for part in range(32):
            if parts >> part & 1:
                store32(load64(errand + STATUSES) + 4 * part, status)


@inlined
def at_once(
    queue: int, writes: bool, segment: int, member: int, inner: int, nbytes: int, memory: int
) -> int:
    thread = load64(queue + THREAD)
    if not writes:
        return extents.read_any(segment, member, inner, nbytes, memory, thread)
    record = load64(member + RECORD)
    status = syscalls.write(record, load64(member + START) + inner, nbytes, memory)
    extents.count(record, thread, WRITES, nbytes, status)
    return status


@jit
def _finish(queue: int, job: int, moved: int) -> None:
    writes, member, errand = (
        load64(job + _WRITES) != 0,
        load64(job + _MEMBER),
        load64(job + _ERRAND),
    )
    nbytes, memory, skip = load64(job + _NBYTES), load64(job + _MEMORY), load64(job + _SKIP)
    if moved < max(skip, 0) + nbytes:
        segment, inner = load64(job + _SEGMENT), load64(job + _INNER)
        status = at_once(queue, writes, segment, member, inner, nbytes, memory)
        fail(errand, load64(job + _PARTS), status)
    else:
        record = load64(member + RECORD)
        if writes:
            syscalls.note_written(record)
        elif skip != _NOT_BOUNCED:
            copy(memory, load64(job + BOUNCE) + skip, nbytes)
        extents.count(record, load64(queue + THREAD), WRITES if writes else READS, nbytes, 0)
    store64(errand + PENDING, load64(errand + PENDING) - 1)
    store64(job + NEXT, load64(queue + FREE))
    store64(queue + FREE, job)
    store64(queue + UNDER_WAY, load64(queue + UNDER_WAY) - 1)


@jit
def advance(queue: int) -> int:
    """Hand the new jobs to the system and finish those that it has done. Gives their number."""
    ring, finished = load64(queue + RING), 0
    if ring:
        uring.submit(ring)
    while load64(queue + UNDER_WAY):
        job, moved = uring.pop(ring) if ring else thread_pool.pop(load64(queue + HELPERS))
        if ring and not job:
            job = uring.take_back(ring)
        if not job:
            break
        _finish(queue, job, moved)
        finished += 1
    return finished


@inlined
def is_ready(queue: int) -> bool:
    return (load64(queue + RING) | load64(queue + HELPERS)) != 0


@inlined
def is_full(queue: int) -> bool:
    return load64(queue + UNDER_WAY) >= max(load64(queue + LIMIT), 1)


@jit
def start(
    queue: int,
    errand: int,
    parts: int,
    writes: bool,
    segment: int,
    member: int,
    inner: int,
    nbytes: int,
    memory: int,
) -> None:
    """At most LONGEST_JOB bytes, and for a write whole blocks. It waits if the queue is full."""
    while is_full(queue):
        if advance(queue):
            continue
        if load64(queue + RING):
            uring.wait(load64(queue + RING))
        else:
            _sched_yield(0)
    job = load64(queue + FREE)
    store64(queue + FREE, load64(job + NEXT))
    store64(queue + UNDER_WAY, load64(queue + UNDER_WAY) + 1)
    store64(errand + PENDING, load64(errand + PENDING) + 1)
    store64(job + _ERRAND, errand)
    store64(job + _PARTS, parts)
    store64(job + _WRITES, writes)
    store64(job + _SEGMENT, segment)
    store64(job + _MEMBER, member)
    store64(job + _INNER, inner)
    store64(job + _NBYTES, nbytes)
    store64(job + _MEMORY, memory)

    record, position = load64(member + RECORD), load64(member + START) + inner
    descriptor, skip = load64(record + DESCRIPTOR), _NOT_BOUNCED
    if load64(record + WAY) == DIRECT:
        # Whole sectors, in ordinary memory: not every driver's pinned memory takes O_DIRECT.
        alignment, bounce = load64(record + ALIGNMENT), load64(job + BOUNCE)
        descriptor, skip = load64(record + DIRECT_DESCRIPTOR), position % alignment
        if writes:
            copy(bounce, memory, nbytes)
        position, nbytes, memory = (
            position - skip,
            -(-(skip + nbytes) // alignment) * alignment,
            bounce,
        )
    store64(job + _SKIP, skip)
    if load64(queue + RING):
        uring.push(load64(queue + RING), writes, descriptor, position, nbytes, memory, job)
    else:
        thread_pool.push(load64(queue + HELPERS), writes, descriptor, position, nbytes, memory, job)
