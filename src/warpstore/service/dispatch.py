"""Request dispatch, in native code that makes no CUDA call and never needs the GIL.

A kernel can write anything into a mailbox, so each field is read once and checked.
"""

import errno

from warpstore.io import extents, jobs
from warpstore.io.jobs import FAILURES, PENDING, QUEUE_BYTES, WAIT_GROUP_BYTES
from warpstore.io.transfers import advise, transfer
from warpstore.native import intrinsics
from warpstore.native.decorators import c_function, inlined, jit
from warpstore.native.intrinsics import load32, load64, store32, store64
from warpstore.service.layout import (
    ABORT,
    ABORTED,
    ADVISE,
    CHANNELS_PER_THREAD,
    COMPLETION,
    DOORBELLS,
    EXTENT_BYTES,
    HEARTBEAT,
    LAST_REQUEST,
    MAILBOX_BYTES,
    MAILBOXES,
    MOST_EXTENTS,
    QUEUES,
    READ,
    SERVED,
    STAGING,
    STAGING_BYTES,
    STAGING_STRIDE,
    STAGING_UNIT,
    SYNC,
    TAKEN,
    THREAD_BYTES,
    THREADS,
    WAIT_GROUPS,
    WAITING,
    WRITE,
)

_EINVAL = errno.EINVAL
# The processor's own prefetcher takes over after this much of a run.
_PREFETCH_BYTES = 1024
_EXTENTS_AHEAD = 4
_CLOCK_MONOTONIC_COARSE = 6  # which takes a few nanoseconds to read
_clock_gettime = intrinsics.libc("clock_gettime")
_sched_yield = intrinsics.libc("sched_yield")


@jit
def next_request(service: int, channel: int, end: int) -> int:
    """Return the first channel from `channel` on whose doorbell has rung, or `end`."""
    doorbells, taken = load64(service + DOORBELLS), load64(service + TAKEN)
    while channel < end and load32(doorbells + 4 * channel) == load32(taken + 4 * channel):
        channel += 1
    return channel


@inlined
def _count(doorbell: int) -> int:
    return min(doorbell & 63, MOST_EXTENTS)


@inlined
def _extent(mailbox: int, index: int) -> tuple[int, int, int, int]:
    """Return an extent's volume, offset, length and place in the staging area."""
    extent = mailbox + index * EXTENT_BYTES
    both = load32(extent + 12)
    return both & 0xFFFF, load64(extent), load32(extent + 8), (both >> 16) * STAGING_UNIT


@inlined
def _mailbox(service: int, channel: int) -> int:
    return load64(service + MAILBOXES) + channel * MAILBOX_BYTES


@inlined
def _staging(service: int, channel: int) -> int:
    return load64(service + STAGING) + channel * load64(service + STAGING_STRIDE)


@inlined
def _prefetch(mailbox: int, index: int, staging: int) -> None:
    volume, offset, nbytes, place = _extent(mailbox, index)
    extents.prefetch_read(volume, offset, min(nbytes, _PREFETCH_BYTES), staging + place)


