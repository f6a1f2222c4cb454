"""Livelock detection: distinguishes threads that spin forever from threads that are only slow.

Within an epoch memory does not change, so a thread that returns to the same registers and the same
stack is in a cycle. Its state is sampled whenever its fuel runs out, and Brent's cycle detection
finds the repeat. A loop that increments a counter never repeats, so a bounded wait is not reported.

Nothing here affects the schedule.
"""

from warpstore.backends.cpu.runtime.primitives import bits, load, nanoseconds
from warpstore.backends.cpu.runtime.records import WORD
from warpstore.backends.cpu.runtime.state import Machine, Thread

# A lane's `activemask` grouping is not in its sampled state, so a cycle must also persist this
# long.
_MIN_SPIN_NS = 250_000_000
_REPEATS = 4
# Larger frames are sampled less often, so that the cost per loop iteration stays constant.
_BYTES_PER_SAMPLE = 512
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def sample(thread: Thread, stack_pointer: int) -> None:
    """Sample a thread's frames from `stack_pointer` up. They must hold every live register."""
    machine = thread.machine
    history = thread.history
    if history.epoch != machine.epoch:
        history.epoch = machine.epoch
        history.samples = history.repeats = history.fingerprint = 0
    elif history.repeats < _REPEATS:
        history.samples += 1
        _compare(thread, stack_pointer)
    else:
        return
    machine.spinning_since = 0


def _compare(thread: Thread, stack_pointer: int) -> None:
    history = thread.history
    nbytes = thread.stack - stack_pointer
    interval = 1 + nbytes // _BYTES_PER_SAMPLE
    if history.samples % interval:
        return
    fingerprint = thread.site
    for index in range(nbytes // WORD):
        fingerprint = (fingerprint ^ load(stack_pointer + index * WORD)) * _HASH_MULTIPLIER
        fingerprint ^= fingerprint >> 32
    taken = history.samples // interval
    if fingerprint == history.fingerprint:
        history.repeats += 1
    elif not taken & taken - 1:
        history.fingerprint = fingerprint


def in_cycle(thread: Thread) -> bool:
    return thread.history.epoch == thread.machine.epoch and thread.history.repeats >= _REPEATS


def all_spinning(machine: Machine) -> bool:
    """Return whether every runnable thread has long been in a cycle. Call it between quanta."""
    if machine.pending.count:
        machine.spinning_since = 0
        return False
    for index in range(machine.blocks_set_up * machine.block_warps):
        warp = machine.warps[index]
        for lane in bits(warp.ready | warp.asleep | warp.converging):
            if not in_cycle(warp.threads[lane]):
                machine.spinning_since = 0
                return False
    if not machine.spinning_since:
        machine.spinning_since = nanoseconds()
    return nanoseconds() - machine.spinning_since > _MIN_SPIN_NS
