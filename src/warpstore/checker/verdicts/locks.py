"""Lockset analysis: infers locks from the log, and which ones each access held.

A critical section starts with a compare-and-swap or exchange that changes a word, and ends when the
same thread next changes the word back. A word that is changed in any other way is not a lock.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from warpstore.checker import layout
from warpstore.checker.verdicts.loops import Bools, Ints, compiled_if_hot, dense_ranks
from warpstore.checker.verdicts.trace import EXCHANGES, Entries, Trace

MAX_HELD = 4

_VALUE = 0xFFFFFFFF
_NEVER = 1 << 62

# A thread or a block, the start and end of a half-open time interval, and the section.
_Interval = tuple[int | np.integer, ...]


class Locks:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.acquires, self.releases = _sections(trace)
        # Each section's lock word. The extra last element serves index -1, which means no section.
        self.words = np.append(trace.place[self.acquires], -1)
        entries = trace.entries
        own = [entries.thread[self.acquires], entries.time[self.acquires] + 1]
        own += [entries.time[self.releases] + 1, np.arange(len(self.acquires))]
        lanes: list[_Interval] = []
        blocks: list[_Interval] = []
        for of_block, interval in self._shared_intervals():
            (blocks if of_block else lanes).append(interval)
        by_thread = np.concatenate([np.stack(own, 1), np.array(lanes, int).reshape(-1, 4)])
        self._by_thread = self._sorted(by_thread)
        self._by_block = self._sorted(np.array(blocks, int).reshape(-1, 4))
        self._with_named_barriers = entries.block[trace.where(layout.ARRIVE)]

    def held(self, accesses: Entries) -> Ints:
        """Return a row for each access with the critical sections that cover it, padded with -1."""
        found = np.full((len(accesses.time), MAX_HELD), -1)
        for groups, rows in ((accesses.thread, self._by_thread), (accesses.block, self._by_block)):
            starts, ends, sections = rows
            if len(starts) and len(found):
                wanted = self._trace.time_key(groups, accesses.time)
                latest = np.searchsorted(starts, wanted, side="right") - 1
                cover = compiled_if_hot(_cover, len(wanted) * 4)
                cover(wanted, latest, ends, np.maximum.accumulate(ends), sections, found)
        return found

    def may_hold_more(self, accesses: Entries, held: Ints) -> Bools:
        """Return whether each lockset may be incomplete: it is full, or has named barriers.

        Locks that extend to other threads through a named barrier are not computed.
        """
        return np.asarray((held[:, -1] >= 0) | np.isin(accesses.block, self._with_named_barriers))

    def _sorted(self, intervals: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the intervals' starts and ends as time keys, and their sections, by start."""
        group, start, end, section = intervals.T
        order = np.argsort(starts := self._trace.time_key(group, start), kind="stable")
        return starts[order], self._trace.time_key(group, end)[order], section[order]

    def _shared_intervals(self) -> Iterator[tuple[bool, _Interval]]:
        """Yield the intervals in which a lock covers other threads, each with whether for a block.

        A lock covers a thread from its first to its last barrier with the holder.
        """
        trace, entries = self._trace, self._trace.entries
        syncs: dict[int, list[int]] = defaultdict(list)
        for record in trace.where(layout.TEAM, layout.PASSED).tolist():
            syncs[int(entries.thread[record]) >> 5].append(record)
        in_warp = {warp: np.array(records) for warp, records in syncs.items()}
        for section in np.flatnonzero(np.isin(entries.thread[self.acquires] >> 5, list(in_warp))):
            acquire, release = self.acquires[section], self.releases[section]
            holder, records = (
                int(entries.thread[acquire]),
                in_warp[int(entries.thread[acquire]) >> 5],
            )
            first, last = np.full(32, _NEVER), np.zeros(32, np.int64)
            block_start = _NEVER
            for record in records[slice(*np.searchsorted(records, [acquire, release]))]:
                time, lanes = int(entries.time[record]), int(trace.detail[record])
                if trace.kind[record] == layout.PASSED:
                    lanes = _VALUE * (entries.thread[record] == holder)
                    block_start = min(block_start, time if lanes else _NEVER)
                if lanes >> holder % 32 & 1:
                    members = lanes >> np.arange(32) & 1 != 0
                    first[members], last[members] = np.minimum(first[members], time), time
            if block_start < trace.block_floor[release]:
                yield (
                    True,
                    (entries.block[acquire], block_start, trace.block_floor[release], section),
                )
            last = np.maximum(last, trace.warp_floor[release])
            for lane in np.flatnonzero(first < last):
                yield False, (holder & ~31 | lane, first[lane], last[lane], section)


def _sections(trace: Trace) -> tuple[Ints, Ints]:
    """Return the records that acquire and that release the lock of each critical section."""
    writes = trace.where(layout.WRITE) if trace.plan.exchanges else np.zeros(0, np.int64)
    writes = writes[trace.detail[writes] >> 32 & _VALUE != trace.detail[writes] & _VALUE]
    writes = writes[np.argsort(trace.place[writes], kind="stable")]
    words, count = dense_ranks(trace.place[writes])
    before, after = trace.detail[writes] >> 32 & _VALUE, trace.detail[writes] & _VALUE
    threads, exchanges = trace.entries.thread[writes], trace.traits[writes] & EXCHANGES != 0
    same_word = words[:-1] == words[1:]
    restored = same_word & (threads[:-1] == threads[1:]) & (after[1:] == before[:-1])
    starts = np.flatnonzero(exchanges[:-1] & restored)
    # A release followed by a new acquire also restores the word, so find the unlocked value.
    free = np.zeros(count, np.int64)
    free[words[starts[::-1]]] = before[starts[::-1]]
    starts = starts[before[starts] == free[words[starts]]]
    # The first write may initialise the lock, and the last acquire may never be released.
    explained = ~(np.append(False, same_word) & np.append(same_word, False))[: len(writes)]
    explained[starts] = explained[starts + 1] = True
    starts = starts[~np.isin(words[starts], words[~explained])]
    return writes[starts], writes[starts + 1]


def _cover(
    wanted: Ints, latest: Ints, ends: Ints, max_ends: Ints, sections: Ints, found: Ints
) -> None:
    """Add to each row of `found` the sections whose intervals contain that query."""
    for query in range(len(wanted)):
        at = latest[query]
        while at >= 0 and max_ends[at] > wanted[query]:
            for column in range(MAX_HELD if ends[at] > wanted[query] else 0):
                if found[query, column] < 0 or found[query, column] == sections[at]:
                    found[query, column] = sections[at]
                    break
            at -= 1
