"""A launch's log records, as NumPy columns."""

import weakref
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.checker import layout
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.sites import Role
from warpstore.checker.layout import Packing, Queue
from warpstore.checker.verdicts.loops import Bools, Ints, lower_bound

# A site's traits, as bit flags. OURS is in warpstore's headers, TOOLKIT is in a library's,
# BARRIER_ONLY can be ordered within its block only by full barriers, and DECIDES is a read whose
# result is tested. The rest mirror Site and Plan.
(
    ACQUIRES,
    RELEASES,
    WIDE,
    TOTAL,
    OBSERVES,
    UPDATES,
    EXCHANGES,
    OURS,
    TOOLKIT,
    BARRIER_ONLY,
    DECIDES,
    CLUSTER_WIDE,
    SHARED_ONLY,
    NONCOHERENT,
    PROXIED,
    ONLY_READS,  # a wait that leaves the writes in flight
    UNCOUNTED,  # a `cp.async.mbarrier.arrive` for which the phase need not wait
) = (1 << bit for bit in range(17))

# The levels of scope, from the narrowest.
BLOCK, CLUSTER, DEVICE = range(3)

_HEAP_TRAITS = ACQUIRES | RELEASES | WIDE  # `malloc` and `free` are logged at site 0

_site_traits = weakref.WeakKeyDictionary[Plan, Ints]()


class Entries(NamedTuple):
    """Unpacked shadow entries. A thread id has its block at the top, and its lane in bits 0-4."""

    site: Ints
    thread: Ints
    block: Ints
    time: Ints
    kind: Ints  # the access class
    first_phase: Ints  # of a copy that signals an mbarrier: whether it ends the first phase

    @classmethod
    def unpack(cls, words: NDArray[np.uint64], packing: Packing) -> "Entries":
        def field(start: int, end: int) -> Ints:
            return (words >> np.uint64(start)).astype(np.int64) & (1 << end - start) - 1

        return cls(
            field(layout.SITE_SHIFT, packing.thread_shift),
            field(packing.thread_shift, packing.time_shift),
            field(packing.block_shift, packing.time_shift),
            field(packing.time_shift, 64),
            field(layout.CLASS_SHIFT, layout.CLASS_SHIFT + 3),
            field(layout.SITE_SHIFT - 1, layout.SITE_SHIFT),
        )

    def take(self, which: NDArray[Any]) -> "Entries":
        return Entries(*(column[which] for column in self))


class Pairs(NamedTuple):
    """Pairs of conflicting accesses that the device could not order."""

    earlier: Entries
    later: Entries
    record: Ints  # of the later access, or -1 if the race is certain
    place: Ints
    counts: Ints  # how often the device saw the pair

    def take(self, which: NDArray[Any]) -> "Pairs":
        rest = (column[which] for column in (self.record, self.place, self.counts))
        return Pairs(self.earlier.take(which), self.later.take(which), *rest)

    @classmethod
    def of(cls, suspects: NDArray[np.void], indices: Ints, packing: Packing) -> "Pairs":
        earlier, later = (Entries.unpack(suspects[name], packing) for name in ("detail", "entry"))
        place, counts = (suspects[name].astype(np.int64) for name in ("place", "count"))
        return cls(earlier, later, indices, place, counts)

    @classmethod
    def joined(cls, *parts: "Pairs") -> "Pairs":
        columns = zip(*([*p.earlier, *p.later, *p[2:]] for p in parts), strict=True)
        whole, width = [np.concatenate(each) for each in columns], len(Entries._fields)
        return cls(Entries(*whole[:width]), Entries(*whole[width:-3]), *whole[-3:])


