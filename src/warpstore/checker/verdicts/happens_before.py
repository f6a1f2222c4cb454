"""The happens-before graph, built in one pass over the log.

A node represents a set of accesses: its own, and those of its one or two predecessors. Node 0 is
the empty set. Nodes are numbered in log order, so every edge leads to a higher number.

Each thread has a row of nodes, much like a set of vector clocks. KNOWN is what happens before its
next access. SENT is what its fences have prepared for its next write to release. RECEIVED is what
its reads have picked up for its next fence to acquire. Both exist at each level of scope, and
separately for sequentially consistent fences: such a fence before a write precedes any such fence
after a read of that write, even with a barrier between the fence and the access.

Scope matters twice. A write reaches a read through a release sequence in which every two neighbours
are morally strong. What it carries at a level then passes only between threads of one group of that
level, from a release to an acquire whose scopes both cover the group.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.checker.layout import ARRIVE, DEPART, FENCE, READ, SIGNAL, TEAM, WRITE
from warpstore.checker.verdicts.loops import Bools, Ints, compiled_if_hot, helper
from warpstore.checker.verdicts.trace import (
    ACQUIRES,
    BLOCK,
    CLUSTER,
    DEVICE,
    OBSERVES,
    RELEASES,
    TOTAL,
    UPDATES,
)

Nodes = NDArray[np.int32]

# SENT and RECEIVED each start a column for each level. Those are for sequentially consistent
# fences. Adding OWN gives the columns for any fence, which barriers do not propagate.
LEVELS = DEVICE + 1
KNOWN, SENT, RECEIVED, OWN = 0, 1, 1 + LEVELS, 2 * LEVELS
SHARED_COLUMNS, COLUMNS = 1 + OWN, 1 + 2 * OWN

_STEPS_PER_RECORD = 30
_NODES_PER_RECORD = 8

# One row for each log record, after an empty first row. All ids are renumbered densely. If the log
# has TEAM records, a thread's id is 32 * its warp's id + its lane. `levels` has a bit for each
# level that the event's scope covers, and `widest` is the level of all that can meet at its
# barrier. overlaps.py explains `size` and `clobbered_by`. A SIGNAL is `in_order` if it also stands
# for its thread's earlier ones that are.
EVENT = np.dtype(
    [
        *((name, "i4") for name in ("kind", "traits", "exited_early", "thread", "block", "warp")),
        *((name, "i4") for name in ("cluster", "levels", "widest", "size", "clobbered_by")),
        *((name, "i4") for name in ("place", "place_in_cluster", "place_in_block")),
        *((name, "i4") for name in ("place_in_thread", "phase", "phase_in_block", "in_order")),
        *((name, "i8") for name in ("detail", "block_floor", "warp_floor")),
    ]
)
Events = NDArray[np.void]


class Graph(NamedTuple):
    edges: Nodes  # during the build, the first row counts the nodes
    # The other fields are indexed by event during the build, and by log record afterwards.
    known: Nodes  # what happens before the event's thread
    # The nodes that the event creates: for the accesses so far of its thread or team, of its warp
    # and of its block, and for its own write or the asynchronous accesses that it signals.
    of_thread: Nodes
    of_warp: Nodes
    of_block: Nodes
    of_write: Nodes
    received: Bools  # its read saw a write that came after a release


class _Threads(NamedTuple):
    rows: Nodes
    exited: Nodes  # it has exited, and reaches no more barriers
    signalled: Nodes  # the node of its last SIGNAL that is in order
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
    # All but `head` have a column for each level. By place and group: the last write. By place and
    # thread: what its releases released, and what its reads received that it has not acquired.
    last_write: Nodes
    released: Nodes
    unacquired: Nodes
    # For each write: what its group has put in the release sequence so far, from any release and
    # from sequentially consistent fences; its group's previous write; and the sequence's first.
    carried: Nodes
    carried_total: Nodes
    previous: Nodes
    head: Nodes
    # For each phase of a barrier: a row from the arrivals of each block, a row from those that
    # cover the cluster, and a node for the asynchronous accesses that complete with it.
    arrived_in_block: Nodes
    arrived: Nodes
    completed: Nodes


def build(events: Events) -> Graph:
    count, threads, groups = len(events), int(events["thread"].max()) + 32, events["warp"].max() + 1
    capacity, phases = count * _NODES_PER_RECORD, events["phase_in_block"].max() + 1

    def nodes(*shape: int) -> Nodes:
        return np.zeros(shape, np.int32)

    while True:
        known, of_thread, of_warp, of_block, of_write = nodes(5, count)
        received = np.zeros(count, np.bool_)
        graph = Graph(nodes(capacity, 2), known, of_thread, of_warp, of_block, of_write, received)
        thread_state = _Threads(
            rows=nodes(threads, COLUMNS),
            exited=nodes(threads),
            signalled=nodes(threads),
            bases=nodes(groups, SHARED_COLUMNS),
            floors=np.zeros(groups, np.int64),
            first_active=nodes(groups),
            merged_floor=np.zeros((threads, 2), np.int64),
            next_active=nodes(threads, 2),
        )
        places = _Places(
            *(nodes(count, LEVELS), nodes(count, LEVELS), nodes(count, LEVELS)),
            *(nodes(count, LEVELS), nodes(count, LEVELS), nodes(count, LEVELS), nodes(count)),
            *(nodes(phases, SHARED_COLUMNS), nodes(phases, SHARED_COLUMNS), nodes(phases)),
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
            _acquire_fence(edges, event, rows)
        elif kind == TEAM:
            for lane in range(32):
                if event["detail"] >> lane & 1:
                    _merge(edges, rows, me, rows, me - me % 32 + lane, BLOCK)

        if kind == TEAM or (kind in (FENCE, WRITE, ARRIVE) and traits & RELEASES):
            graph.of_thread[number] = rows[me, KNOWN] = _node(edges, rows[me, KNOWN], 0)

        if kind == WRITE:
            _write(events, number, graph, rows, places)
        elif kind == FENCE and traits & RELEASES:
            _release_fence(edges, event, rows)
        elif kind == TEAM:
            for lane in range(32):
                for column in range(SHARED_COLUMNS * (event["detail"] >> lane & 1)):
                    rows[me - me % 32 + lane, column] = rows[me, column]
        elif kind == ARRIVE:
            _arrive(edges, event, rows, places.arrived_in_block, event["phase_in_block"], BLOCK)
            _arrive(edges, event, rows, places.arrived, event["phase"], event["widest"])
        elif kind == DEPART:
            _depart(edges, event, rows, places.arrived_in_block, event["phase_in_block"], BLOCK)
            _depart(edges, event, rows, places.arrived, event["phase"], event["widest"])
            rows[me, KNOWN] = _join(edges, rows[me, KNOWN], places.completed[event["phase"]])
        elif kind == SIGNAL:
            node = graph.of_write[number] = _node(
                edges, threads.signalled[me] * event["in_order"], 0
            )
            threads.signalled[me] = node if event["in_order"] else threads.signalled[me]
            places.completed[event["phase"]] = _join(edges, places.completed[event["phase"]], node)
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
def _merge(edges: Nodes, into: Nodes, row: int, other: Nodes, source: int, level: int) -> None:
    """Merge the rows of threads that meet at a level. Narrower fences stay behind."""
    for column in range(SHARED_COLUMNS):
        if other[source, column] and (column == KNOWN or (column - SENT) % LEVELS >= level):
            into[row, column] = _join(edges, into[row, column], other[source, column])


@helper
def _covers(event: np.void, level: int) -> bool:
    return bool(event["levels"] >> level & 1)


@helper
def _acquire_fence(edges: Nodes, event: np.void, rows: Nodes) -> None:
    me = event["thread"]
    for level in range(LEVELS):
        if _covers(event, level):
            rows[me, KNOWN] = _join(edges, rows[me, KNOWN], rows[me, RECEIVED + OWN + level])
            if event["traits"] & TOTAL:
                rows[me, KNOWN] = _join(edges, rows[me, KNOWN], rows[me, RECEIVED + level])


@helper
def _release_fence(edges: Nodes, event: np.void, rows: Nodes) -> None:
    me = event["thread"]
    for level in range(LEVELS):
        if _covers(event, level):
            rows[me, SENT + OWN + level] = rows[me, KNOWN]
            if event["traits"] & TOTAL:
                rows[me, SENT + level] = _join(edges, rows[me, SENT + level], rows[me, KNOWN])


@helper
def _send(edges: Nodes, event: np.void, level: int, rows: Nodes, places: _Places) -> int:
    """Return what a strong write releases at a level, by its own qualifier or an earlier fence.

    What sequentially consistent fences add to that is in the thread's column `SENT + level`.
    """
    me, own = event["thread"], event["place_in_thread"]
    # A release also covers its thread's later writes to the same address.
    if event["traits"] & RELEASES and _covers(event, level):
        places.released[own, level] = rows[me, KNOWN]
        return int(rows[me, KNOWN])
    return _join(edges, rows[me, SENT + OWN + level], places.released[own, level])


@helper
def _receive(
    edges: Nodes, event: np.void, level: int, rows: Nodes, places: _Places, node: int, total: int
) -> None:
    """Give a strong read what was sent at a level, to acquire now or at a later fence.

    `node` is from `_send`, and `total` is from the column `SENT + level`.
    """
    me, own = event["thread"], event["place_in_thread"]
    rows[me, RECEIVED + level] = _join(edges, rows[me, RECEIVED + level], total)
    # An acquire also covers its thread's earlier reads of the same address.
    node = _join(edges, node, places.unacquired[own, level])
    acquires = bool(event["traits"] & ACQUIRES) and _covers(event, level)
    places.unacquired[own, level] = 0 if acquires else node
    column = KNOWN if acquires else RECEIVED + OWN + level
    rows[me, column] = _join(edges, rows[me, column], node)


@helper
def _morally_strong(events: Events, write: int, later: int) -> bool:
    """Return whether both scopes cover both threads, and the accesses overlap completely."""
    first, second = events[write], events[later]
    if write <= second["clobbered_by"] or first["size"] != second["size"]:
        return False
    level = CLUSTER if first["cluster"] == second["cluster"] else DEVICE
    level = BLOCK if first["block"] == second["block"] else level
    return _covers(first, level) and _covers(second, level)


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
                _merge(edges, threads.bases, group, threads.rows, other, BLOCK)
            threads.first_active[group] = threads.next_active[other, level]
        node = threads.bases[group, KNOWN] = _node(edges, threads.bases[group, KNOWN], 0)
        threads.floors[group] = floor
    if threads.merged_floor[me, level] != threads.floors[group]:
        threads.merged_floor[me, level] = threads.floors[group]
        threads.next_active[me, level] = threads.first_active[group]
        threads.first_active[group] = me + 1
        _merge(edges, threads.rows, me, threads.bases, group, BLOCK)
    return node


@helper
def _place_in_group(event: np.void, level: int) -> int:
    if level == DEVICE:
        return int(event["place"])
    return int(event["place_in_cluster"] if level == CLUSTER else event["place_in_block"])


@helper
def _last_write(places: _Places, event: np.void, level: int, limit: int) -> int:
    """Return the last write to the event's place by its group, up to the event number `limit`."""
    write = places.last_write[_place_in_group(event, level), level] if limit else 0
    while write > limit:
        write = places.previous[write, level]
    return int(write)


