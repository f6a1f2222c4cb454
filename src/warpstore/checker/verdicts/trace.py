"""The records of a launch, as columns."""

import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.checker import layout
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.sites import Role
from warpstore.checker.layout import Packing
from warpstore.checker.verdicts.loops import Bools, Ints, first_from

# What a site does.
(
    ACQUIRES,
    RELEASES,
    WIDE,
    TOTAL,
    OBSERVES,
    UPDATES,
    EXCHANGES,
    OURS,
    NAMED,
    TOOLKIT,
    TIGHT,
    DECIDES,
) = (1 << bit for bit in range(12))


_site_traits = weakref.WeakKeyDictionary[Plan, Ints]()


class Entries(NamedTuple):
    """A thread's number has its block's in the high bits, and its lane in the low five."""

    site: Ints
    thread: Ints
    block: Ints
    time: Ints
    kind: Ints  # its class of access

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
        )

    def take(self, which: NDArray[Any]) -> "Entries":
        return Entries(*(column[which] for column in self))


class Pairs(NamedTuple):
    """Accesses that conflict, and that the device could not put in order."""

    earlier: Entries
    later: Entries
    record: Ints  # of the later access, or -1 if the race is certain
    place: Ints
    times: Ints  # how often the device met it

    def take(self, which: NDArray[Any]) -> "Pairs":
        rest = (column[which] for column in (self.record, self.place, self.times))
        return Pairs(self.earlier.take(which), self.later.take(which), *rest)

    @classmethod
    def of(cls, suspects: NDArray[np.void], indices: Ints, packing: Packing) -> "Pairs":
        earlier, later = (Entries.unpack(suspects[name], packing) for name in ("detail", "entry"))
        place, times = (suspects[name].astype(np.int64) for name in ("place", "count"))
        return cls(earlier, later, indices, place, times)

    @classmethod
    def joined(cls, *parts: "Pairs") -> "Pairs":
        columns = zip(*([*p.earlier, *p.later, *p[2:]] for p in parts), strict=True)
        whole, width = [np.concatenate(each) for each in columns], len(Entries._fields)
        return cls(Entries(*whole[:width]), Entries(*whole[width:-3]), *whole[-3:])


class Trace:
    def __init__(self, log: NDArray[np.void], plan: Plan, packing: Packing) -> None:
        self.log, self.plan, self.packing = log, plan, packing
        self.entries = Entries.unpack(log["entry"], packing)
        self.kind = log["kind"].astype(np.int64) % layout.FRESH
        self.fresh = log["kind"] >= layout.FRESH
        self.place, self.detail, self.block_floor, self.warp_floor = (
            log[name].astype(np.int64) for name in ("place", "detail", "block_floor", "warp_floor")
        )
        if plan not in _site_traits:
            _site_traits[plan] = np.array([0, *(_traits(plan, s) for s in plan.program.sites)])
        self.site_traits = _site_traits[plan]
        self.traits = self.site_traits[self.entries.site]

    def __len__(self) -> int:
        return len(self.log)

    def are(self, *kinds: int) -> Bools:
        return np.asarray(sum(1 << kind for kind in kinds) >> self.kind & 1 != 0)

    def where(self, *kinds: int) -> Ints:
        return np.flatnonzero(self.are(*kinds))

    def left_early(self, entries: Entries) -> Bools:
        """Whether each is of a thread that then exited, and came to no barrier first."""
        stragglers = self.entries.take(self.where(layout.STRAGGLER))
        order = np.argsort(stragglers.thread)
        found = first_from(stragglers.thread[order], entries.thread, 0)
        return np.asarray(
            (found >= 0) & (entries.time >= np.append(stragglers.time[order], 0)[found])
        )

    def moment(self, group: Ints, time: Ints) -> Ints:
        """Keys that sort by thread, warp or block, and then by time."""
        return group << self.packing.time_bits | time

    def granule(self, place: Ints) -> Ints:
        shift = np.array(self.plan.granule_shifts)[place >> layout.SPACE_SHIFT]
        return np.asarray(place >> shift << shift)


def _traits(plan: Plan, number: int) -> int:
    program = plan.program
    site, node, origins = program.sites[number], program.nodes[number], program.origins
    takes_part = number in plan.checked or number in plan.tracked or site.role is Role.FENCE
    decides = number in plan.observing and (
        number in program.array_atomics or program.provenance.decides(node)
    )
    return (
        ACQUIRES * site.acquires
        | RELEASES * site.releases
        | WIDE * site.wide
        | TOTAL * site.total
        | OBSERVES * (number in plan.observing)
        | UPDATES * (site.reads and site.writes)
        | EXCHANGES * (number in plan.exchanges)
        | OURS * (takes_part and origins.in_our_headers(node) and not origins.hands_over(node))
        | TOOLKIT * (number in plan.checked and origins.in_toolkit(node))
        | TIGHT * (not plan.tags[number] & layout.LOOSE_NEAR)
        | DECIDES * decides
        | NAMED * (site.role not in (Role.ARRIVE, Role.DEPART))
    )
