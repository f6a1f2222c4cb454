"""The host's end of a feed, in native code. The protocol is in include/warpstore/ring.cuh.

Slots go to a consumer, a C function `status = consume(context, slot, nbytes, then)`, a batch at a
time. A batch is all the whole messages that have come, or a part of one that is longer than that.
A thread that has had no batch for a moment, or ends, says so with no slot. That call alone can come
while Python uses the context.
"""

import numpy as np

from warpstore.native import intrinsics
from warpstore.native.decorators import c_function, inlined, jit
from warpstore.native.intrinsics import call, load32, load64, store32, store64
from warpstore.service.backoff import SCANS_PER_YIELD, SPIN_NS, Timespec, doze, nanoseconds

SLOTS = 1024
UNIT_BYTES = 16
SLOT_BYTES = 256 * UNIT_BYTES
BATCH_SLOTS = SLOTS // 2  # so that kernels fill one batch while the disk takes the other
# `then`: the batch goes on, ends within a message, or ends after one; or there is no batch.
GO_ON, PAUSE, COMMIT, IDLE = range(4)

# Byte offsets in the feed's memory. The first three are ws::detail::RingBuffer::Replies.
DONE, PULSE, FAILURE = 0, 8, 12
SHIFT, LAUNCHES = 128, 136  # the number of the thread that may serve, and its alarm
OWN = 256
STAMPS = 4096
UNITS = STAMPS + 8 * SLOTS
FEED_BYTES = UNITS + SLOTS * SLOT_BYTES

OWN_FIELDS = np.dtype(
    [
        ("consumer", "i8"),
        ("context", "i8"),
        ("seen", "i8"),  # the first ticket that is not known to be stamped
        ("whole", "i8"),  # the end of the last message before it
        ("expected", "i8"),  # slots, going by the last batch
        ("waiting_since", "i8"),
        ("polls", "i8"),
    ]
)

_ENDS_MESSAGE, _TICKET_SHIFT = 1 << 15, 16
_LINE_BYTES = 64
_GATHER_NS = 40_000
_IDLE_NS = 200_000  # longer than kernels that commit in a loop take to come back
_NS_PER_POLL = 1000
_own = intrinsics.record_at(OWN_FIELDS)
_sched_yield = intrinsics.libc("sched_yield")


@inlined
def _stamp(feed: int, ticket: int) -> int:
    return load64(feed + STAMPS + 8 * (ticket % SLOTS))


@inlined
def _slot(feed: int, ticket: int) -> int:
    return feed + UNITS + ticket % SLOTS * SLOT_BYTES


@inlined
def _filled_bytes(stamp: int) -> int:
    return min(stamp % _ENDS_MESSAGE * UNIT_BYTES, SLOT_BYTES)


@jit
def _look(feed: int, done: int) -> None:
    own = _own(feed + OWN)
    while own.seen < done + BATCH_SLOTS:
        stamp = _stamp(feed, own.seen)
        if stamp >> _TICKET_SHIFT != own.seen + 1:
            return
        slot = _slot(feed, own.seen)
        # The bus has left it in no cache of this core's, and each slot starts a page.
        for line in range(slot, slot + _filled_bytes(stamp), _LINE_BYTES):
            intrinsics.prefetch(line)
        own.seen += 1
        if stamp & _ENDS_MESSAGE:
            own.whole = own.seen


@jit
def step(feed: int, now: int) -> bool:
    """False if nothing is waiting.

    Warps that commit in a loop would fall into two crowds, each waiting out the other's sync. So a
    batch that is smaller than the last, and those who came during it, waits a moment for the rest.
    """
    own, done = _own(feed + OWN), load64(feed + DONE)
    _look(feed, done)
    is_full = own.seen == done + BATCH_SLOTS
    if load32(feed + FAILURE) or not (is_full or own.whole > done):
        return False
    own.waiting_since = own.waiting_since or now
    if not is_full and own.whole - done < own.expected and now - own.waiting_since < _GATHER_NS:
        return True

    end = own.whole if own.whole > done else own.seen
    store32(feed + PULSE, load32(feed + PULSE) + 1)
    for ticket in range(done, end):
        slot, nbytes = _slot(feed, ticket), _filled_bytes(_stamp(feed, ticket))
        then = GO_ON if ticket + 1 < end else COMMIT if end == own.whole else PAUSE
        status = call(own.consumer, own.context, slot, nbytes, then)
        if status:
            store32(feed + FAILURE, status)
            return False
    _look(feed, end)
    own.expected, own.waiting_since = own.seen - done, 0
    store32(feed + PULSE, load32(feed + PULSE) + 1)
    store64(feed + DONE, end)
    return True


@c_function
def poll(feed: int) -> int:
    """For a scheduler that stands in for the thread. Time is its count, so a seed repeats a run."""
    own = _own(feed + OWN)
    own.polls += 1
    return int(step(feed, own.polls * _NS_PER_POLL))


@jit
def serve(feed: int, shift: int, time: Timespec) -> None:
    """The thread's loop. It spins for a while after work, and then dozes."""
    own, was_busy = _own(feed + OWN), False
    busy_at = idle_ns = scans = 0
    while load64(feed + SHIFT) == shift:
        launches, now = load32(feed + LAUNCHES), nanoseconds(time)
        scans += 1
        if step(feed, now):
            busy_at, idle_ns, was_busy = nanoseconds(time), 0, True
        elif was_busy and now - busy_at > _IDLE_NS:
            call(own.consumer, own.context, 0, 0, IDLE)
            was_busy = False
        elif now - busy_at > SPIN_NS:
            idle_ns = doze(feed + LAUNCHES, launches, idle_ns, time)
        elif scans % SCANS_PER_YIELD == 0:
            _sched_yield(0)
    if was_busy:
        call(own.consumer, own.context, 0, 0, IDLE)