@helper
def _last_in_sequence(places: _Places, event: np.void, level: int, end: int) -> int:
    """Return the last write by the event's group in the release sequence that ends at `end`."""
    write = _last_write(places, event, level, end)
    return write if places.head[write] == places.head[end] else 0


@helper
def _read(events: Events, number: int, graph: Graph, rows: Nodes, places: _Places) -> None:
    event, edges = events[number], graph.edges
    seen = _last_write(places, event, DEVICE, event["detail"] if event["kind"] == READ else number)
    seen = seen if _morally_strong(events, seen, number) else 0
    me = event["thread"]
    rows[me, KNOWN] = _join(edges, rows[me, KNOWN], graph.of_write[seen])
    for level in range(LEVELS):
        write = _last_in_sequence(places, event, level, seen)
        node, total = places.carried[write, level], places.carried_total[write, level]
        graph.received[number] |= node != 0 or total != 0
        _receive(edges, event, level, rows, places, node, total)


@helper
def _write(events: Events, number: int, graph: Graph, rows: Nodes, places: _Places) -> None:
    event, edges = events[number], graph.edges
    seen = places.last_write[event["place"], DEVICE] if event["traits"] & UPDATES else 0
    seen = seen if _morally_strong(events, seen, number) else 0
    places.head[number] = places.head[seen] if seen else number
    graph.of_write[number] = _node(edges, graph.of_write[seen], 0)
    for level in range(LEVELS):
        before, place = _last_in_sequence(places, event, level, seen), _place_in_group(event, level)
        node, total = _send(edges, event, level, rows, places), rows[event["thread"], SENT + level]
        places.carried[number, level] = _join(edges, places.carried[before, level], node)
        total = _join(edges, places.carried_total[before, level], total)
        places.carried_total[number, level] = total
        places.previous[number, level] = places.last_write[place, level]
        places.last_write[place, level] = number


@helper
def _arrive(
    edges: Nodes, event: np.void, rows: Nodes, phases: Nodes, phase: int, level: int
) -> None:
    """Add to a phase what an arrival releases at a level, by its qualifier or an earlier fence."""
    if event["traits"] & RELEASES and _covers(event, level):
        _merge(edges, phases, phase, rows, event["thread"], level)
    else:
        sent = rows[event["thread"], SENT + OWN + level]
        phases[phase, KNOWN] = _join(edges, phases[phase, KNOWN], sent)


@helper
def _depart(
    edges: Nodes, event: np.void, rows: Nodes, phases: Nodes, phase: int, level: int
) -> None:
    """Take what a phase holds at a level, to acquire now or at a later fence."""
    me, column = event["thread"], RECEIVED + OWN + level
    if event["traits"] & ACQUIRES and _covers(event, level):
        _merge(edges, rows, me, phases, phase, level)
    else:
        rows[me, column] = _join(edges, rows[me, column], phases[phase, KNOWN])
