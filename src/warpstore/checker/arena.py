"""Lays out the arena: each resident block's state in global memory. See device/arena.cuh."""

import itertools
import math
from typing import NamedTuple

from warpstore.checker import layout
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.sites import Role
from warpstore.checker.layout import Feature, Queue, Space, Strength
from warpstore.checker.shared_layout import SharedLayout

MBARRIERS, CLUSTER_MBARRIERS = 128, 511

_ALIGNMENT, _QUAD, _BATCH = 128, 16, 4
_HEADER_BYTES, _STATE_BYTES, _COUNTERS_BYTES, _LINE_STATE_BYTES = 128, 128, 32, 80
_MBARRIER_BYTES, _NAMED_COUNTS_BYTES, _VISITS_BYTES, _PRODUCTS_BYTES = 80, 64, 32, 4096
_GROUPS, _RINGS, _FIXED_JOINS = 16, 5, 19


class Arena(NamedTuple):
    """The fields of the device's Arena, after its pointers."""

    slots: int = 0
    zeroed_bytes: int = 0
    scratch_bytes: int = 0
    offsets: tuple[int, ...] = (0,) * 12
    sizes: tuple[int, ...] = (0,) * 5
    blocks: int = 0
    warps: int = 0
    traits: tuple[bool, ...] = (False,) * 6

    @property
    def total_zeroed(self) -> int:
        return self._free_slots_bytes + self.slots * self.blocks * self.zeroed_bytes

    @property
    def total_scratch(self) -> int:
        return self.slots * self.blocks * self.scratch_bytes

    def pack(self, zeroed: int, scratch: int) -> bytes:
        """Return the struct, given the addresses of the two parts."""
        pointers = zeroed + self._free_slots_bytes, scratch, zeroed
        numbers = *self[:3], *self.offsets, *self.sizes, self.blocks, self.warps
        return layout.ARENA.pack(*pointers, *numbers, *self.traits)

    @property
    def _free_slots_bytes(self) -> int:
        return _aligned(4 * (self.slots + 2))


def has_reader_sets(plan: Plan) -> bool:
    return Feature.PHASES in plan.features and _reader_classes(plan) > 0


def lay_out_arena(plan: Plan, shared: SharedLayout, threads: int, blocks: int) -> Arena:
    """Return the layout for clusters of `blocks`, with no slots yet."""
    features = shared.features
    phased, warps = Feature.PHASES in features, math.ceil(threads / 32)
    cells = shared.cells * (Feature.CELLS_IN_ARENA in features)
    shared_bytes, warpgroups = cells << plan.granule_shifts[Space.SHARED], math.ceil(warps / 4)
    mbarriers = MBARRIERS * bool(plan.program.sites_with(Role.MBARRIER))
    dimensions = 1 + min(mbarriers * blocks, CLUSTER_MBARRIERS)
    warp_quads, tokens = blocks * (warps + 1), 1 + 2 * blocks * warpgroups + dimensions
    quads = math.ceil((warp_quads + math.ceil(tokens / 4)) / _BATCH) * _BATCH
    reader_warps = warps * (blocks if plan.is_distributed else 1)
    line_bytes = _LINE_STATE_BYTES + math.ceil(8 * reader_warps / _QUAD) * _QUAD
    *zeroed, zeroed_bytes = _ends(
        _HEADER_BYTES + cells * layout.HEAD_BYTES,
        phased * shared_bytes // layout.LINE_BYTES * line_bytes,
        phased * _reader_classes(plan) * reader_warps * cells * _QUAD,
        (Queue.SIGNALLED in plan.queues) * shared_bytes,
    )
    rings = _RINGS if phased else Feature.ASYNC in features
    # The device clears from the vector clocks to the last join of a warp, in one go.
    products, extras, counters, ring, clocks, barriers, visits, joins, arrivals, end = _ends(
        (Feature.THREADS_IN_ARENA in features) * threads * _STATE_BYTES
        + (Feature.COARSE_IN_ARENA in features) * shared.coarse_cells * (features.coarse_bytes + 1),
        (Queue.PRODUCTS in plan.queues) * warps * _PRODUCTS_BYTES,
        cells * layout.EXTRAS_BYTES,
        threads * _COUNTERS_BYTES,
        rings * _GROUPS * threads * _QUAD,
        phased * quads * threads * _QUAD,
        phased * (MBARRIERS * _MBARRIER_BYTES + _NAMED_COUNTS_BYTES),
        phased * warp_quads * _VISITS_BYTES,
        phased * (_FIXED_JOINS + warps + MBARRIERS) * 2 * quads * _QUAD,
        phased * dimensions * threads * _QUAD,
    )
    offsets = *zeroed, products, extras, counters, ring, clocks, barriers, joins, arrivals, visits
    sizes = warp_quads, quads, dimensions, line_bytes, reader_warps
    return Arena(0, zeroed_bytes, end, offsets, sizes, blocks, warps, _traits(plan))


def _traits(plan: Plan) -> tuple[bool, ...]:
    program = plan.program
    sides = [program.sites[each] for each in program.sites_with(Role.ARRIVE, Role.DEPART)]
    relaxed = [each for each in sides if not (each.acquires or each.releases)]
    return (
        any(each.is_proxied for each in plan.sites_in(Space.SHARED)),
        plan.is_distributed,
        not all(each.cluster for each in sides),
        any(each.address for each in relaxed),
        any(each.role is Role.ARRIVE for each in relaxed),
        program.has_fenced_barriers,
    )


def _reader_classes(plan: Plan) -> int:
    """Return how many ReaderSets a warp has for each cell. That of atomics is the second."""
    sites = [each for each in plan.sites_in(Space.SHARED) if not each.is_async]
    if any(each.writes and each.strength >= Strength.BLOCK_ATOMIC for each in sites):
        return 2
    return int(any(not each.writes and not each.strength for each in sites))


def _ends(*sizes: int) -> list[int]:
    return list(itertools.accumulate(map(_aligned, sizes)))


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
