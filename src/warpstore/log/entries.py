"""From kernels' messages to the journal's entries, in native code.

A message, from include/warpstore/committing.cuh, is a run of changes. Each is a unit that has a
partition, the length kept and a count of new bytes, and then those bytes in whole units. A kernel
can write anything there, so all of it is checked.
"""

from warpstore.intrinsics import copy, load64
from warpstore.log import frames
from warpstore.log.compaction import compact_if_due
from warpstore.log.format import MOST_PARTITIONS, PARTITION_BITS
from warpstore.log.journal import GARBLED, append_batch, apply, journal_at
from warpstore.native import c_function, jit
from warpstore.service.feeding import COMMIT, GO_ON, UNIT_BYTES


@jit
def _take_slot(address: int, slot: int, end: int) -> bool:
    """A feed's batch of slots always fits a batch of frames."""
    journal = journal_at(address)
    while slot < end:
        if journal.remaining:
            kept = load64(journal.sizes + 8 * journal.partition)
        else:
            kept, both = load64(slot), load64(slot + 8)
            journal.partition, journal.remaining = both % MOST_PARTITIONS, both >> PARTITION_BITS
            slot += UNIT_BYTES
        nbytes = min(journal.remaining, end - slot)
        if nbytes < 0 or not apply(address, journal.partition, kept, nbytes):
            return False
        copy(
            journal.buffer + frames.add(journal.batch, journal.partition, kept, nbytes),
            slot,
            nbytes,
        )
        journal.remaining -= nbytes
        slot += (nbytes + UNIT_BYTES - 1) & -UNIT_BYTES
    return True


@c_function(4)
def consume(address: int, slot: int, nbytes: int, then: int) -> int:
    journal = journal_at(address)
    if not _take_slot(address, slot, slot + nbytes) or (then == COMMIT and journal.remaining):
        journal.failure = GARBLED
    elif then != GO_ON:
        append_batch(address, then == COMMIT)
        if then == COMMIT:
            compact_if_due(address)
    return int(journal.failure)
