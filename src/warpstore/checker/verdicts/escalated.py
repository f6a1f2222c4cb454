"""Finds the conflicting pairs among the logged accesses to escalated shadow cells.

A cell has one list of accesses for each access class. An access is paired with the lists that it
conflicts with. An entry is dropped once a later one is sure to race with everything that it could.
"""

from typing import NamedTuple

import numpy as np

from warpstore.checker import layout
from warpstore.checker.verdicts.loops import Bools, Ints, compiled_if_hot, dense_ranks, helper
from warpstore.checker.verdicts.reachability import TooMuchWork
from warpstore.checker.verdicts.trace import BARRIER_ONLY, NONCOHERENT, PROXIED, Pairs, Trace

MAX_PAIRS = 1 << 25
_MAX_STEPS = 4_000_000_000
_STEPS_PER_RECORD = 50

_CLASSES, _PLAIN_WRITE, _VOLATILE_WRITE = 8, 1, 3
_VOLATILE, _BLOCK_ATOMIC, _WIDE_ATOMIC = 1, 2, 3
# Volatile accesses cause only a warning, for which the latest few are enough.
_VOLATILE_PARTNERS = 4
# Atomics with too narrow a scope nearly always race, so beyond many pairs the latest few suffice.
_MANY_PAIRS, _ATOMIC_PARTNERS = 100_000, 32
# In a kernel with locks, one more list retains subsumed accesses, since they may have held other
# locks. It has two threads' accesses for each of a few sites.
_RETAINED, _MAX_RETAINED = _CLASSES, 12
_NEVER = 1 << 62


class _Accesses(NamedTuple):
    """The accesses, sorted by address and then in log order."""

    place: Ints
    kind: Ints
    site: Ints
    thread: Ints
    block: Ints
    time: Ints
    time_at_barrier: Ints  # _NEVER if its thread exited first, or it is asynchronous
    block_floor: Ints
    warp_floor: Ints
    from_cell: Bools  # the device has already checked it against all earlier ones
    recent_acquire: Bools
    barrier_only: Bools
    is_async: Bools


def escalated_pairs(trace: Trace) -> tuple[Pairs, Ints]:
    """Return the conflicting pairs, and the addresses at which some were left out."""
    records = trace.where(layout.CELL_ENTRY, layout.ACCESS)
    records = records[np.argsort(trace.place[records], kind="stable")]
    entries, places = trace.entries.take(records), trace.place[records]
    blocks, block_count = dense_ranks(entries.block)
    outlasts = trace.are_async(entries)
    accesses = _Accesses(
        *(places, entries.kind, entries.site, entries.thread, blocks, entries.time),
        np.where(trace.exited_early(entries) | outlasts, _NEVER, entries.time),
        *(trace.block_floor[records], trace.warp_floor[records]),
        from_cell=trace.kind[records] == layout.CELL_ENTRY,
        recent_acquire=trace.recent_acquire[records],
        barrier_only=trace.traits[records] & BARRIER_ONLY != 0,
        is_async=outlasts,
    )
    pair_up = compiled_if_hot(_pair_up, len(records) * _STEPS_PER_RECORD)
    partial = np.zeros(len(records), np.bool_)
    earlier, later, finished = pair_up(accesses, block_count, bool(trace.plan.exchanges), partial)
    if not finished:
        raise TooMuchWork
    # A barrier does not save these from an earlier write, so each is also paired with the last one.
    indices = np.arange(len(records))
    last_write = np.maximum.accumulate(np.where(entries.kind & 1, indices, -1))
    last_write = np.append(-1, last_write)[: len(records)]
    exposed = (trace.traits[records] & (NONCOHERENT | PROXIED) != 0) & (last_write >= 0)
    exposed &= (places[last_write] == places) & ~accesses.from_cell
    exposed &= (entries.kind & entries.kind[last_write]) >> 1 != _WIDE_ATOMIC
    first = np.concatenate([earlier[1:], last_write[exposed]])
    second = np.concatenate([later[1:], indices[exposed]])
    ones = np.ones(len(first), np.int64)
    pairs = Pairs(entries.take(first), entries.take(second), records[second], places[second], ones)
    return pairs, places[partial]


