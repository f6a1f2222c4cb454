"""The causality order of a trace, by the PTX memory model. Events are named by their positions.

A vector clock has a slot for each thread, with the position of its last event that happens before
the clock's owner. Each asynchronous access has a slot too, which is set if its completion does.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

import numpy as np
from oracle import events

NEVER = -1


@dataclass(frozen=True)
class Message:
    """What a read learns from a strong write and the chain of read-modify-writes behind it."""

    writes: frozenset = frozenset()
    releases: frozenset = frozenset()  # the first operations of release patterns
    sc_fences: frozenset = frozenset()  # those that happen before one of the writes


@dataclass(frozen=True)
class Past:
    """What a barrier passes on. Only barriers and program order carry the order of fence.sc."""

    clock: np.ndarray | int = NEVER
    sc_fences: frozenset = frozenset()
    observed_sc_fences: frozenset = frozenset()

    def __or__(self, other):
        return Past(
            np.maximum(self.clock, other.clock),
            self.sc_fences | other.sc_fences,
            self.observed_sc_fences | other.observed_sc_fences,
        )


class Causality:
    """The order of accesses to one space. It ignores fences that are restricted to another."""

    def __init__(self, trace, space, cluster_size):
        self.trace, self.space, self.cluster_size = trace, space, cluster_size
        keys = {event.thread for event in trace}
        for at, event in enumerate(trace):
            if isinstance(event, events.Access) and event.engine:
                keys.add(self.operation(at))
        self.slots = {key: slot for slot, key in enumerate(keys)}
        self.clocks = []
        self.pasts = defaultdict(Past)  # by thread
        self.barriers = defaultdict(Past)
        self.messages = {}  # by strong write
        self.observers = defaultdict(list)  # by strong write
        self.fences = defaultdict(set)  # that release, by thread
        self.released = defaultdict(set)  # by thread and word
        self.observed = defaultdict(lambda: defaultdict(set))  # releases, by thread, then word
        self.joined = {}  # what a block acquires from a set of releases at a scope
        self.proxy_fences = []
        self.arrivals = defaultdict(set)  # releases, by phase
        self.signals = defaultdict(list)  # accesses, and what must precede the waiter, by phase
        self.signalled = defaultdict(set)  # accesses that the next acquire completes, by thread
        self.groups = defaultdict(lambda: [[]])  # by thread and engine; the last is uncommitted
        steps = {
            events.Access: self.access,
            events.Fence: self.fence,
            events.ProxyFence: self.proxy_fence,
            events.Arrive: self.arrive,
            events.Depart: self.depart,
            events.PhaseArrive: self.arrive_in_phase,
            events.PhaseWait: self.wait_for_phase,
            events.CopiesArrive: self.arrive_with_copies,
            events.Commit: self.commit,
            events.GroupWait: self.wait_for_groups,
        }
        for at, event in enumerate(trace):
            self.learn(event.thread, [event.thread], at)
            steps[type(event)](at, event)
            self.clocks.append(self.pasts[event.thread].clock)

    def learn(self, thread, keys, at):
        clock = np.full(len(self.slots), NEVER, np.int32)
        clock[[self.slots[key] for key in keys]] = at
        self.pasts[thread] |= Past(clock)

    def scopes_cover(self, a, b):
        """Whether both events are strong, and the scope of each includes the other's thread."""
        if a.scope is None or b.scope is None:
            return False
        if "cta" in (a.scope, b.scope):
            return a.thread.block == b.thread.block
        if "cluster" in (a.scope, b.scope):
            return a.thread.block // self.cluster_size == b.thread.block // self.cluster_size
        return True

    def arrive(self, at, event):
        self.barriers[event.barrier] |= self.pasts[event.thread]

    def depart(self, at, event):
        self.pasts[event.thread] |= self.barriers[event.barrier]

    def fence(self, at, fence):
        if fence.only not in (None, self.space):
            return
        if fence.order != "release":
            for releases in self.observed[fence.thread].values():
                self.acquire(fence, releases)
            self.complete(fence.thread, self.signalled.pop(fence.thread, ()))
        if fence.order == "sc":
            self.acquire(fence, self.pasts[fence.thread].observed_sc_fences)
            self.pasts[fence.thread] |= Past(sc_fences=frozenset({at}))
        if fence.order != "acquire":
            self.fences[fence.thread].add(at)

    def proxy_fence(self, at, fence):
        if fence.only in (None, self.space):
            self.proxy_fences.append(at)

    def access(self, at, access):
        if access.signals:
            self.signals[access.signals].append(([at], None))
        elif access.engine:
            self.groups[access.thread, access.engine][-1].append(at)
        elif access.scope:
            message = self.message_for(access)
            # A reduction passes a chain on, but is no read.
            if access.kind in ("load", "rmw", "failed-cas"):
                self.read(at, access, message)
            if access.kind in ("store", "rmw", "reduction"):
                self.write(at, access, message)

    def message_for(self, access):
        if access.kind == "store" or access.source is None:
            return Message()
        source = self.trace[access.source]
        morally_strong = self.scopes_cover(source, access) and source.word == access.word
        return self.messages[access.source] if morally_strong else Message()

    def read(self, at, access, message):
        for write in message.writes:
            self.observers[write].append(at)
        self.pasts[access.thread] |= Past(observed_sc_fences=message.sc_fences)
        releases = self.observed[access.thread][access.word]
        releases |= message.releases
        if access.order in ("acquire", "acq_rel"):
            self.acquire(access, releases)

    def write(self, at, access, message):
        released = self.released[access.thread, access.word]
        if access.order in ("release", "acq_rel"):
            released.add(at)
        self.messages[at] = Message(
            message.writes | {at},
            message.releases | released | self.fences[access.thread],
            message.sc_fences | self.pasts[access.thread].sc_fences,
        )

    def acquire(self, event, releases):
        key = frozenset(releases), event.thread.block, event.scope
        if key not in self.joined:
            covered = (at for at in releases if self.scopes_cover(self.trace[at], event))
            self.joined[key] = reduce(np.maximum, (self.clocks[at] for at in covered), NEVER)
        self.pasts[event.thread] |= Past(self.joined[key])

    def arrive_in_phase(self, at, arrival):
        self.arrivals[arrival.phase] |= self.fences[arrival.thread]
        if arrival.order == "release":
            self.arrivals[arrival.phase].add(at)

    def arrive_with_copies(self, at, arrival):
        copies = [copy for group in self.groups[arrival.thread, "cp.async"] for copy in group]
        # One that is not counted holds the phase open only if it came before the phase's end.
        self.signals[arrival.phase].append((copies, None if arrival.noinc else at))

    def wait_for_phase(self, at, wait):
        self.observed[wait.thread][wait.phase] = self.arrivals[wait.phase]
        if wait.order == "acquire":
            self.acquire(wait, self.arrivals[wait.phase])
        clock = self.pasts[wait.thread].clock
        done = {
            access
            for accesses, needed in self.signals[wait.phase]
            if needed is None or needed <= clock[self.slots[self.trace[needed].thread]]
            for access in accesses
        }
        if wait.order == "acquire":
            self.complete(wait.thread, done)
        else:
            self.signalled[wait.thread] |= done

    def commit(self, at, commit):
        self.groups[commit.thread, commit.engine].append([])

    def wait_for_groups(self, at, wait):
        groups = self.groups[wait.thread, wait.engine][: -1 - wait.newest]
        done = [access for group in groups for access in group]
        if wait.only_reads:
            done = [access for access in done if self.trace[access].kind == "load"]
        self.complete(wait.thread, done)

    def operation(self, access):
        """A wait in one thread completes a collective operation for all of them."""
        return self.trace[access].collective or access

    def complete(self, thread, accesses):
        self.learn(thread, map(self.operation, accesses), 0)

    def happens_before(self, first, second):
        """For an asynchronous access, on either side, this is about its issue."""
        return first < second and first <= self.clocks[second][self.slots[self.trace[first].thread]]

    def precedes(self, first, second):
        """Whether the access `first` is over before the event `second`."""
        if self.trace[first].engine:
            return self.clocks[second][self.slots[self.operation(first)]] != NEVER
        # An observed write also precedes what follows the read, though its own past does not.
        return any(self.happens_before(at, second) for at in (first, *self.observers[first]))
