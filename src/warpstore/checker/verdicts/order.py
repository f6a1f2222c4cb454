"""Whether pairs are in order, as the kernel ran or as it would have with other synchronisation."""

from collections.abc import Callable

import numpy as np

from warpstore.checker import layout
from warpstore.checker.layout import Space, Strength
from warpstore.checker.verdicts import happens_before
from warpstore.checker.verdicts.loops import Bools, Ints, first_from, numbered
from warpstore.checker.verdicts.reachability import reaches
from warpstore.checker.verdicts.trace import (
    ACQUIRES,
    DECIDES,
    OURS,
    RELEASES,
    Entries,
    Pairs,
    Trace,
)


def are_volatile(pairs: Pairs) -> Bools:
    """Both are strong, and one is no more than volatile."""
    return np.asarray(np.minimum(pairs.earlier.kind, pairs.later.kind) >> 1 == Strength.VOLATILE)


def _events(trace: Trace) -> happens_before.Events:
    entries = trace.entries
    distinct, threads = np.unique(entries.thread, return_inverse=True)
    warps = numbered(distinct >> 5)[0][threads]
    blocks, count = numbered(distinct >> trace.packing.block_shift - trace.packing.thread_shift)
    places, blocks = numbered(trace.place)[0], blocks[threads]
    if trace.are(layout.TEAM).any():
        threads = warps << 5 | entries.thread & 31
    columns = {
        # These two carry another thread's entry.
        "kind": np.where(trace.are(layout.HELD, layout.STRAGGLER), 0, trace.kind),
        "traits": trace.traits,
        "left_early": trace.left_early(entries),
        "thread": threads,
        "block": blocks,
        "warp": count + warps,
        "place": places,
        "place_in_block": numbered(places << 32 | blocks)[0],
        "place_in_thread": numbered(places << 32 | threads)[0],
        "detail": trace.detail,
        "block_floor": trace.block_floor,
        "warp_floor": trace.warp_floor,
    }
    events = np.zeros(1 + len(trace), happens_before.EVENT)
    for name, column in columns.items():
        events[name][1:] = column
    return events


