"""Tells threads that spin forever from threads that are merely slow.

Within an epoch memory does not change, so a thread that comes back to the same registers and the
same stack is in a cycle. Its state is sampled whenever its fuel runs out, and Brent's method finds
the repeat. A counter that keeps counting never repeats, so a bounded wait is left alone.

Nothing here touches the schedule.
"""

from warpstore.backends.cpu.runtime.primitives import bits, load, nanoseconds
from warpstore.backends.cpu.runtime.records import WORD
from warpstore.backends.cpu.runtime.state import Machine, Thread

# How a lane is grouped is not part of its state, so a repeat must also last.
_PATIENCE_NS = 250_000_000
_REPEATS = 4
# Larger frames are sampled less often, so that sampling costs a loop the same.
_BYTES_PER_SAMPLE = 512
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def sample(thread: Thread, stack_pointer: int) -> None:
    """The kernel has put every live register in its frame, which starts at `stack_pointer`."""
    machine = thread.machine
    trail = thread.trail
    if trail.epoch != machine.epoch:
        trail.epoch = machine.epoch
        trail.samples = trail.repeats = trail.fingerprint = 0
    elif trail.repeats < _REPEATS:
        trail.samples += 1
        _compare(thread, stack_pointer)
    else:
        return
    machine.quiet_since = 0


def _compare(thread: Thread, stack_pointer: int) -> None:
    trail = thread.trail
    nbytes = thread.stack - stack_pointer
    interval = 1 + nbytes // _BYTES_PER_SAMPLE
    if trail.samples % interval:
        return
    fingerprint = thread.site
    for index in range(nbytes // WORD):
        fingerprint = (fingerprint ^ load(stack_pointer + index * WORD)) * _HASH_MULTIPLIER
        fingerprint ^= fingerprint >> 32
    taken = trail.samples // interval
    if fingerprint == trail.fingerprint:
        trail.repeats += 1
    elif not taken & taken - 1:
        trail.fingerprint = fingerprint


def in_cycle(thread: Thread) -> bool:
    return thread.trail.epoch == thread.machine.epoch and thread.trail.repeats >= _REPEATS


def all_spinning(machine: Machine) -> bool:
    """Whether every thread that can run has been in a cycle for a while. Call between turns."""
    for index in range(machine.blocks_set_up * machine.block_warps):
        warp = machine.warps[index]
        for lane in bits(warp.ready | warp.asleep | warp.gathering):
            if not in_cycle(warp.threads[lane]):
                machine.quiet_since = 0
                return False
    if not machine.quiet_since:
        machine.quiet_since = nanoseconds()
    return nanoseconds() - machine.quiet_since > _PATIENCE_NS
