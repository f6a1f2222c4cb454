"""Decides which pairs race, and classifies each race by the synchronisation that it lacks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from warpstore.checker import layout
from warpstore.checker.layout import Space, Strength
from warpstore.checker.verdicts.locks import Locks
from warpstore.checker.verdicts.loops import Bools, Ints, dense_ranks
from warpstore.checker.verdicts.order import Order, are_volatile
from warpstore.checker.verdicts.trace import (
    ACQUIRES,
    DECIDES,
    OURS,
    RELEASES,
    TOOLKIT,
    WIDE,
    Pairs,
    Trace,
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
        warnings = pairs.take(~ordered & volatile & ~toolkit)
        if len(warnings.place):
            lenient = len(errors.place) > 0 or not self._whole
            yield from self._classify(warnings.take(~self._on_flags(warnings, lenient)), "warning")
        if len(self._locks.acquires):
            yield from self._lockset_warnings(
                pairs.take(
                    ordered & ~np.isin(pairs.place, self._trace.granule(self._locks.words[:-1]))
                )
            )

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
        for adding, kind in _FIXES:
            fixed = remaining & (handoffs | (common >= 0))
            fixed[fixed] = self._order.holds(pairs.take(fixed), adding)
            yield from emit(kind, fixed)
        yield from emit("missing-release", common >= 0)
        yield from emit("missing-lock", holding[0] | holding[1])
        yield from emit("missing-warp-sync", pairs.earlier.thread >> 5 == pairs.later.thread >> 5)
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
        received = self._order.graph_of(with_ours=True).received[signals]
        is_handoff = acquired | received if lenient else acquired & received
        flags = trace.granule(trace.place[signals[is_handoff]])
        # A line that sets flags may also set some that no thread waits for.
        writes = trace.where(layout.WRITE)
        setters = entries.site[writes[np.isin(trace.granule(trace.place[writes]), flags)]]
        by_site = np.isin(pairs.earlier.site, setters) | np.isin(pairs.later.site, setters)
        return np.asarray(np.isin(pairs.place, flags) | by_site)

    def _lockset_warnings(self, pairs: Pairs) -> Iterator[Verdict]:
        """Yield warnings for pairs that are ordered only by the order in which locks were taken."""
        trace, locks, order = self._trace, self._locks, self._order
        common, holding, sure = self._compare_locksets(pairs)
        signals = trace.are(layout.READ, layout.WRITE)
        # Data that is initialised, handed over and then only read under a lock is not guarded by
        # it.
        guarded = np.isin(pairs.place, pairs.place[common >= 0])
        for side, locked in zip((pairs.earlier, pairs.later), holding, strict=True):
            guarded |= (side.kind & 1 != 0) & locked
        unguarded = pairs.take(holding.any(axis=0) & (common < 0) & sure & guarded)
        on_locks = signals & np.isin(trace.place, locks.words)
        yield Verdict(
            "missing-lock", "warning", unguarded.take(~order.holds(unguarded, without=on_locks))
        )
        # A common lock must order the pair without help from other atomics.
        sites = np.append(trace.entries.site[locks.acquires], 0)
        for site in np.unique(sites[common[common >= 0]]):
            others = signals & ~np.isin(trace.place, locks.words[sites == site])
            weak = pairs.take(sites[common] == site)
            if others.any():
                weak = weak.take(~order.holds(weak, without=others))
                for adding, kind in _FIXES:
                    fixed = order.holds(weak, adding, others)
                    yield Verdict(kind, "warning", weak.take(fixed))
                    weak = weak.take(~fixed)
