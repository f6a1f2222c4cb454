"""Decides which pairs race, and classifies each race by the synchronisation that it lacks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from warpstore.checker import layout
from warpstore.checker.analysis.sites import Role
from warpstore.checker.layout import Space, Strength
from warpstore.checker.verdicts.completion import skip_waits
from warpstore.checker.verdicts.lock_fences import LockFences
from warpstore.checker.verdicts.locks import Locks
from warpstore.checker.verdicts.loops import Bools, Ints, dense_ranks
from warpstore.checker.verdicts.order import Memory, Order, are_volatile
from warpstore.checker.verdicts.proxies import are_stale, lack_proxy_fence
from warpstore.checker.verdicts.trace import (
    ACQUIRES,
    DECIDES,
    OURS,
    RELEASES,
    TOOLKIT,
    WIDE,
    Pairs,
    Trace,
    scope_of,
)

# A race's kind is the smallest change that would have ordered the pair.
_FIXES = (
    (WIDE, "narrow-scope"),
    (RELEASES, "missing-release"),
    (ACQUIRES, "missing-acquire"),
    (WIDE | ACQUIRES, "missing-acquire"),
    (WIDE | RELEASES | ACQUIRES, "missing-release"),
)


class Verdict(NamedTuple):
    kind: str
    severity: str
    pairs: Pairs


class Judge:
    def __init__(self, trace: Trace, is_user_memory: Callable[[Ints], Bools], whole: bool) -> None:
        """Prepare to judge a trace. `whole` says that the log lost no event."""
        self._trace, self._whole = trace, whole
        self._order = Order(trace, is_user_memory)
        self._locks = Locks(trace)
        self._fences: dict[tuple[Memory, int], LockFences] = {}

    def verdicts(self, pairs: Pairs) -> Iterator[Verdict]:
        """Yield the races among `pairs`, grouped by kind and severity.

        A race in an array can recur in the cache's copy, inside warpstore's headers. Those
        duplicates are dropped.
        """
        found = list(self._all_verdicts(pairs))
        in_arrays = {
            each.severity
            for each in found
            if (each.pairs.place >> layout.SPACE_SHIFT == Space.ARRAY).any()
        }
        for each in found:
            duplicates = in_arrays & {"error", each.severity}
            yield each._replace(pairs=self._outside_headers(each.pairs)) if duplicates else each

    def _outside_headers(self, pairs: Pairs) -> Pairs:
        traits = self._trace.site_traits
        ours = traits[pairs.earlier.site] & traits[pairs.later.site] & OURS != 0
        return pairs.take(~(ours & self._order.are_managed(pairs)))

    def _all_verdicts(self, pairs: Pairs) -> Iterator[Verdict]:
        if self._trace.packing.rank_bits:
            pairs = pairs.take(~self._are_morally_strong(pairs))
        ordered, volatile = self._order.holds(pairs), are_volatile(pairs)
        # Users cannot fix the toolkit's volatile protocols, or its lanes that store the same value.
        traits, first, second = self._trace.site_traits, pairs.earlier, pairs.later
        toolkit = traits[first.site] & traits[second.site] & TOOLKIT != 0
        same_store = (first.site == second.site) & (first.thread >> 5 == second.thread >> 5)
        same_store &= (first.time == second.time) & (
            pairs.place >> layout.SPACE_SHIFT == Space.SHARED
        )
        errors = pairs.take(~ordered & ~volatile & ~(toolkit & same_store))
        yield from self._classify(errors, "error", handoffs=True)
        yield Verdict("stale-read", "error", pairs.take(ordered & are_stale(self._trace, pairs)))
        if self._trace.plan.queues:
            some = pairs.take(ordered)
            unfenced = lack_proxy_fence(self._trace, self._order, some)
            yield Verdict("missing-proxy-fence", "error", some.take(unfenced))
        warnings = pairs.take(~ordered & volatile & ~toolkit)
        if len(warnings.place):
            lenient = len(errors.place) > 0 or not self._whole
            yield from self._classify(warnings.take(~self._on_flags(warnings, lenient)), "warning")
        if len(self._locks.acquires):
            data = ~np.isin(pairs.place, self._trace.granule(self._locks.words[:-1]))
            yield self._unguarded(pairs.take(ordered & data))
            data &= ~(toolkit & volatile)
            yield from self._unfenced(pairs.take(ordered & data), swapped=False)
            # A pair that is not ordered has been counted, but may lack more the other way round.
            yield from self._unfenced(
                pairs._replace(counts=pairs.counts * ordered).take(data), swapped=True
            )

    def _are_morally_strong(self, pairs: Pairs) -> Bools:
        """Return whether each pair is of atomics that cover each other, as in one cluster.

        A certain race is one example of many, so it is never taken for such a pair.
        """
        found = pairs.record >= 0
        needed = self._trace.scope_between(pairs.earlier, pairs.later)
        for side in (pairs.earlier, pairs.later):
            found &= side.kind >> 1 >= Strength.BLOCK_ATOMIC
            found &= scope_of(self._trace.site_traits[side.site]) >= needed
        return found

    def _compare_locksets(self, pairs: Pairs) -> tuple[Ints, Bools, Bools]:
        """Compare the locksets of each pair.

        Return the later access's section of a common lock, or -1; whether each side holds any lock;
        and whether both locksets are complete.
        """
        locks = self._locks
        first, second = locks.held(pairs.earlier), locks.held(pairs.later)
        matches = (locks.words[first][:, :, None] == locks.words[second][:, None, :]).any(axis=1)
        common = np.where(matches, second, -1).max(axis=1)
        unsure = locks.may_hold_more(pairs.earlier, first) | locks.may_hold_more(
            pairs.later, second
        )
        return common, np.stack([first[:, 0], second[:, 0]]) >= 0, ~unsure

    def _classify(
        self, pairs: Pairs, severity: str, *, handoffs: bool = False
    ) -> Iterator[Verdict]:
        if not len(pairs.place):
            return
        common, holding, _ = self._compare_locksets(pairs)
        remaining = np.ones(len(common), np.bool_)

        def emit(kind: str, chosen: Bools) -> Iterator[Verdict]:
            if (chosen := chosen & remaining).any():
                remaining[chosen] = False
                yield Verdict(kind, severity, pairs.take(chosen))

        weaker = np.minimum(pairs.earlier.kind, pairs.later.kind) >> 1
        yield from emit("narrow-scope", weaker == Strength.BLOCK_ATOMIC)
        issued = self._trace.are_async(pairs.earlier)
        issued[issued] = self._order.holds_from_issue(pairs.take(issued))
        yield from emit("missing-async-wait", issued)
        for adding, kind in _FIXES:
            fixed = remaining & (handoffs | (common >= 0))
            fixed[fixed] = self._order.holds(pairs.take(fixed), adding)
            yield from emit(kind, fixed)
        yield from emit("missing-release", common >= 0)
        yield from emit("missing-lock", holding[0] | holding[1])
        yield from emit("missing-async-wait", skip_waits(self._trace, pairs))
        # Arrivals race when their mbarrier expects too few, which no __syncwarp mends.
        arrivals = self._trace.plan.program.sites_with(Role.ARRIVE, Role.SIGNAL)
        miscounted = np.isin(pairs.earlier.site, arrivals) & np.isin(pairs.later.site, arrivals)
        in_warp = pairs.earlier.thread >> 5 == pairs.later.thread >> 5
        yield from emit("missing-warp-sync", in_warp & ~miscounted)
        yield from emit("unsynchronized", remaining)

    def _on_flags(self, pairs: Pairs, lenient: bool) -> Bools:
        """Return whether each pair is on a flag, which is exempt from the volatile warning.

        A flag is written after a release, and a read of it is tested and then acquired. With
        `lenient`, as when an error already reports a broken handoff, either half is enough.
        """
        trace, entries = self._trace, self._trace.entries
        signals = trace.where(layout.READ, layout.WRITE)
        signals = signals[trace.traits[signals] & DECIDES != 0]
        blocks, count = dense_ranks(entries.block)
        fences, last_fence = trace.where(layout.FENCE), np.full(count, -1)
        fences = fences[trace.traits[fences] & ACQUIRES != 0]
        np.maximum.at(last_fence, blocks[fences], fences)
        acquired = (trace.traits[signals] & ACQUIRES != 0) | (last_fence[blocks[signals]] > signals)
        received = self._order.graph_of(Memory(managed=True)).received[signals]
        is_handoff = acquired | received if lenient else acquired & received
        flags = trace.granule(trace.place[signals[is_handoff]])
        # A line that sets flags may also set some that no thread waits for.
        writes = trace.where(layout.WRITE)
        setters = entries.site[writes[np.isin(trace.granule(trace.place[writes]), flags)]]
        by_site = np.isin(pairs.earlier.site, setters) | np.isin(pairs.later.site, setters)
        return np.asarray(np.isin(pairs.place, flags) | by_site)

    def _on_locks(self) -> Bools:
        """Return a mask of the records that read or write a lock."""
        signals = self._trace.are(layout.READ, layout.WRITE)
        return signals & np.isin(self._trace.place, self._locks.words)

    def _unguarded(self, pairs: Pairs) -> Verdict:
        """Return a warning for the pairs that are ordered only by locks that they do not share."""
        common, holding, sure = self._compare_locksets(pairs)
        # Data that is initialised, handed over and then only read under a lock is not guarded by
        # it.
        guarded = np.isin(pairs.place, pairs.place[common >= 0])
        for side, locked in zip((pairs.earlier, pairs.later), holding, strict=True):
            guarded |= (side.kind & 1 != 0) & locked
        unguarded = pairs.take(holding.any(axis=0) & (common < 0) & sure & guarded)
        ordered = self._order.holds(unguarded, without=self._on_locks())
        return Verdict("missing-lock", "warning", unguarded.take(~ordered))

    def _unfenced(self, pairs: Pairs, *, swapped: bool) -> Iterator[Verdict]:
        """Yield the pairs whose common lock lacks a fence, in the run's order or in the other.

        Locks can be taken in any order, so that is an error, unless something else orders the pair.
        """
        order = self._order
        shares, ordered = self._locks_would_order(pairs, 0, swapped)
        pairs = pairs.take(shares & ~ordered)
        if swapped:
            # A read that waits for a signal from after the write cannot come first.
            waits = pairs.later.kind & 1 == 0
            waits[waits] = order.holds(pairs.take(waits), _FIXES[-1][0], self._on_locks())
            pairs = pairs.take(~waits)
        if not len(pairs.place):
            return
        volatile = are_volatile(pairs)
        mild = volatile | order.holds(pairs, without=self._on_locks())
        remaining = ~(volatile & self._on_flags(pairs, lenient=False))
        for adding, kind in _FIXES:
            fixed = self._locks_would_order(pairs, adding, swapped)[1] | (adding == _FIXES[-1][0])
            yield Verdict(kind, "error", pairs.take(remaining & fixed & ~mild))
            yield Verdict(kind, "warning", pairs.take(remaining & fixed & mild))
            remaining &= ~fixed

    def _locks_would_order(self, pairs: Pairs, adding: int, swapped: bool) -> tuple[Bools, Bools]:
        """Return whether each pair shares a lock, and whether a lock alone would order it."""
        shares, ordered = np.zeros((2, len(pairs.place)), np.bool_)
        for memory, chosen in self._order.by_memory(pairs):
            if not (fences := self._fences.get((memory, adding))):
                traits, ignored = self._order.traits_with(adding), self._order.ignored_in(memory)
                fences = LockFences(self._trace, self._locks, traits, ignored)
                self._fences[memory, adding] = fences
            first, second = pairs.earlier.take(chosen), pairs.later.take(chosen)
            # An item that the lock hands over may be written and read outside the fences.
            handed_over = (second.kind & 1 == 0) & swapped
            sides = (second, first) if swapped else (first, second)
            shares[chosen], ordered[chosen] = fences.would_order(*sides, handed_over)
        return shares, ordered