def _pair_up(
    accesses: _Accesses, block_count: int, retains: bool, partial: Bools
) -> tuple[Ints, Ints, bool]:
    places, classes, threads, blocks = (
        accesses.place,
        accesses.kind,
        accesses.thread,
        accesses.block,
    )
    earlier, later = [0], [0]  # seeded, so that Numba knows their type
    lists = np.zeros((_CLASSES + 1, len(places) + _MAX_RETAINED), np.int64)
    # For each list: its length, and how much of it has been paired with some later access.
    lengths, paired = np.zeros((2, _CLASSES + 1), np.int64)
    # A run is a sequence of accesses that do not conflict. A group is one block's part of a run, at
    # one site and between two barriers. For each block: its group's run and first member, whether a
    # member has been paired on behalf of all, and the distance up to which the kept members subsume
    # the rest.
    group_run, group_first, represented, cover = np.zeros((4, block_count), np.int64)
    run = steps = first_block = 0
    several_blocks = False

    for me in range(len(places)):
        mine, block, from_cell = classes[me], blocks[me], accesses.from_cell[me]
        if not me or places[me] != places[me - 1]:
            lengths.fill(0)
            paired.fill(0)
            first_block, several_blocks, run = block, False, run + 1
        elif (
            from_cell
            or accesses.from_cell[me - 1]
            or mine != classes[me - 1]
            or mine in (_PLAIN_WRITE, _VOLATILE_WRITE)
        ):
            run += 1
        several_blocks |= block != first_block
        first = group_first[block]
        if (
            group_run[block] != run
            or accesses.site[first] != accesses.site[me]
            or accesses.block_floor[first] != accesses.block_floor[me]
        ):
            group_run[block], group_first[block], represented[block], cover[block] = run, me, 0, 0
            first = me

        representative = not accesses.recent_acquire[me] and mine >> 1 != _BLOCK_ATOMIC
        for which in range(0 if from_cell or represented[block] else _CLASSES + 1):
            weaker = min(which, mine) >> 1 if which < _CLASSES else 0
            harmless = weaker == _WIDE_ATOMIC or (weaker == _BLOCK_ATOMIC and not several_blocks)
            if harmless or (mine >> 1 if which == _RETAINED else not (which | mine) & 1):
                continue
            start = max(lengths[which] - _VOLATILE_PARTNERS, 0) if weaker == _VOLATILE else 0
            many = len(earlier) > _MANY_PAIRS and lengths[which] > _ATOMIC_PARTNERS
            if weaker == _BLOCK_ATOMIC and many:
                start, partial[me] = lengths[which] - _ATOMIC_PARTNERS, True
            steps += lengths[which] - start
            for other in lists[which, start : lengths[which]]:
                near = blocks[other] == block
                behind = accesses.time_at_barrier[other] < accesses.block_floor[me]
                if not (classes[other] | mine) & 1 or (
                    near and (weaker == _BLOCK_ATOMIC or behind)
                ):
                    continue
                representative &= not near
                distance = _distance(threads[other], threads[me])
                if (
                    accesses.is_async[other]
                    or distance > 1
                    or (distance and accesses.time_at_barrier[other] >= accesses.warp_floor[me])
                ):
                    earlier.append(int(other))
                    later.append(me)
            if not weaker:
                paired[which] = lengths[which]
        if len(earlier) > MAX_PAIRS or steps > _MAX_STEPS:
            return np.array(earlier), np.array(later), False
        represented[block] |= representative

        # Drop the entries that precede this access: those paired with an access that it is paired
        # with.
        for which in range(0 if from_cell or mine >> 1 == _BLOCK_ATOMIC else _CLASSES):
            dropped = lengths[which] if mine == _PLAIN_WRITE else paired[which] * (which == mine)
            if retains and which <= _PLAIN_WRITE:
                for other in lists[which, max(dropped - _MAX_RETAINED, 0) : dropped]:
                    lengths[_RETAINED] = _retain(
                        accesses, lists[_RETAINED], lengths[_RETAINED], other
                    )
            if dropped:
                for at in range(dropped, lengths[which]):
                    lists[which, at - dropped] = lists[which, at]
                lengths[which], paired[which] = lengths[which] - dropped, 0

        distance = _distance(threads[first], threads[me])
        if (
            accesses.barrier_only[me]
            and first != me
            and (distance > 1 or accesses.time[first] == accesses.time[me])
        ):
            if distance <= cover[block]:
                continue
            cover[block] = distance
        lists[mine, lengths[mine]] = me
        lengths[mine] += 1
    return np.array(earlier), np.array(later), True


@helper
def _distance(thread: int, other: int) -> int:
    """Return 0 for the same thread, 1 for the same warp, and otherwise 2."""
    return int(thread != other) + int(thread >> 5 != other >> 5)


@helper
def _retain(accesses: _Accesses, retained: Ints, count: int, new: int) -> int:
    """Retain an access, and return the list's new length.

    It replaces its own thread's access at the same site, or else the older of two there.
    """
    at, same_site = count, 0
    for index in range(count):
        if accesses.site[retained[index]] == accesses.site[new]:
            if accesses.thread[retained[index]] == accesses.thread[new]:
                at, same_site = index, 2
                break
            same_site += 1
            if same_site == 1 or retained[index] < retained[at]:
                at = index
    at = at if same_site == 2 else count
    if at < _MAX_RETAINED:
        retained[at] = new
    return max(count, min(at + 1, _MAX_RETAINED))
