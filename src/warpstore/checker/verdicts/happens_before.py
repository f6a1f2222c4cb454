"""The happens-before graph, built in one pass over the log.

A node represents a set of accesses: its own, and those of its one or two predecessors. Node 0 is
the empty set. Nodes are numbered in log order, so every edge leads to a higher number.

Each thread has a row of nodes, much like a set of vector clocks. KNOWN is what happens before its
next access. SENT is what its fences have prepared for its next write to release. RECEIVED is what
its reads have picked up for its next fence to acquire. Both exist at block scope and at a wider
one, and separately for sequentially consistent fences: such a fence before a write precedes any
such fence after a read of that write, even with a barrier between the fence and the access.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.checker.layout import ARRIVE, DEPART, FENCE, READ, TEAM, WRITE
from warpstore.checker.verdicts.loops import Bools, Ints, compiled_if_hot, helper
from warpstore.checker.verdicts.trace import (
    ACQUIRES,
    NAMED,
    OBSERVES,
    RELEASES,
    TOTAL,
    UPDATES,
    WIDE,
)

Nodes = NDArray[np.int32]

# A channel is an offset from SENT or RECEIVED. It adds FAR for the wider scope, and OWN for the
# per-thread columns, which barriers do not propagate.
KNOWN, SENT, RECEIVED, FAR, OWN = 0, 1, 3, 1, 4
SHARED_COLUMNS, COLUMNS = 5, 9
CHANNELS = (0, FAR, OWN, OWN + FAR)

_STEPS_PER_RECORD = 30
_NODES_PER_RECORD = 8

# One row for each log record, after an empty first row. All ids are renumbered densely. If the log
# has TEAM records, a thread's id is 32 * its warp's id + its lane.
EVENT = np.dtype(
    [
        *((name, "i4") for name in ("kind", "traits", "exited_early", "thread", "block", "warp")),
        *((name, "i4") for name in ("place", "place_in_block", "place_in_thread")),
        *((name, "i8") for name in ("detail", "block_floor", "warp_floor")),
    ]
)
Events = NDArray[np.void]


class Graph(NamedTuple):
    edges: Nodes  # during the build, the first row counts the nodes
    # The other fields are indexed by event during the build, and by log record afterwards.
    known: Nodes  # what happens before the event's thread
    # The nodes that the event creates: for the accesses so far of its thread or team, of its warp
    # and of its block, and for its own write.
    of_thread: Nodes
    of_warp: Nodes
    of_block: Nodes
    of_write: Nodes
    received: Bools  # its read saw a write that came after a release


class _Threads(NamedTuple):
    rows: Nodes
    exited: Nodes  # it has exited, and reaches no more barriers
    # For each block and each warp: the state shared at its last barrier, that barrier's time (the
    # floor), and the head of a linked list of the threads that have had events since.
    bases: Nodes
    floors: Ints
    first_active: Nodes
    # For each thread, at block and at warp level: the last floor that it has merged, and its link
    # in that list.
    merged_floor: Ints
    next_active: Nodes


class _Places(NamedTuple):
    # By place, by place and block, and by place and thread.
    last_write: Nodes
    last_in_block: Nodes
    released: Nodes
    unacquired: Nodes
    # For each write: what it releases, the previous write, its block's previous write, and the
    # store that heads its release sequence of read-modify-writes.
    carried: Nodes
    previous: Nodes
    previous_in_block: Nodes
    head: Nodes
    # The phases of named barriers and mbarriers. A phase's id is an event number.
    open_phase: Nodes
    arrived_at: Nodes
    phases: Nodes


def build(events: Events) -> Graph:
    count, threads, groups = len(events), int(events["thread"].max()) + 32, events["warp"].max() + 1
    capacity = count * _NODES_PER_RECORD

    def nodes(*shape: int) -> Nodes:
        return np.zeros(shape, np.int32)

    while True:
        known, of_thread, of_warp, of_block, of_write = nodes(5, count)
        received = np.zeros(count, np.bool_)
        graph = Graph(nodes(capacity, 2), known, of_thread, of_warp, of_block, of_write, received)
        thread_state = _Threads(
            rows=nodes(threads, COLUMNS),
            exited=nodes(threads),
            bases=nodes(groups, SHARED_COLUMNS),
            floors=np.zeros(groups, np.int64),
            first_active=nodes(groups),
            merged_floor=np.zeros((threads, 2), np.int64),
            next_active=nodes(threads, 2),
        )
        places = _Places(
            *(nodes(count), nodes(count), nodes(count, 2), nodes(count, 2)),
            *(nodes(count, OWN + FAR + 1), nodes(count), nodes(count), nodes(count)),
            *(nodes(count), nodes(count), nodes(count, SHARED_COLUMNS)),
        )
        compiled_if_hot(_replay, count * _STEPS_PER_RECORD)(events, graph, thread_state, places)
        size, graph.edges[0, 0] = int(graph.edges[0, 0]) + 1, 0
        if size <= capacity:
            by_record = known[1:], of_thread[1:], of_warp[1:], of_block[1:], of_write[1:]
            return Graph(graph.edges[:size], *by_record, received[1:])
        capacity = size


def _replay(events: Events, graph: Graph, threads: _Threads, places: _Places) -> None:
    edges, rows = graph.edges, threads.rows
    for number in range(1, len(events)):
        event = events[number]
        kind, traits, me = event["kind"], event["traits"], event["thread"]
        if not kind:
            continue
        graph.of_block[number] = _apply_barriers(edges, threads, event, 0)
        graph.of_warp[number] = _apply_barriers(edges, threads, event, 1)

        if kind == READ or (kind == WRITE and traits & OBSERVES):
            _read(events, number, graph, rows, places)
        elif kind == FENCE and traits & ACQUIRES:
            for channel in CHANNELS:
                if _fence_covers(traits, channel):
                    rows[me, KNOWN] = _join(edges, rows[me, KNOWN], rows[me, RECEIVED + channel])
        elif kind == TEAM:
            for lane in range(32):
                if event["detail"] >> lane & 1:
                    _merge(edges, rows, me, rows, me - me % 32 + lane)

        if kind in (TEAM, ARRIVE) or (kind in (FENCE, WRITE) and traits & RELEASES):
            graph.of_thread[number] = rows[me, KNOWN] = _node(edges, rows[me, KNOWN], 0)

        if kind == WRITE:
            _write(events, number, graph, rows, places)
        elif kind == FENCE and traits & RELEASES:
            for channel in CHANNELS:
                if _fence_covers(traits, channel):
                    before = 0 if channel & OWN else rows[me, SENT + channel]
                    rows[me, SENT + channel] = _join(edges, before, rows[me, KNOWN])
        elif kind == TEAM:
            for lane in range(32):
                for column in range(SHARED_COLUMNS * (event["detail"] >> lane & 1)):
                    rows[me - me % 32 + lane, column] = rows[me, column]
        elif kind in (ARRIVE, DEPART):
            _arrive_or_depart(edges, event, number, rows, places)
        graph.known[number], threads.exited[me] = rows[me, KNOWN], event["exited_early"]


@helper
def _node(edges: Nodes, first: int, second: int) -> int:
    """Add a node. Past the capacity it is only counted, and the graph is then rebuilt larger."""
    node = edges[0, 0] = int(edges[0, 0]) + 1
    if node < len(edges):
        edges[node, 0], edges[node, 1] = first, second
    return node


@helper
def _join(edges: Nodes, first: int, second: int) -> int:
    if first == second or not first or not second:
        return int(max(first, second))
    return _node(edges, first, second)


@helper
def _merge(edges: Nodes, into: Nodes, row: int, other: Nodes, source: int) -> None:
    for column in range(SHARED_COLUMNS):
        if other[source, column]:
            into[row, column] = _join(edges, into[row, column], other[source, column])


@helper
def _fence_covers(traits: int, channel: int) -> bool:
    return bool(traits & WIDE or not channel & FAR) and bool(channel & OWN or traits & TOTAL)


@helper
def _morally_strong(events: Events, first: int, second: int) -> bool:
    both_wide = events[first]["traits"] & events[second]["traits"] & WIDE
    return bool(first) and bool(both_wide or events[first]["block"] == events[second]["block"])


@helper
def _apply_barriers(edges: Nodes, threads: _Threads, event: np.void, level: int) -> int:
    """Apply any full barrier since the thread's last event, and return its node if it is new.

    Full barriers are not logged, but show as a rise in the floor. Level 0 is the block, and 1 the
    warp.
    """
    me, node = event["thread"], 0
    group = event["warp"] if level else event["block"]
    floor = event["warp_floor"] if level else event["block_floor"]
    if floor > threads.floors[group]:
        while threads.first_active[group]:
            other = threads.first_active[group] - 1
            if not threads.exited[other] or floor > event["block_floor"]:
                _merge(edges, threads.bases, group, threads.rows, other)
            threads.first_active[group] = threads.next_active[other, level]
        node = threads.bases[group, KNOWN] = _node(edges, threads.bases[group, KNOWN], 0)
        threads.floors[group] = floor
    if threads.merged_floor[me, level] != threads.floors[group]:
        threads.merged_floor[me, level] = threads.floors[group]
        threads.next_active[me, level] = threads.first_active[group]
        threads.first_active[group] = me + 1
        _merge(edges, threads.rows, me, threads.bases, group)
    return node


@helper
def _block_write(places: _Places, event: np.void, write: int) -> int:
    """Return the last write by the event's block in the release sequence that ends at `write`."""
    near = places.last_in_block[event["place_in_block"]]
    while near > write:
        near = places.previous_in_block[near]
    return int(near) if places.head[near] == places.head[write] else 0