class Order:
    def __init__(self, trace: Trace, users_memory: Callable[[Ints], Bools]) -> None:
        self._trace = trace
        self._users_memory = users_memory
        self._events = _events(trace)
        self._as_run: dict[bool, happens_before.Graph] = {}

    def holds(self, pairs: Pairs, adding: int = 0, without: Bools | None = None) -> Bools:
        """`adding` gives traits to every atomic and fence, and `without` leaves records out.

        Our headers' atomics order the memory that they manage, but none of the user's: whether
        two threads meet in the page cache is luck. An atomic on an array's element is the user's.
        """
        managed = self.are_managed(pairs)
        found = np.zeros(len(managed), np.bool_)
        for with_ours in (False, True):
            if (chosen := (managed == with_ours) & (pairs.record >= 0)).any():
                built = self.graph_of(with_ours, adding, without)
                found[chosen] = self._search(built, pairs.take(chosen))
        return found

    def are_managed(self, pairs: Pairs) -> Bools:
        """Whether each is in memory that our headers manage."""
        ours = self._trace.site_traits & OURS != 0
        managed: Bools = ours[pairs.earlier.site] | ours[pairs.later.site]
        managed &= pairs.place >> layout.SPACE_SHIFT == Space.GLOBAL
        managed[managed] = ~self._users_memory(pairs.place[managed])
        return managed

    def graph_of(
        self, with_ours: bool, adding: int = 0, without: Bools | None = None
    ) -> happens_before.Graph:
        as_run = not adding and without is None
        if as_run and with_ours in self._as_run:
            return self._as_run[with_ours]
        traits, events = self._trace.traits, self._events.copy()
        orders = self._trace.are(layout.READ, layout.WRITE, layout.FENCE)
        on_elements = self._trace.place >> layout.SPACE_SHIFT == Space.ARRAY
        absent = orders & (traits & OURS != 0) & ~on_elements & (not with_ours)
        added = adding * orders
        if adding & RELEASES:
            # With neither side fenced, only a read that is acted on makes a handoff.
            added &= ~(ACQUIRES * (traits & DECIDES == 0))
        events["kind"][1:][absent if without is None else absent | without] = 0
        events["traits"][1:] |= added
        built = happens_before.build(events)
        if as_run:
            self._as_run[with_ours] = built
        return built

    def _search(self, built: happens_before.Graph, pairs: Pairs) -> Bools:
        """An access enters the graph where its thread, warp or block next hands it on."""
        targets = built.known[pairs.record].astype(np.int64)
        found = np.zeros(len(targets), np.bool_)
        volatile = are_volatile(pairs)
        ways = self._by_thread, self._by_block, self._by_warp, self._by_observation
        for way in ways:
            # That a volatile read saw a volatile write is what the warning is about.
            left = np.flatnonzero(~found & ~(volatile & (way == self._by_observation)))
            if len(left):
                sources = way(built, pairs.earlier.take(left))
                hopeful = (sources > 0) & (sources <= targets[left])
                left = left[hopeful]
                found[left] = reaches(built.edges, sources[hopeful], targets[left])
        return found

    def _next(self, keys: Ints, nodes: happens_before.Nodes, wanted: Ints, shift: int) -> Ints:
        order = np.argsort(keys, kind="stable")
        return np.append(nodes[order], 0)[first_from(keys[order], wanted, shift)].astype(np.int64)

    def _by_thread(self, built: happens_before.Graph, earlier: Entries) -> Ints:
        trace, entries = self._trace, self._trace.entries
        alone = np.flatnonzero((built.of_thread > 0) & (trace.kind != layout.TEAM))
        teams = trace.where(layout.TEAM)
        members, lanes = np.nonzero(trace.detail[teams, None] >> np.arange(32) & 1)
        teams = teams[members]
        keys = np.concatenate(
            [
                trace.moment(entries.thread[alone], entries.time[alone]),
                trace.moment(entries.thread[teams] & ~31 | lanes, entries.time[teams] - 1),
            ]
        )
        nodes = built.of_thread[np.concatenate([alone, teams])]
        wanted = trace.moment(earlier.thread, earlier.time)
        return self._next(keys, nodes, wanted, trace.packing.time_bits)

    def _by_block(self, built: happens_before.Graph, earlier: Entries) -> Ints:
        trace, cuts = self._trace, np.flatnonzero(built.of_block)
        keys = trace.moment(trace.entries.block[cuts], trace.block_floor[cuts] - 1)
        wanted = trace.moment(earlier.block, earlier.time)
        nodes = self._next(keys, built.of_block[cuts], wanted, trace.packing.time_bits)
        return np.where(trace.left_early(earlier), 0, nodes)

    def _by_warp(self, built: happens_before.Graph, earlier: Entries) -> Ints:
        """A floor that is the block's comes from a barrier, which `_by_block` answers for."""
        trace = self._trace
        cuts = np.flatnonzero((built.of_warp > 0) & (trace.warp_floor > trace.block_floor))
        keys = trace.moment(trace.entries.thread[cuts] >> 5, trace.warp_floor[cuts] - 1)
        wanted = trace.moment(earlier.thread >> 5, earlier.time)
        return self._next(keys, built.of_warp[cuts], wanted, trace.packing.time_bits)

    def _by_observation(self, built: happens_before.Graph, earlier: Entries) -> Ints:
        """A write comes before whatever follows a read that saw it."""
        trace, writes = self._trace, np.flatnonzero(built.of_write)
        bits = trace.packing.thread_shift - layout.SITE_SHIFT
        keys, wanted = (
            trace.moment(each.thread, each.time) << bits | each.site
            for each in (trace.entries.take(writes), earlier)
        )
        return self._next(keys, built.of_write[writes], wanted, 0)
