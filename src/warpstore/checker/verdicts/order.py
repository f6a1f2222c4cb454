"""Happens-before queries, for the run as it was or with its synchronisation changed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from warpstore.checker import layout
from warpstore.checker.layout import Queue, Space, Strength
from warpstore.checker.verdicts import happens_before
from warpstore.checker.verdicts.completion import completing_waits, stand_ins
from warpstore.checker.verdicts.loops import Bools, Ints, dense_ranks, lower_bound
from warpstore.checker.verdicts.overlaps import clobbering_writes, scalar_sizes
from warpstore.checker.verdicts.reachability import reaches
from warpstore.checker.verdicts.trace import (
    ACQUIRES,
    BLOCK,
    CLUSTER,
    DECIDES,
    DEVICE,
    OURS,
    RELEASES,
    SHARED_ONLY,
    UNCOUNTED,
    Entries,
    Pairs,
    Trace,
    scope_of,
)

_NOT_SHARED = -1


class Memory(NamedTuple):
    """A class of memory, for all of which the same atomics and fences count."""

    managed: bool  # by warpstore's headers
    # In a kernel with `sync_restrict` fences, the rank in its cluster of a shared memory's block.
    owner: int = _NOT_SHARED


def are_volatile(pairs: Pairs) -> Bools:
    """Return whether each pair is a volatile access with a volatile or an atomic one."""
    return np.asarray(np.minimum(pairs.earlier.kind, pairs.later.kind) >> 1 == Strength.VOLATILE)


def _events(trace: Trace) -> happens_before.Events:
    entries = trace.entries
    distinct, threads = np.unique(entries.thread, return_inverse=True)
    warps = dense_ranks(distinct >> 5)[0][threads]
    blocks, count = dense_ranks(distinct >> trace.packing.block_shift - trace.packing.thread_shift)
    places, blocks = dense_ranks(trace.place)[0], blocks[threads]
    clusters, sizes = dense_ranks(entries.block >> trace.packing.rank_bits)[0], scalar_sizes(trace)
    if trace.are(layout.TEAM).any():
        threads = warps << 5 | entries.thread & 31
    at_barriers = trace.are(layout.ARRIVE, layout.DEPART, layout.SIGNAL)
    phases = dense_ranks((places << 32 | trace.detail) * at_barriers)[0]
    in_cluster = CLUSTER if trace.packing.rank_bits else BLOCK
    columns = {
        # These two kinds hold another thread's entry, so they are not events.
        "kind": np.where(trace.are(layout.CELL_ENTRY, layout.EARLY_EXIT), 0, trace.kind),
        "traits": trace.traits,
        "exited_early": trace.exited_early(entries),
        "thread": threads,
        "block": blocks,
        "warp": count + warps,
        "cluster": clusters,
        "size": sizes,
        "clobbered_by": clobbering_writes(trace, sizes) + 1,
        "place": places,
        "place_in_cluster": dense_ranks(places << 32 | clusters)[0],
        "place_in_block": dense_ranks(places << 32 | blocks)[0],
        "place_in_thread": dense_ranks(places << 32 | threads)[0],
        "phase": phases,
        "phase_in_block": dense_ranks(phases << 32 | blocks * at_barriers)[0],
        "widest": np.where(entries.site, in_cluster, DEVICE),
        "in_order": trace.site_queues[entries.site] == Queue.COPIES,
        "detail": trace.detail,
        "block_floor": trace.block_floor,
        "warp_floor": trace.warp_floor,
    }
    events = np.zeros(1 + len(trace), happens_before.EVENT)
    for name, column in columns.items():
        events[name][1:] = column
    return events


class Order:
    def __init__(self, trace: Trace, is_user_memory: Callable[[Ints], Bools]) -> None:
        self._trace = trace
        self._is_user_memory = is_user_memory
        self._events = _events(trace)
        self._as_run: dict[Memory, happens_before.Graph] = {}

    def holds(self, pairs: Pairs, adding: int = 0, without: Bools | None = None) -> Bools:
        """Return whether happens-before orders each pair.

        `adding` gives traits to every atomic and fence, and `without` masks out records.
        """
        found = np.zeros(len(pairs.place), np.bool_)
        for memory, chosen in self.by_memory(pairs):
            graph = self.graph_of(memory, adding, without)
            is_async = self._trace.are_async(pairs.earlier)
            for part, search in ((~is_async, self._search), (is_async, self._search_completion)):
                if (part := part & chosen).any():
                    found[part] = search(graph, pairs.take(part))
        return found

    def holds_from_issue(self, pairs: Pairs) -> Bools:
        """Return whether the issue of each pair's earlier access happens before the later one."""
        found = np.zeros(len(pairs.place), np.bool_)
        for memory, chosen in self.by_memory(pairs):
            graph = self.graph_of(memory)
            for issues in stand_ins(self._trace, pairs.earlier):
                part = chosen & ~found & (issues.site > 0)
                found[part] = self._search(graph, pairs._replace(earlier=issues).take(part))
        return found

    def by_memory(self, pairs: Pairs) -> Iterator[tuple[Memory, Bools]]:
        """Yield each class of memory with a mask of its pairs. Certain races are in none."""
        managed, owners = self.are_managed(pairs), np.full(len(pairs.place), _NOT_SHARED)
        if (self._trace.site_traits & SHARED_ONLY).any():
            shared = pairs.place >> layout.SPACE_SHIFT == Space.SHARED
            owners[shared] = self._rank(pairs.place[shared] >> layout.BLOCK_PLACE_SHIFT)
        for owner in np.flatnonzero(np.bincount(owners - _NOT_SHARED)) + _NOT_SHARED:
            for is_managed in (False, True):
                chosen = (owners == owner) & (managed == is_managed) & (pairs.record >= 0)
                if chosen.any():
                    yield Memory(is_managed, int(owner)), chosen

    def ignored_in(self, memory: Memory) -> Bools:
        """Return a mask of the atomics and fences that do not order a class of memory.

        The atomics in warpstore's headers order the memory that those manage, but not the user's,
        since two threads synchronise in the page cache only by chance. An atomic on an array's
        element counts as the user's.

        A `sync_restrict` acquire orders the shared memory of its cluster, and a release only that
        of its own block.
        """
        trace, traits = self._trace, self._trace.traits
        on_elements = trace.place >> layout.SPACE_SHIFT == Space.ARRAY
        ours = (traits & OURS != 0) & ~on_elements & (not memory.managed)
        elsewhere = (traits & RELEASES != 0) & (self._rank(trace.entries.block) != memory.owner)
        restricted = (traits & SHARED_ONLY != 0) & (elsewhere | (memory.owner == _NOT_SHARED))
        return np.asarray(trace.are(layout.READ, layout.WRITE, layout.FENCE) & (ours | restricted))

    def traits_with(self, adding: int) -> Ints:
        """Return each record's traits, after giving `adding` to every atomic and fence."""
        traits = self._trace.traits
        kinds = layout.READ, layout.WRITE, layout.FENCE, layout.ARRIVE, layout.DEPART
        added = adding * self._trace.are(*kinds)
        if adding & RELEASES:
            # With no fence on either side, only a read whose result is tested counts as a handoff.
            added &= ~(ACQUIRES * (traits & DECIDES == 0))
        return np.asarray(traits | added)

    def are_managed(self, pairs: Pairs) -> Bools:
        """Return whether each pair is in memory that warpstore's headers manage."""
        ours = self._trace.site_traits & OURS != 0
        managed: Bools = ours[pairs.earlier.site] | ours[pairs.later.site]
        managed &= pairs.place >> layout.SPACE_SHIFT == Space.GLOBAL
        managed[managed] = ~self._is_user_memory(pairs.place[managed])
        return managed

    def graph_of(
        self, memory: Memory, adding: int = 0, without: Bools | None = None
    ) -> happens_before.Graph:
        """Return the graph that orders a class of memory."""
        as_run = not adding and without is None
        if as_run and memory in self._as_run:
            return self._as_run[memory]
        events, absent = self._events.copy(), self.ignored_in(memory)
        events["kind"][1:][absent if without is None else absent | without] = 0
        events["traits"][1:] = traits = self.traits_with(adding)
        # Where each cluster is one block, its level would only repeat the block's.
        unused = 0 if self._trace.packing.rank_bits else 1 << CLUSTER
        events["levels"][1:] = (2 << scope_of(traits)) - 1 & ~unused
        graph = happens_before.build(events)
        if as_run:
            self._as_run[memory] = graph
        return graph

    def _rank(self, blocks: Ints) -> Ints:
        return blocks & (1 << self._trace.packing.rank_bits) - 1

    def _search(self, graph: happens_before.Graph, pairs: Pairs) -> Bools:
        """Query the graph. An access enters it at its thread's, warp's or block's next release."""
        targets = graph.known[pairs.record].astype(np.int64)
        earlier, later = pairs.earlier, pairs.later
        found: Bools = (earlier.thread == later.thread) & (earlier.time <= later.time)
        volatile = are_volatile(pairs)
        routes = self._by_thread, self._by_block, self._by_warp, self._by_observation
        for route in routes:
            # A volatile read seeing a volatile write is what the warning reports, so it orders
            # nothing.
            remaining = np.flatnonzero(~found & ~(volatile & (route == self._by_observation)))
            if len(remaining):
                sources = route(graph, pairs.earlier.take(remaining))
                possible = (sources > 0) & (sources <= targets[remaining])
                remaining = remaining[possible]
                found[remaining] = reaches(graph.edges, sources[possible], targets[remaining])
        return found

    def _search_completion(self, graph: happens_before.Graph, pairs: Pairs) -> Bools:
        """Query the graph for asynchronous accesses, which enter it at a wait or with a phase."""
        trace, found = self._trace, self._search_signals(graph, pairs)
        for issues in stand_ins(trace, pairs.earlier):
            if not len(chosen := np.flatnonzero(~found & (issues.site > 0))):
                continue
            waits = completing_waits(trace, issues.take(chosen))
            waited = (waits >= 0) & (waits < pairs.record[chosen])
            chosen, ends = chosen[waited], trace.entries.take(waits[waited])
            found[chosen] = self._search(graph, pairs.take(chosen)._replace(earlier=ends))
        return found

    def _search_signals(self, graph: happens_before.Graph, pairs: Pairs) -> Bools:
        trace, earlier = self._trace, pairs.earlier
        records, found = trace.where(layout.SIGNAL), np.zeros(len(pairs.place), np.bool_)
        signals = trace.entries.take(records)
        keys, wanted = (
            trace.time_key(each.thread * len(Queue) + trace.site_queues[each.site], each.time)
            for each in (signals, earlier)
        )
        order = np.argsort(keys, kind="stable")
        at = lower_bound(keys[order], wanted, trace.packing.time_bits)
        chosen = np.flatnonzero(at >= 0)
        signal = records[order[at[chosen]]]
        sources, targets = (
            each.astype(np.int64)
            for each in (graph.of_write[signal], graph.known[pairs.record[chosen]])
        )
        possible = sources <= targets
        possible[possible] = reaches(graph.edges, sources[possible], targets[possible])
        attached = pairs.take(chosen)._replace(earlier=trace.entries.take(signal))
        counted = (trace.traits[signal] & UNCOUNTED == 0) | self._search(graph, attached)
        found[chosen] = possible & counted
        return found

    def _next(self, keys: Ints, nodes: happens_before.Nodes, wanted: Ints, shift: int) -> Ints:
        order = np.argsort(keys, kind="stable")
        return np.append(nodes[order], 0)[lower_bound(keys[order], wanted, shift)].astype(np.int64)

    def _by_thread(self, graph: happens_before.Graph, earlier: Entries) -> Ints:
        trace, entries = self._trace, self._trace.entries
        alone = np.flatnonzero((graph.of_thread > 0) & (trace.kind != layout.TEAM))
        teams = trace.where(layout.TEAM)
        members, lanes = np.nonzero(trace.detail[teams, None] >> np.arange(32) & 1)
        teams = teams[members]
        keys = np.concatenate(
            [
                trace.time_key(entries.thread[alone], entries.time[alone]),
                trace.time_key(entries.thread[teams] & ~31 | lanes, entries.time[teams] - 1),
            ]
        )
        nodes = graph.of_thread[np.concatenate([alone, teams])]
        wanted = trace.time_key(earlier.thread, earlier.time)
        return self._next(keys, nodes, wanted, trace.packing.time_bits)

    def _by_block(self, graph: happens_before.Graph, earlier: Entries) -> Ints:
        trace, cuts = self._trace, np.flatnonzero(graph.of_block)
        keys = trace.time_key(trace.entries.block[cuts], trace.block_floor[cuts] - 1)
        wanted = trace.time_key(earlier.block, earlier.time)
        nodes = self._next(keys, graph.of_block[cuts], wanted, trace.packing.time_bits)
        return np.where(trace.exited_early(earlier), 0, nodes)

    def _by_warp(self, graph: happens_before.Graph, earlier: Entries) -> Ints:
        """Return the warp's next nodes. A floor equal to the block's is left to `_by_block`."""
        trace = self._trace
        cuts = np.flatnonzero((graph.of_warp > 0) & (trace.warp_floor > trace.block_floor))
        keys = trace.time_key(trace.entries.thread[cuts] >> 5, trace.warp_floor[cuts] - 1)
        wanted = trace.time_key(earlier.thread >> 5, earlier.time)
        return self._next(keys, graph.of_warp[cuts], wanted, trace.packing.time_bits)

    def _by_observation(self, graph: happens_before.Graph, earlier: Entries) -> Ints:
        """Return the writes' own nodes: a write happens before whatever follows a read of it."""
        trace, writes = self._trace, self._trace.where(layout.WRITE)
        bits = trace.packing.thread_shift - layout.SITE_SHIFT
        keys, wanted = (
            trace.time_key(each.thread, each.time) << bits | each.site
            for each in (trace.entries.take(writes), earlier)
        )
        return self._next(keys, graph.of_write[writes], wanted, 0)
