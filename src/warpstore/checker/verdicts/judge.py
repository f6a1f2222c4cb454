"""Which pairs race, and what each one lacks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from warpstore.checker import layout
from warpstore.checker.layout import Space, Strength
from warpstore.checker.verdicts.locks import Locks
from warpstore.checker.verdicts.loops import Bools, Ints, numbered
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

# The least change that would have put a pair in order names it.
_MENDS = (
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
    def __init__(self, trace: Trace, users_memory: Callable[[Ints], Bools], whole: bool) -> None:
        """`whole` says that the log has every event."""
        self._trace, self._whole = trace, whole
        self._order = Order(trace, users_memory)
        self._locks = Locks(trace)

    def verdicts(self, pairs: Pairs) -> Iterator[Verdict]:
        """A race in an array can show again in the cache's copy, at lines of our headers."""
        found = list(self._all_verdicts(pairs))
        in_arrays = {
            each.severity
            for each in found
            if (each.pairs.place >> layout.SPACE_SHIFT == Space.ARRAY).any()
        }
        for each in found:
            echoes = in_arrays & {"error", each.severity}
            yield each._replace(pairs=self._outside_headers(each.pairs)) if echoes else each

    def _outside_headers(self, pairs: Pairs) -> Pairs:
        traits = self._trace.site_traits
        ours = traits[pairs.earlier.site] & traits[pairs.later.site] & OURS != 0
        return pairs.take(~(ours & self._order.are_managed(pairs)))

    def _all_verdicts(self, pairs: Pairs) -> Iterator[Verdict]:
        ordered, volatile = self._order.holds(pairs), are_volatile(pairs)
        # No user can mend the toolkit's volatile protocols, or its lanes that store one value.
        traits, first, second = self._trace.site_traits, pairs.earlier, pairs.later
        toolkit = traits[first.site] & traits[second.site] & TOOLKIT != 0
        as_one = (first.site == second.site) & (first.thread >> 5 == second.thread >> 5)
        as_one &= (first.time == second.time) & (pairs.place >> layout.SPACE_SHIFT == Space.SHARED)
        errors = pairs.take(~ordered & ~volatile & ~(toolkit & as_one))
        yield from self._name(errors, "error", handoffs=True)
        warnings = pairs.take(~ordered & volatile & ~toolkit)
        if len(warnings.place):
            lenient = len(errors.place) > 0 or not self._whole
            yield from self._name(warnings.take(~self._on_flags(warnings, lenient)), "warning")
        if len(self._locks.takes):
            yield from self._ordered_by_luck(
                pairs.take(
                    ordered & ~np.isin(pairs.place, self._trace.granule(self._locks.words[:-1]))
                )
            )

    def _locking(self, pairs: Pairs) -> tuple[Ints, Bools, Bools]:
        """The later side's section of a lock that both hold, or -1; whether each side holds any
        lock; and whether that is all that they hold."""
        locks = self._locks
        first, second = locks.held(pairs.earlier), locks.held(pairs.later)
        matches = (locks.words[first][:, :, None] == locks.words[second][:, None, :]).any(axis=1)
        common = np.where(matches, second, -1).max(axis=1)
        unsure = locks.may_hold_more(pairs.earlier, first) | locks.may_hold_more(
            pairs.later, second
        )
        return common, np.stack([first[:, 0], second[:, 0]]) >= 0, ~unsure

    def _name(self, pairs: Pairs, severity: str, *, handoffs: bool = False) -> Iterator[Verdict]:
        if not len(pairs.place):
            return
        common, holding, _ = self._locking(pairs)
        left = np.ones(len(common), np.bool_)

        def give(kind: str, chosen: Bools) -> Iterator[Verdict]:
            if (chosen := chosen & left).any():
                left[chosen] = False
                yield Verdict(kind, severity, pairs.take(chosen))

        weaker = np.minimum(pairs.earlier.kind, pairs.later.kind) >> 1
        yield from give("narrow-scope", weaker == Strength.BLOCK_ATOMIC)
        for adding, kind in _MENDS:
            mended = left & (handoffs | (common >= 0))
            mended[mended] = self._order.holds(pairs.take(mended), adding)
            yield from give(kind, mended)
        yield from give("missing-release", common >= 0)
        yield from give("missing-lock", holding[0] | holding[1])
        yield from give("missing-warp-sync", pairs.earlier.thread >> 5 == pairs.later.thread >> 5)
        yield from give("unsynchronized", left)

    def _on_flags(self, pairs: Pairs, lenient: bool) -> Bools:
        """A flag is written after a release, and a read of it is tested and then acquired.

        Where an error already tells of a broken handoff, half of one will do.
        """
        trace, entries = self._trace, self._trace.entries
        signals = trace.where(layout.READ, layout.WRITE)
        signals = signals[trace.traits[signals] & DECIDES != 0]
        blocks, count = numbered(entries.block)
        fences, last_fence = trace.where(layout.FENCE), np.full(count, -1)
        fences = fences[trace.traits[fences] & ACQUIRES != 0]
        np.maximum.at(last_fence, blocks[fences], fences)
        acquired = (trace.traits[signals] & ACQUIRES != 0) | (last_fence[blocks[signals]] > signals)
        received = self._order.graph_of(with_ours=True).received[signals]
        handed = acquired | received if lenient else acquired & received
        flags = trace.granule(trace.place[signals[handed]])
        # A line that raises flags also raises some that nobody waits for.
        writes = trace.where(layout.WRITE)
        raising = entries.site[writes[np.isin(trace.granule(trace.place[writes]), flags)]]
        by_site = np.isin(pairs.earlier.site, raising) | np.isin(pairs.later.site, raising)
        return np.asarray(np.isin(pairs.place, flags) | by_site)

    def _ordered_by_luck(self, pairs: Pairs) -> Iterator[Verdict]:
        """Another run could take the locks in another order."""
        trace, locks, order = self._trace, self._locks, self._order
        common, holding, sure = self._locking(pairs)
        signals = trace.are(layout.READ, layout.WRITE)
        # What is filled in and then handed over, to be read under a lock, is not guarded by it.
        guarded = np.isin(pairs.place, pairs.place[common >= 0])
        for side, locked in zip((pairs.earlier, pairs.later), holding, strict=True):
            guarded |= (side.kind & 1 != 0) & locked
        unguarded = pairs.take(holding.any(axis=0) & (common < 0) & sure & guarded)
        on_locks = signals & np.isin(trace.place, locks.words)
        yield Verdict(
            "missing-lock", "warning", unguarded.take(~order.holds(unguarded, without=on_locks))
        )
        # A lock must do its work alone.
        sites = np.append(trace.entries.site[locks.takes], 0)
        for site in np.unique(sites[common[common >= 0]]):
            others = signals & ~np.isin(trace.place, locks.words[sites == site])
            weak = pairs.take(sites[common] == site)
            if others.any():
                weak = weak.take(~order.holds(weak, without=others))
                for adding, kind in _MENDS:
                    mended = order.holds(weak, adding, others)
                    yield Verdict(kind, "warning", weak.take(mended))
                    weak = weak.take(~mended)
