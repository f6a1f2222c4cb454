"""The pairs among the accesses to cells that the device handed over to the log.

A cell has a list of accesses for each class. An access is paired with the lists that it conflicts
with. An entry is dropped once a later one is sure to race with all that it could.
"""

from typing import NamedTuple

import numpy as np

from warpstore.checker import layout
from warpstore.checker.verdicts.loops import Bools, Ints, helper, numbered, sized
from warpstore.checker.verdicts.reachability import TooMuchWork
from warpstore.checker.verdicts.trace import TIGHT, Pairs, Trace

MOST_PAIRS = 1 << 25
_MOST_STEPS = 4_000_000_000
_STEPS_A_RECORD = 50

_CLASSES, _PLAIN_WRITE, _VOLATILE_WRITE = 8, 1, 3
_VOLATILE, _BLOCK_ATOMIC, _WIDE_ATOMIC = 1, 2, 3
# Volatile accesses only earn a warning, for which the latest few are enough.
_VOLATILE_PARTNERS = 4
# Atomics of too narrow a scope nearly always race, so past many pairs the latest few will do.
_MANY_PAIRS, _ATOMIC_PARTNERS = 100_000, 32
# With locks about, two threads' accesses at each of a few sites are kept, though others stand for
# them: they may have held other locks.
_GHOSTS, _MOST_GHOSTS = _CLASSES, 12
_NEVER = 1 << 62


class _Accesses(NamedTuple):
    """In the order of the log within each place."""

    place: Ints
    kind: Ints
    site: Ints
    thread: Ints
    block: Ints
    time: Ints
    time_at_barrier: Ints  # never, if its thread exited first
    block_floor: Ints
    warp_floor: Ints
    held: Bools  # the device has checked it against all before it
    fresh: Bools
    tight: Bools


def escalated_pairs(trace: Trace) -> tuple[Pairs, Ints]:
    """With the places at which some pairs were left out."""
    records = trace.where(layout.HELD, layout.ACCESS)
    records = records[np.argsort(trace.place[records], kind="stable")]
    entries, places = trace.entries.take(records), trace.place[records]
    blocks, block_count = numbered(entries.block)
    accesses = _Accesses(
        *(places, entries.kind, entries.site, entries.thread, blocks, entries.time),
        np.where(trace.left_early(entries), _NEVER, entries.time),
        *(trace.block_floor[records], trace.warp_floor[records]),
        held=trace.kind[records] == layout.HELD,
        fresh=trace.fresh[records],
        tight=trace.traits[records] & TIGHT != 0,
    )
    pair_up = sized(_pair_up, len(records) * _STEPS_A_RECORD)
    partial = np.zeros(len(records), np.bool_)
    earlier, later, finished = pair_up(accesses, block_count, bool(trace.plan.exchanges), partial)
    if not finished:
        raise TooMuchWork
    first, second = earlier[1:], later[1:]
    ones = np.ones(len(first), np.int64)
    pairs = Pairs(entries.take(first), entries.take(second), records[second], places[second], ones)
    return pairs, places[partial]


def _pair_up(
    accesses: _Accesses, block_count: int, with_ghosts: bool, partial: Bools
) -> tuple[Ints, Ints, bool]:
    places, classes, threads, blocks = (
        accesses.place,
        accesses.kind,
        accesses.thread,
        accesses.block,
    )
    earlier, later = [0], [0]  # seeded, so that Numba knows their type
    lists = np.zeros((_CLASSES + 1, len(places) + _MOST_GHOSTS), np.int64)
    # Of each list: its length, and how much of it some later access has been paired with.
    lengths, paired = np.zeros((2, _CLASSES + 1), np.int64)
    # A run is of accesses that do not conflict. A crowd is a block's part of one, at one site and
    # between two barriers. For each block: its crowd's run and first member, whether one has been
    # paired for all of them, and the distance up to which those that are kept stand for the rest.
    crowd_run, crowd_first, spoken_for, cover = np.zeros((4, block_count), np.int64)
    run = steps = first_block = 0
    several_blocks = False

    for me in range(len(places)):
        mine, block, held = classes[me], blocks[me], accesses.held[me]
        if not me or places[me] != places[me - 1]:
            lengths.fill(0)
            paired.fill(0)
            first_block, several_blocks, run = block, False, run + 1
        elif (
            held
            or accesses.held[me - 1]
            or mine != classes[me - 1]
            or mine in (_PLAIN_WRITE, _VOLATILE_WRITE)
        ):
            run += 1
        several_blocks |= block != first_block
        first = crowd_first[block]
        if (
            crowd_run[block] != run
            or accesses.site[first] != accesses.site[me]
            or accesses.block_floor[first] != accesses.block_floor[me]
        ):
            crowd_run[block], crowd_first[block], spoken_for[block], cover[block] = run, me, 0, 0
            first = me

        typical = not accesses.fresh[me] and mine >> 1 != _BLOCK_ATOMIC
        for which in range(0 if held or spoken_for[block] else _CLASSES + 1):
            weaker = min(which, mine) >> 1 if which < _CLASSES else 0
            harmless = weaker == _WIDE_ATOMIC or (weaker == _BLOCK_ATOMIC and not several_blocks)
            if harmless or (mine >> 1 if which == _GHOSTS else not (which | mine) & 1):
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
                typical &= not near
                apart = _distance(threads[other], threads[me])
                if apart > 1 or (
                    apart and accesses.time_at_barrier[other] >= accesses.warp_floor[me]
                ):
                    earlier.append(int(other))
                    later.append(me)
            if not weaker:
                paired[which] = lengths[which]
        if len(earlier) > MOST_PAIRS or steps > _MOST_STEPS:
            return np.array(earlier), np.array(later), False
        spoken_for[block] |= typical

        # What has been paired with an access that this one is paired with is before this one.
        for which in range(0 if held or mine >> 1 == _BLOCK_ATOMIC else _CLASSES):
            gone = lengths[which] if mine == _PLAIN_WRITE else paired[which] * (which == mine)
            if with_ghosts and which <= _PLAIN_WRITE:
                for other in lists[which, max(gone - _MOST_GHOSTS, 0) : gone]:
                    lengths[_GHOSTS] = _haunt(accesses, lists[_GHOSTS], lengths[_GHOSTS], other)
            if gone:
                for at in range(gone, lengths[which]):
                    lists[which, at - gone] = lists[which, at]
                lengths[which], paired[which] = lengths[which] - gone, 0

        apart = _distance(threads[first], threads[me])
        if (
            accesses.tight[me]
            and first != me
            and (apart > 1 or accesses.time[first] == accesses.time[me])
        ):
            if apart <= cover[block]:
                continue
            cover[block] = apart
        lists[mine, lengths[mine]] = me
        lengths[mine] += 1
    return np.array(earlier), np.array(later), True


@helper
def _distance(thread: int, other: int) -> int:
    """0 within a thread, 1 within a warp, and else 2."""
    return int(thread != other) + int(thread >> 5 != other >> 5)


@helper
def _haunt(accesses: _Accesses, ghosts: Ints, count: int, new: int) -> int:
    """Adds a ghost, in place of its thread's or the older at its site, and gives their count."""
    at, alike = count, 0
    for index in range(count):
        if accesses.site[ghosts[index]] == accesses.site[new]:
            if accesses.thread[ghosts[index]] == accesses.thread[new]:
                at, alike = index, 2
                break
            alike += 1
            if alike == 1 or ghosts[index] < ghosts[at]:
                at = index
    at = at if alike == 2 else count
    if at < _MOST_GHOSTS:
        ghosts[at] = new
    return max(count, min(at + 1, _MOST_GHOSTS))
