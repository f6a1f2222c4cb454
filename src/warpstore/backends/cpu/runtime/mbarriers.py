"""Updates the word of an `mbarrier`.

Its fields, lowest first, are the expected arrivals, the pending arrivals and the outstanding bytes.
The phase is the top bit.
"""

from warpstore.backends.cpu.runtime.primitives import load, store
from warpstore.backends.cpu.runtime.state import Thread

FIELD_BITS = 21
FIELD_MASK = (1 << FIELD_BITS) - 1
PHASE_SHIFT = 3 * FIELD_BITS


def update_mbarrier(thread: Thread, barrier: int, arrivals: int, nbytes: int, dropped: int) -> int:
    """Count arrivals and bytes to expect. Return the old word, which is the token for a wait."""
    word = load(barrier)
    expected = word - dropped & FIELD_MASK
    pending = (word >> FIELD_BITS) - arrivals & FIELD_MASK
    outstanding = (word >> 2 * FIELD_BITS) + nbytes & FIELD_MASK
    phase = word >> PHASE_SHIFT
    if not pending | outstanding:
        pending = expected
        phase ^= 1
    counts = expected | pending << FIELD_BITS | outstanding << 2 * FIELD_BITS
    store(barrier, counts | phase << PHASE_SHIFT)
    thread.progressed = 1
    return word
