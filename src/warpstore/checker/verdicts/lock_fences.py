"""Decides whether a lock would order two accesses if one's section came right after the other's.

That needs a release between the first access and its unlock, an acquire between the second's lock
and that access, and scopes that cover both threads. None of it depends on the order of the run.
The two fences are the holders' own, or else are both sequentially consistent.

The answer is exact for the holder's own accesses and fences. Between two threads that a section
covers, a rise of the Lamport clock is taken for a barrier, which can only hide a missing fence.
"""

import numpy as np

from warpstore.checker import layout
from warpstore.checker.verdicts.locks import MAX_HELD, Locks
from warpstore.checker.verdicts.loops import Bools, Ints
from warpstore.checker.verdicts.trace import (
    ACQUIRES,
    RELEASES,
    TOTAL,
    Entries,
    Trace,
    scope_of,
)

_NEVER = 1 << 62


class LockFences:
    """The acquires and releases of each critical section."""

    def __init__(self, trace: Trace, locks: Locks, traits: Ints, ignored: Bools) -> None:
        """Take each record to have `traits`, and leave out those that are `ignored`."""
        self._trace, self._locks, self._traits = trace, locks, traits
        self._scopes = np.where(ignored, -1, scope_of(traits))
        self._holders = trace.entries.thread[locks.acquires]
        # Each fence or acquiring read, once for each section in which it can pair with the lock.
        reads = trace.are(layout.READ) & (traits & ACQUIRES != 0)
        records = np.flatnonzero(trace.are(layout.FENCE) | reads)
        held = locks.held(trace.entries.take(records))
        # These sections may have fences that `held` has no room for.
        self._crowded = np.isin(self._holders, trace.entries.thread[records[held[:, -1] >= 0]])
        rows, columns = np.nonzero(held >= 0)
        records, sections = records[rows], held[rows, columns]
        pairs_up = ~reads[records] | (trace.place[records] == locks.words[sections])
        self._records, self._sections = records[pairs_up], sections[pairs_up]

    def would_order(self, first: Entries, second: Entries, anywhere: Bools) -> tuple[Bools, Bools]:
        """Return whether each pair shares a lock, and whether one would order `first` first.

        For the pairs in `anywhere`, it is enough that each section acquires and later releases.
        """
        locks, needed = self._locks, self._trace.scope_between(first, second)
        shares, orders = np.zeros((2, len(needed)), np.bool_)
        held_first, held_second = locks.held(first), locks.held(second)
        for column in range(MAX_HELD):
            if not len(rows := np.flatnonzero(held_first[:, column] >= 0)):
                continue
            words = locks.words[held_first[rows, column]]
            after = np.full(len(rows), -1)
            for sections in held_second.T[held_second.max(0) >= 0]:
                same = locks.words[sections[rows]] == words
                after = np.maximum(after, np.where(same, sections[rows], -1))
            before = held_first[rows, column]
            # One thread's sections are in program order, and an ignored lock guards nothing.
            common = (after >= 0) & (self._holders[before] != self._holders[after])
            common &= self._scopes[locks.acquires[before]] >= 0
            shares[rows[common]] = True
            for level in np.unique(needed[rows[common]]).tolist():
                chosen = common & (needed[rows] == level)
                for total in (False, True):
                    chosen &= ~orders[rows]
                    if len(at := rows[chosen]):
                        sides = first.take(at), before[chosen], second.take(at), after[chosen]
                        orders[at] = self._orders(*sides, level, total, anywhere[at])
        return shares, orders | (held_first[:, -1] >= 0) | (held_second[:, -1] >= 0)

    def _orders(
        self,
        first: Entries,
        before: Ints,
        second: Entries,
        after: Ints,
        level: int,
        total: bool,
        anywhere: Bools,
    ) -> Bools:
        """Return whether `first` in the section `before` precedes `second` in the section `after`.

        With `total`, use the sequentially consistent fences, and otherwise the holders' own.
        """
        trace, locks, traits = self._trace, self._locks, self._traits
        records, sections = self._records, self._sections
        entries, is_read = trace.entries.take(records), trace.kind[records] == layout.READ
        usable = (
            traits[records] & TOTAL != 0 if total else entries.thread == self._holders[sections]
        )
        usable &= self._scopes[records] >= level
        acquires = usable & (traits[records] & ACQUIRES != 0)
        releases = usable & (traits[records] & RELEASES != 0) & ~is_read

        # The times of each section's first acquire and last release. A read is logged with the time
        # that follows it.
        earliest = np.where((traits[locks.acquires] & ACQUIRES != 0) & (not total), 0, _NEVER)
        latest = np.where((traits[locks.releases] & RELEASES != 0) & (not total), _NEVER, 0)
        earliest[self._crowded], latest[self._crowded] = 0, _NEVER
        np.minimum.at(earliest, sections[acquires], (entries.time - is_read)[acquires])
        np.maximum.at(latest, sections[releases], entries.time[releases])

        # A thread's next fence has the same time as its access.
        is_own = (first.thread == self._holders[before]) & (not total)
        released = first.time < latest[before] + is_own
        released |= anywhere & (earliest < latest)[before]
        if len(rest := np.flatnonzero(~released)):
            fences = trace.time_key(entries.thread, entries.time)[releases]
            released[rest] = np.isin(trace.time_key(first.thread[rest], first.time[rest]), fences)
        acquired = (earliest[after] < second.time) | (anywhere & (earliest < latest)[after])
        scopes = np.minimum(
            self._scopes[locks.releases[before]], self._scopes[locks.acquires[after]]
        )
        return np.asarray(released & acquired & (scopes >= level))