@helper
def _read(events: Events, number: int, graph: Graph, rows: Nodes, places: _Places) -> None:
    event, edges = events[number], graph.edges
    me, traits, write = event["thread"], event["traits"], places.last_write[event["place"]]
    while event["kind"] == READ and write > event["detail"]:
        write = places.previous[write]
    near = _block_write(places, event, write)
    if _morally_strong(events, write, number):
        rows[me, KNOWN] = _join(edges, rows[me, KNOWN], graph.of_write[write])
    for channel in CHANNELS:
        reaches = bool(traits & WIDE or not channel & FAR)
        node = places.carried[write if channel & FAR else near, channel] if reaches else 0
        graph.received[number] |= node != 0
        column = KNOWN if channel & OWN and traits & ACQUIRES and reaches else RECEIVED + channel
        if channel & OWN:
            # An acquire also covers its thread's earlier reads of the same address.
            own, far = event["place_in_thread"], channel & FAR
            node = _join(edges, node, places.unacquired[own, far])
            places.unacquired[own, far] = 0 if column == KNOWN else node
        rows[me, column] = _join(edges, rows[me, column], node)


@helper
def _write(events: Events, number: int, graph: Graph, rows: Nodes, places: _Places) -> None:
    event, edges = events[number], graph.edges
    me, traits = event["thread"], event["traits"]
    places.previous[number] = places.last_write[event["place"]]
    sequence = places.previous[number] if traits & UPDATES else 0
    near = _block_write(places, event, sequence)
    places.head[number] = places.head[sequence] if sequence else number
    places.previous_in_block[number] = places.last_in_block[event["place_in_block"]]
    places.last_write[event["place"]] = places.last_in_block[event["place_in_block"]] = number
    seen = graph.of_write[sequence] if _morally_strong(events, sequence, number) else 0
    graph.of_write[number] = _node(edges, seen, 0)
    for channel in CHANNELS:
        node, reaches = rows[me, SENT + channel], bool(traits & WIDE or not channel & FAR)
        if channel & OWN:
            # A release also covers its thread's later writes to the same address.
            own, far = event["place_in_thread"], channel & FAR
            if traits & RELEASES and reaches:
                node = places.released[own, far] = rows[me, KNOWN]
            node = _join(edges, node, places.released[own, far])
        before = places.carried[sequence if channel & FAR else near, channel]
        places.carried[number, channel] = _join(edges, before, node if reaches else 0)


@helper
def _arrive_or_depart(
    edges: Nodes, event: np.void, number: int, rows: Nodes, places: _Places
) -> None:
    place, me, own = event["place"], event["thread"], event["place_in_thread"]
    if event["kind"] == ARRIVE:
        if not places.open_phase[place]:
            places.open_phase[place] = number
        places.arrived_at[own] = places.open_phase[place]
        _merge(edges, places.phases, places.open_phase[place], rows, me)
        return
    phase, places.arrived_at[own] = places.arrived_at[own], 0
    # When the first thread leaves a named barrier, all have arrived. A thread that waits at an
    # mbarrier need not have arrived itself, so it acquires every arrival so far.
    if phase == places.open_phase[place]:
        places.open_phase[place] = number
        if not event["traits"] & NAMED:
            _merge(edges, places.phases, number, places.phases, phase)
    _merge(edges, rows, me, places.phases, phase if phase else places.open_phase[place])
