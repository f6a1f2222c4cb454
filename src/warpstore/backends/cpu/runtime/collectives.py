"""Completes warp collectives and block barriers when the last lane arrives or exits.

As in hardware, a block barrier first gathers the whole warp, and then counts warps.
"""

from warpstore.backends.cpu.runtime.clusters import leave_barrier, release
from warpstore.backends.cpu.runtime.primitives import bits, count_bits, lowest_bit
from warpstore.backends.cpu.runtime.run_queue import one_in, random_word, wake
from warpstore.backends.cpu.runtime.state import (
    BARRIERS,
    Barrier,
    Block,
    Collective,
    Machine,
    Thread,
    Warp,
)

_SPLIT_ODDS = 4


def try_complete(thread: Thread) -> None:
    """Complete the thread's collective if every live lane in its mask has arrived."""
    warp = thread.warp
    group = thread.mask & warp.live
    if group & ~warp.waiting:
        return
    kind = thread.collective
    for lane in bits(group):
        other = warp.threads[lane]
        if other.collective != kind or other.mask & warp.live != group:
            return
    warp.waiting ^= group
    if kind >= Collective.BARRIER_WAIT:
        _arrive(thread.machine, warp, kind, thread.operand)
        return
    if kind == Collective.SHUFFLE:
        _shuffle(warp, group)
    elif kind == Collective.MATCH:
        _match(warp, group)
    else:
        _reduce(warp, group, kind)
    wake(thread.machine, warp, group)


def _shuffle(warp: Warp, group: int) -> None:
    """Exchange values. A read from outside the group is undefined: it gets the lane's own value."""
    for lane in bits(group):
        reader = warp.threads[lane]
        source = reader.operand if group >> reader.operand & 1 else lane
        reader.operand = warp.threads[source].value
    for lane in bits(group):
        warp.threads[lane].value = warp.threads[lane].operand


def _match(warp: Warp, group: int) -> None:
    unmatched = group
    while unmatched:
        value = warp.threads[lowest_bit(unmatched)].value
        peers = 0
        for lane in bits(unmatched):
            peers |= (warp.threads[lane].value == value) << lane
        _broadcast(warp, peers, peers | group << 32)
        unmatched ^= peers


def _reduce(warp: Warp, group: int, kind: int) -> None:
    total = warp.threads[lowest_bit(group)].value
    for lane in bits(group & group - 1):
        total = _combine(kind, total, warp.threads[lane].value)
    _broadcast(warp, group, total & 0xFFFFFFFF | group << 32)


def _combine(kind: int, a: int, b: int) -> int:
    if kind <= Collective.OR:
        return a | b
    if kind == Collective.AND:
        return a & b
    if kind == Collective.XOR:
        return a ^ b
    if kind == Collective.ADD:
        return a + b
    return min(a, b) if kind == Collective.MIN else max(a, b)


def _broadcast(warp: Warp, lanes: int, value: int) -> None:
    for lane in bits(lanes):
        warp.threads[lane].value = value


def resolve_active_masks(machine: Machine, warp: Warp) -> None:
    """Complete `activemask`. Lanes at the same instruction form a group, or are split at random."""
    while warp.converging:
        first = lowest_bit(warp.converging)
        group = 0
        for lane in bits(warp.converging):
            group |= (warp.threads[lane].site == warp.threads[first].site) << lane
        if one_in(machine, _SPLIT_ODDS):
            group &= random_word(machine) | 1 << first
        _broadcast(warp, group, group)
        warp.converging ^= group
        warp.ready |= group


def _arrive(machine: Machine, warp: Warp, kind: int, expected: int) -> None:
    barrier = warp.block.barriers[kind % BARRIERS]
    barrier.arrivals += 1
    barrier.arrived |= 1 << warp.rank
    barrier.expected = expected
    barrier.tally += count_bits(warp.live) << 32
    for lane in bits(warp.live):
        barrier.tally += warp.threads[lane].value
    if kind < Collective.BARRIER_ARRIVE:
        barrier.waiting |= 1 << warp.rank
    else:
        wake(machine, warp, warp.live)
    _release_if_complete(machine, warp.block, barrier)


def _release_if_complete(machine: Machine, block: Block, barrier: Barrier) -> None:
    if barrier.arrivals < barrier.expected if barrier.expected else block.live & ~barrier.arrived:
        return
    for rank in bits(barrier.waiting):
        warp = block.warps[rank]
        warp.barrier_result = barrier.tally
        wake(machine, warp, warp.live)
    barrier.arrivals = barrier.arrived = barrier.waiting = barrier.tally = 0


def remove_exited(thread: Thread) -> None:
    """Remove an exited thread, and complete any collective or barrier that was waiting for it."""
    warp = thread.warp
    warp.live ^= 1 << thread.lane
    for lane in bits(warp.waiting):
        if warp.waiting >> lane & 1:
            try_complete(warp.threads[lane])
    if thread.machine.is_extended:
        leave_barrier(thread)
    if not warp.live:
        _retire_warp(thread.machine, warp.block, warp.rank)


def _retire_warp(machine: Machine, block: Block, rank: int) -> None:
    block.live ^= 1 << rank
    for number in range(BARRIERS):
        barrier = block.barriers[number]
        if not block.live:
            barrier.arrivals = barrier.arrived = barrier.tally = 0
        elif barrier.waiting:
            _release_if_complete(machine, block, barrier)
    if not block.live:
        release(machine, block.cluster)
