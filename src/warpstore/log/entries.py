"""The ring buffer's consumer, which turns kernels' messages into journal entries in native code.

A message, from include/warpstore/commit.cuh, is a run of changes. Each is a unit that has a
partition, the length kept and a count of new bytes, and then those bytes in whole units. A kernel
can write anything there, so all of it is checked.
"""

from warpstore.io import truncation
from warpstore.log import marks
from warpstore.log.compaction import compact_if_due
from warpstore.log.format import MOST_PARTITIONS, PARTITION_BITS
from warpstore.log.journal import (
    JOURNAL,
    MALFORMED,
    POISONED,
    append_batch,
    enter,
    journal_at,
    resume,
    size_of,
)
from warpstore.native.decorators import c_function, jit
from warpstore.native.intrinsics import copy, load64
from warpstore.service.ring_consumer import COMMIT, CONTINUE, IDLE, UNIT_BYTES

_THREADS_AT, _POISONED_AT = (JOURNAL.fields[each][1] for each in ("threads", "poisoned"))  # type: ignore[index]
_LENGTH_MASK = (1 << 64 - PARTITION_BITS) - 1


@jit
def _take_slot(address: int, slot: int, end: int) -> None:
    """Add a slot's changes to the batch of frames, which has room for a whole batch of slots."""
    journal = journal_at(address)
    while slot < end and not journal.failure:
        if journal.remaining:
            kept = size_of(address, journal.partition)
        else:
            kept, both = load64(slot), load64(slot + 8)
            journal.partition = both % MOST_PARTITIONS
            journal.remaining = both >> PARTITION_BITS & _LENGTH_MASK
            slot += UNIT_BYTES
        nbytes = min(journal.remaining, end - slot)
        place = enter(address, journal.batch, journal.partition, kept, nbytes)
        copy(journal.buffer + place, slot, nbytes)
        journal.remaining -= nbytes
        slot += (nbytes + UNIT_BYTES - 1) & -UNIT_BYTES


@jit
def _may_have_zeros(address: int) -> bool:
    """Ask in this order, since Python marks the log before it lifts a file's guard."""
    threads = load64(address + _THREADS_AT)
    return truncation.has_unverified_cut(threads) or load64(address + _POISONED_AT) != 0


@c_function
def consume(address: int, slot: int, nbytes: int, action: int) -> int:
    """Take one slot, write the batch if it ends here, and return the journal's status."""
    journal = journal_at(address)
    if action == IDLE:
        marks.write_deferred(address)
        return 0
    resume(address)
    _take_slot(address, slot, slot + nbytes)
    if action == COMMIT and journal.remaining:
        journal.failure = MALFORMED
    if action == COMMIT and _may_have_zeros(address):
        journal.failure = journal.failure or POISONED
    if action != CONTINUE:
        append_batch(address, action == COMMIT)
    if action == COMMIT:
        marks.mark_or_defer(address)
        compact_if_due(address)
    return int(journal.failure)