class Trace:
    def __init__(self, log: NDArray[np.void], plan: Plan, packing: Packing) -> None:
        self.log, self.plan, self.packing = log, plan, packing
        self.entries = Entries.unpack(log["entry"], packing)
        self.kind = log["kind"].astype(np.int64) % layout.RECENT_ACQUIRE
        self.recent_acquire = log["kind"] >= layout.RECENT_ACQUIRE
        self.place, self.detail, self.block_floor, self.warp_floor = (
            log[name].astype(np.int64) for name in ("place", "detail", "block_floor", "warp_floor")
        )
        if plan not in _site_traits:
            _site_traits[plan] = np.array(
                [
                    (_HEAP_TRAITS, Queue.NONE),
                    *((_traits(plan, s), site.queue) for s, site in plan.program.sites.items()),
                ]
            ).T.copy()
        self.site_traits, self.site_queues = _site_traits[plan]
        self.traits = self.site_traits[self.entries.site]

    def __len__(self) -> int:
        return len(self.log)

    def are(self, *kinds: int) -> Bools:
        return np.asarray(self._kind_bits & sum(1 << kind for kind in kinds) != 0)

    @cached_property
    def _kind_bits(self) -> NDArray[np.uint32]:
        return np.asarray(1 << self.kind, np.uint32)

    def where(self, *kinds: int) -> Ints:
        return np.flatnonzero(self.are(*kinds))

    def exited_early(self, entries: Entries) -> Bools:
        """Return whether each entry's thread then exited without reaching a barrier."""
        exits = self.entries.take(self.where(layout.EARLY_EXIT))
        order = np.argsort(exits.thread)
        found = lower_bound(exits.thread[order], entries.thread, 0)
        return np.asarray((found >= 0) & (entries.time >= np.append(exits.time[order], 0)[found]))

    def are_async(self, entries: Entries) -> Bools:
        return np.asarray(self.site_queues[entries.site] != Queue.NONE)

    def time_key(self, group: Ints, time: Ints) -> Ints:
        """Return keys that sort by thread, warp or block, and then by time."""
        return group << self.packing.time_bits | time

    def scope_between(self, first: Entries, second: Entries) -> Ints:
        """Return the level of the narrowest scope that covers both threads of each pair."""
        apart = first.block ^ second.block
        return np.where(apart >> self.packing.rank_bits, DEVICE, np.where(apart, CLUSTER, BLOCK))

    def granule(self, place: Ints) -> Ints:
        shift = np.array(self.plan.granule_shifts)[place >> layout.SPACE_SHIFT]
        return np.asarray(place >> shift << shift)


def scope_of(traits: Ints) -> Ints:
    """Return the level of each atomic's or fence's scope."""
    return np.where(traits & WIDE, DEVICE, np.where(traits & CLUSTER_WIDE, CLUSTER, BLOCK))


def _traits(plan: Plan, number: int) -> int:
    program = plan.program
    site, node, origins = program.sites[number], program.nodes[number], program.origins
    modifiers = site.instruction.modifiers
    is_instrumented = number in plan.checked or number in plan.tracked or site.role is Role.FENCE
    decides = number in plan.observing and (
        number in program.array_atomics or program.provenance.decides(node)
    )
    return (
        ACQUIRES * site.acquires
        | RELEASES * site.releases
        | WIDE * site.wide
        | CLUSTER_WIDE * site.cluster
        | SHARED_ONLY * site.shared_only
        | TOTAL * site.total
        | OBSERVES * (number in plan.observing)
        | UPDATES * (site.reads and site.writes)
        | EXCHANGES * (number in plan.exchanges)
        | OURS
        * (is_instrumented and origins.in_our_headers(node) and not origins.orders_user_data(node))
        | TOOLKIT * (number in plan.checked and origins.in_toolkit(node))
        | BARRIER_ONLY * (not plan.tags[number] & layout.SYNC_IN_BLOCK)
        | DECIDES * (decides or site.role is Role.DEPART)
        | NONCOHERENT * site.noncoherent
        | PROXIED * site.is_proxied
        | ONLY_READS * (site.role is Role.GROUP and "read" in modifiers)
        | UNCOUNTED * (site.queue is Queue.COPIES and "noinc" not in modifiers)
    )
