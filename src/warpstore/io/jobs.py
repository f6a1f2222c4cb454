"""One thread's asynchronous reads and writes. Native code; job_queue.py sets up the queue.

The queue is only an optimisation. A job that fails or is short is retried with a synchronous call,
which reports the error or falls back on another replica.
"""

import mmap

from warpstore.io import extents, syscalls, thread_pool, uring
from warpstore.io.extents import RECORD, START
from warpstore.io.file_table import (
    ALIGNMENT,
    DESCRIPTOR,
    DIRECT,
    DIRECT_DESCRIPTOR,
    READ_MODE,
    READS,
    WRITES,
)
from warpstore.native import intrinsics
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import copy, load64, store32, store64

# Byte offsets of the int64 words in a queue. It has an io_uring, a thread pool or, at first,
# neither.
THREAD, RING, POOL, FREE, IN_FLIGHT, LIMIT, QUEUE_BYTES = 0, 8, 16, 24, 32, 40, 128
# In a wait group: up to 32 parts of a request, which complete together.
PENDING, FAILURES, STATUSES, WAIT_GROUP_BYTES = 0, 8, 16, 24
# In a job.
NEXT, BOUNCE, _GROUP, _PARTS, _WRITES, _SEGMENT, _MEMBER, _INNER, _NBYTES, _MEMORY, _SKIP = range(
    0, 88, 8
)
JOB_BYTES = 88

MAX_JOB_BYTES = 32 * 1024
BLOCK = max(mmap.PAGESIZE, 4096)
BOUNCE_BYTES = MAX_JOB_BYTES + 2 * BLOCK

_NOT_BOUNCED = -1
_sched_yield = intrinsics.libc("sched_yield")


@inlined
def fail(group: int, parts: int, status: int) -> None:
    """Record `status` for the group's parts in the mask `parts`. Do nothing if it is zero."""
    if status:
        store64(group + FAILURES, load64(group + FAILURES) | parts)
        for part in range(32):
            if parts >> part & 1:
                store32(load64(group + STATUSES) + 4 * part, status)


@inlined
def transfer_now(
    queue: int, writes: bool, segment: int, member: int, inner: int, nbytes: int, memory: int
) -> int:
    """Read or write synchronously, count the call, and return a status."""
    thread = load64(queue + THREAD)
    if not writes:
        return extents.read_with_failover(segment, member, inner, nbytes, memory, thread)
    record = load64(member + RECORD)
    status = syscalls.write(record, load64(member + START) + inner, nbytes, memory)
    extents.count(record, thread, WRITES, nbytes, status)
    return status


@jit
def _finish(queue: int, job: int, moved: int) -> None:
    """Complete a job that transferred `moved` bytes, retrying it if short, and free it."""
    writes, member, group = (
        load64(job + _WRITES) != 0,
        load64(job + _MEMBER),
        load64(job + _GROUP),
    )
    nbytes, memory, skip = load64(job + _NBYTES), load64(job + _MEMORY), load64(job + _SKIP)
    if moved < max(skip, 0) + nbytes:
        segment, inner = load64(job + _SEGMENT), load64(job + _INNER)
        status = transfer_now(queue, writes, segment, member, inner, nbytes, memory)
        fail(group, load64(job + _PARTS), status)
    else:
        record = load64(member + RECORD)
        if writes:
            syscalls.mark_unsynced(record)
        elif skip != _NOT_BOUNCED:
            copy(memory, load64(job + BOUNCE) + skip, nbytes)
        extents.count(record, load64(queue + THREAD), WRITES if writes else READS, nbytes, 0)
    store64(group + PENDING, load64(group + PENDING) - 1)
    store64(job + NEXT, load64(queue + FREE))
    store64(queue + FREE, job)
    store64(queue + IN_FLIGHT, load64(queue + IN_FLIGHT) - 1)


@jit
def advance(queue: int) -> int:
    """Submit new jobs and complete the finished ones. Return how many completed."""
    ring, finished = load64(queue + RING), 0
    if ring:
        uring.submit(ring)
    while load64(queue + IN_FLIGHT):
        job, moved = uring.pop(ring) if ring else thread_pool.pop(load64(queue + POOL))
        if ring and not job:
            job = uring.pop_unsubmitted(ring)
        if not job:
            break
        _finish(queue, job, moved)
        finished += 1
    return finished


@inlined
def is_ready(queue: int) -> bool:
    """Return whether the queue has a backend."""
    return (load64(queue + RING) | load64(queue + POOL)) != 0


@inlined
def is_full(queue: int) -> bool:
    return load64(queue + IN_FLIGHT) >= max(load64(queue + LIMIT), 1)


@jit
def start(
    queue: int,
    group: int,
    parts: int,
    writes: bool,
    segment: int,
    member: int,
    inner: int,
    nbytes: int,
    memory: int,
) -> None:
    """Queue a read or write, first waiting for a free job if the queue is full.

    `nbytes` is at most MAX_JOB_BYTES. A write must cover whole blocks.
    """
    while is_full(queue):
        if advance(queue):
            continue
        if load64(queue + RING):
            uring.wait(load64(queue + RING))
        else:
            _sched_yield(0)
    job = load64(queue + FREE)
    store64(queue + FREE, load64(job + NEXT))
    store64(queue + IN_FLIGHT, load64(queue + IN_FLIGHT) + 1)
    store64(group + PENDING, load64(group + PENDING) + 1)
    store64(job + _GROUP, group)
    store64(job + _PARTS, parts)
    store64(job + _WRITES, writes)
    store64(job + _SEGMENT, segment)
    store64(job + _MEMBER, member)
    store64(job + _INNER, inner)
    store64(job + _NBYTES, nbytes)
    store64(job + _MEMORY, memory)

    record, position = load64(member + RECORD), load64(member + START) + inner
    descriptor, skip = load64(record + DESCRIPTOR), _NOT_BOUNCED
    if load64(record + READ_MODE) == DIRECT:
        # Transfer whole sectors through a bounce buffer, since some drivers' pinned memory does not
        # work with O_DIRECT.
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
        thread_pool.push(load64(queue + POOL), writes, descriptor, position, nbytes, memory, job)
