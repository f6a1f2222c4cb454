"""Answering requests. Native code: it makes no CUDA call and never needs the GIL.

A kernel can write anything into a mailbox, so each field is read once and checked.
"""

import errno

from warpstore.files.reading import expect, read
from warpstore.intrinsics import load32, load64, store32, store64
from warpstore.native import c_function, jit
from warpstore.service.layout import (
    ABORT,
    ABORTED,
    CHANNELS_PER_THREAD,
    COMPLETION,
    DOORBELLS,
    EXTENT_BYTES,
    MAILBOX_BYTES,
    MAILBOXES,
    MOST_EXTENTS,
    PULSE,
    SERVED,
    STAGING,
    STAGING_BYTES,
    STAGING_STRIDE,
    STAGING_UNIT,
    STATUSES,
    THREAD_BYTES,
    THREADS,
)

_EINVAL = errno.EINVAL
# The processor's own prefetcher takes over after this much of a run.
_EXPECTED_BYTES = 1024
_EXTENTS_AHEAD = 4


@jit
def next_request(service: int, channel: int, end: int) -> int:
    """The first channel from `channel` on whose doorbell has rung, or `end`."""
    doorbells, served = load64(service + DOORBELLS), load64(service + SERVED)
    while channel < end and load32(doorbells + 4 * channel) == load32(served + 4 * channel):
        channel += 1
    return channel


@jit
def _count(doorbell: int) -> int:
    return min(doorbell & 0xFF, MOST_EXTENTS)


@jit
def _expect(mailbox: int, index: int) -> None:
    extent = mailbox + index * EXTENT_BYTES
    expect(load32(extent + 12) & 0xFFFF, load64(extent), min(load32(extent + 8), _EXPECTED_BYTES))


@jit
def _answer(service: int, channel: int, following: int) -> None:
    """Random rows miss the processor's caches, so it asks ahead, on into the next request."""
    doorbells, mailboxes = load64(service + DOORBELLS), load64(service + MAILBOXES)
    doorbell = load32(doorbells + 4 * channel)
    count = _count(doorbell)
    following_count = _count(load32(doorbells + 4 * following)) if following != channel else 0
    mailbox = mailboxes + channel * MAILBOX_BYTES
    staging = load64(service + STAGING) + channel * load64(service + STAGING_STRIDE)
    failures = 0
    for index in range(count):
        ahead = index + min(count, _EXTENTS_AHEAD)
        if ahead < count:
            _expect(mailbox, ahead)
        elif ahead - count < following_count:
            _expect(mailboxes + following * MAILBOX_BYTES, ahead - count)
        extent = mailbox + index * EXTENT_BYTES
        nbytes, file_and_place = load32(extent + 8), load32(extent + 12)
        place = (file_and_place >> 16) * STAGING_UNIT
        if load32(load64(service + ABORT)):
            status = ABORTED
        elif place + nbytes > load64(service + STAGING_BYTES):
            status = _EINVAL
        else:
            status = read(file_and_place & 0xFFFF, load64(extent), nbytes, staging + place)
        if status:
            store32(mailbox + STATUSES + 4 * index, status)
            failures |= 1 << index
    store64(mailbox + COMPLETION, failures << 32 | doorbell)
    store32(load64(service + SERVED) + 4 * channel, doorbell)


@jit
def step(service: int, thread: int) -> int:
    """Answer what has been asked of one thread's channels, and say how many requests that was."""
    pulse = load64(service + THREADS) + thread * THREAD_BYTES + PULSE
    share = load64(service + CHANNELS_PER_THREAD)
    end = (thread + 1) * share
    answered = 0
    channel = next_request(service, thread * share, end)
    while channel < end:
        following = next_request(service, channel + 1, end)
        store32(pulse, load32(pulse) + 1)
        _answer(service, channel, following if following < end else channel)
        store32(pulse, load32(pulse) + 1)
        answered += 1
        channel = following
    return answered


@c_function(1)
def poll(service: int) -> int:
    """For a scheduler that stands in for the one service thread."""
    return step(service, 0)