@jit
def _take(service: int, queue: int, channel: int, following: int) -> None:
    """Start a channel's request. It prefetches, into the next request too, for random rows."""
    doorbells = load64(service + DOORBELLS)
    doorbell = load32(doorbells + 4 * channel)
    store32(load64(service + TAKEN) + 4 * channel, doorbell)
    request, count = doorbell >> 6 & 3, _count(doorbell)
    following_count = _count(load32(doorbells + 4 * following)) if following != channel else 0
    mailbox, staging = _mailbox(service, channel), _staging(service, channel)
    wait_group = load64(service + WAIT_GROUPS) + channel * WAIT_GROUP_BYTES
    index = 0
    while index < count:
        first = index
        volume, offset, nbytes, place = _extent(mailbox, index)
        index += 1
        # Neighbours in both the file and the staging area become one read or write.
        while index < count:
            other = _extent(mailbox, index)
            if (other[0], other[1], other[3]) != (volume, offset + nbytes, place + nbytes):
                break
            nbytes, index = nbytes + other[2], index + 1
        ahead = index - 1 + min(count, _EXTENTS_AHEAD)
        if request == READ and ahead < count:
            _prefetch(mailbox, ahead, staging)
        elif request == READ and ahead - count < following_count:
            _prefetch(_mailbox(service, following), ahead - count, _staging(service, following))

        parts = (1 << index) - (1 << first)
        if load32(load64(service + ABORT)):
            jobs.fail(wait_group, parts, ABORTED)
        elif request == SYNC:
            found = extents.map_of(volume, 0, 0)
            jobs.fail(wait_group, parts, extents.sync(found) if found else _EINVAL)
        elif request == ADVISE:
            advise(volume, offset, nbytes)
        elif place + nbytes > 2 * load64(service + STAGING_BYTES):
            jobs.fail(wait_group, parts, _EINVAL)
        else:
            writes = request == WRITE
            transfer(queue, wait_group, parts, writes, volume, offset, nbytes, staging + place)


@jit
def _answer_if_done(service: int, channel: int) -> bool:
    wait_group = load64(service + WAIT_GROUPS) + channel * WAIT_GROUP_BYTES
    if load64(wait_group + PENDING):
        return False
    doorbell = load32(load64(service + TAKEN) + 4 * channel)
    store64(_mailbox(service, channel) + COMPLETION, load64(wait_group + FAILURES) << 32 | doorbell)
    store64(wait_group + FAILURES, 0)
    store32(load64(service + SERVED) + 4 * channel, doorbell)
    return True


@jit
def _answer_waiting(service: int, thread: int, queue: int) -> int:
    """Answer the thread's requests whose jobs are done, and return how many jobs finished."""
    words = load64(service + THREADS) + thread * THREAD_BYTES
    waiting, finished = load64(words + WAITING), jobs.advance(queue)
    share = load64(service + CHANNELS_PER_THREAD)
    for index in range(share):
        if waiting >> index & 1 and _answer_if_done(service, thread * share + index):
            waiting ^= 1 << index
    store64(words + WAITING, waiting)
    return finished


@jit
def is_waiting(service: int, thread: int) -> bool:
    """Return whether the thread has requests that the disk has yet to finish."""
    return load64(load64(service + THREADS) + thread * THREAD_BYTES + WAITING) != 0


@jit
def step(service: int, thread: int) -> int:
    """Serve one thread's channels, and return the count of requests taken and jobs finished."""
    words = load64(service + THREADS) + thread * THREAD_BYTES
    queue = load64(service + QUEUES) + thread * QUEUE_BYTES
    share = load64(service + CHANNELS_PER_THREAD)
    end = (thread + 1) * share
    work = 0
    channel = next_request(service, thread * share, end)
    while channel < end:
        following = next_request(service, channel + 1, end)
        store32(words + HEARTBEAT, load32(words + HEARTBEAT) + 2 | 1)
        _clock_gettime(_CLOCK_MONOTONIC_COARSE, words + LAST_REQUEST)
        _take(service, queue, channel, following if following < end else channel)
        if not _answer_if_done(service, channel):
            store64(words + WAITING, load64(words + WAITING) | 1 << channel % share)
        if jobs.is_full(queue):
            _answer_waiting(service, thread, queue)  # or answers would wait for the whole round
        work += 1
        channel = following
    if load64(words + WAITING):
        work += _answer_waiting(service, thread, queue)
    if load32(words + HEARTBEAT) & 1 and not load64(words + WAITING):
        store32(words + HEARTBEAT, load32(words + HEARTBEAT) + 1)
    return work


@c_function
def poll(service: int) -> int:
    """Serve every channel, for the CPU device's scheduler, which has no service threads.

    It waits for the disk, so that a seed repeats its run.
    """
    work = step(service, 0)
    while is_waiting(service, 0):
        if not step(service, 0):
            _sched_yield(0)
    return work
