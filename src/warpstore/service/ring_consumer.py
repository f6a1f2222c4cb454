"""The host's end of a ring buffer, in native code. The protocol is in include/warpstore/ring.cuh.

Each slot goes to a consumer, a C function `status = consume(context, slot, nbytes, action)`. Slots
come in batches, which is group commit: a batch is all the whole messages that have arrived, or part
of one that is longer than a batch. A thread that goes idle or exits makes a call with IDLE and no
slot. Only that call can come while Python uses the context.
"""

import numpy as np

from warpstore.native import intrinsics
from warpstore.native.decorators import c_function, inlined, jit
from warpstore.native.intrinsics import call, load32, load64, store32, store64
from warpstore.service.backoff import (
    SCANS_PER_YIELD,
    SPIN_NS,
    Timespec,
    nanoseconds,
    sleep_with_backoff,
)

SLOTS = 1024
UNIT_BYTES = 16
SLOT_BYTES = 256 * UNIT_BYTES
BATCH_SLOTS = SLOTS // 2  # so that kernels fill one batch while the disk takes the other
# Actions: the batch continues, ends within a message, or ends after one; or there is no batch.
CONTINUE, PAUSE, COMMIT, IDLE = range(4)

# Byte offsets in the ring's memory. The first three are ws::detail::RingBuffer::Replies.
DONE, HEARTBEAT, FAILURE = 0, 8, 12
GENERATION, LAUNCHES = 128, 136  # the number of the thread that may serve, and its futex
CONSUMER_STATE = 256
STAMPS = 4096
UNITS = STAMPS + 8 * SLOTS
RING_BYTES = UNITS + SLOTS * SLOT_BYTES

_STATE_FIELDS = np.dtype(
    [
        ("consumer", "i8"),
        ("context", "i8"),
        ("seen", "i8"),  # the first ticket that is not known to be stamped
        ("whole", "i8"),  # the end of the last message before it
        ("expected", "i8"),  # slots in this batch, judging by the last
        ("waiting_since", "i8"),
        ("polls", "i8"),
    ]
)

_ENDS_MESSAGE, _TICKET_SHIFT = 1 << 15, 16
_LINE_BYTES = 64
_GROUP_COMMIT_NS = 40_000
_IDLE_NS = 200_000  # longer than kernels that commit in a loop take to come back
_NS_PER_POLL = 1000
_state_at = intrinsics.record_at(_STATE_FIELDS)
_sched_yield = intrinsics.libc("sched_yield")


@inlined
def _stamp(ring: int, ticket: int) -> int:
    return load64(ring + STAMPS + 8 * (ticket % SLOTS))


@inlined
def _slot(ring: int, ticket: int) -> int:
    return ring + UNITS + ticket % SLOTS * SLOT_BYTES


@inlined
def _filled_bytes(stamp: int) -> int:
    return min(stamp % _ENDS_MESSAGE * UNIT_BYTES, SLOT_BYTES)


@jit
def _scan(ring: int, done: int) -> None:
    """Advance over the stamped slots, up to a full batch."""
    state = _state_at(ring + CONSUMER_STATE)
    while state.seen < done + BATCH_SLOTS:
        stamp = _stamp(ring, state.seen)
        if stamp >> _TICKET_SHIFT != state.seen + 1:
            return
        slot = _slot(ring, state.seen)
        # The GPU wrote it, so it is not cached, and hardware prefetch stops at each page.
        for line in range(slot, slot + _filled_bytes(stamp), _LINE_BYTES):
            intrinsics.prefetch(line)
        state.seen += 1
        if stamp & _ENDS_MESSAGE:
            state.whole = state.seen


@jit
def step(ring: int, now: int) -> bool:
    """Consume one batch, if it is ready. Return False if nothing is waiting.

    Warps that commit in a loop would split into two groups, each waiting out the other's sync. So a
    batch waits briefly until it is as large as the last one plus what arrived during that.
    """
    state, done = _state_at(ring + CONSUMER_STATE), load64(ring + DONE)
    _scan(ring, done)
    is_full = state.seen == done + BATCH_SLOTS
    if load32(ring + FAILURE) or not (is_full or state.whole > done):
        return False
    state.waiting_since = state.waiting_since or now
    if (
        not is_full
        and state.whole - done < state.expected
        and now - state.waiting_since < _GROUP_COMMIT_NS
    ):
        return True

    end = state.whole if state.whole > done else state.seen
    store32(ring + HEARTBEAT, load32(ring + HEARTBEAT) + 1)
    for ticket in range(done, end):
        slot, nbytes = _slot(ring, ticket), _filled_bytes(_stamp(ring, ticket))
        action = CONTINUE if ticket + 1 < end else COMMIT if end == state.whole else PAUSE
        status = call(state.consumer, state.context, slot, nbytes, action)
        if status:
            store32(ring + FAILURE, status)
            return False
    _scan(ring, end)
    state.expected, state.waiting_since = state.seen - done, 0
    store32(ring + HEARTBEAT, load32(ring + HEARTBEAT) + 1)
    store64(ring + DONE, end)
    return True


@c_function
def poll(ring: int) -> int:
    """Step for the CPU device's scheduler. Time is the count of polls, so a seed repeats a run."""
    state = _state_at(ring + CONSUMER_STATE)
    state.polls += 1
    return int(step(ring, state.polls * _NS_PER_POLL))


@jit
def serve(ring: int, generation: int, time: Timespec) -> None:
    """Consume until the generation changes. After work it spins for a while, then backs off."""
    state, was_busy = _state_at(ring + CONSUMER_STATE), False
    busy_at = idle_ns = scans = 0
    while load64(ring + GENERATION) == generation:
        launches, now = load32(ring + LAUNCHES), nanoseconds(time)
        scans += 1
        if step(ring, now):
            busy_at, idle_ns, was_busy = nanoseconds(time), 0, True
        elif was_busy and now - busy_at > _IDLE_NS:
            call(state.consumer, state.context, 0, 0, IDLE)
            was_busy = False
        elif now - busy_at > SPIN_NS:
            idle_ns = sleep_with_backoff(ring + LAUNCHES, launches, idle_ns, time)
        elif scans % SCANS_PER_YIELD == 0:
            _sched_yield(0)
    if was_busy:
        call(state.consumer, state.context, 0, 0, IDLE)
