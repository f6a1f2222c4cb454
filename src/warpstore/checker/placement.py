"""Chooses where a launch's checker state lies: in shared memory, or else in the arena."""

import math
import weakref
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from warpstore.backends.protocol import Function
from warpstore.checker import layout
from warpstore.checker.arena import Arena, has_reader_sets, lay_out_arena
from warpstore.checker.budget import Budget
from warpstore.checker.layout import Feature, Packing
from warpstore.checker.memory.plan import GuardPlan
from warpstore.checker.shared_layout import SharedLayout, shared_layouts
from warpstore.checker.variants import Variant, cluster_of
from warpstore.errors import CapacityError
from warpstore.runtime.observer import Request

_MIN_TIME_BITS = 8
_MOST_CACHED = 256


class Placement(NamedTuple):
    function: Function
    packing: Packing
    shared: SharedLayout
    arena: Arena
    # The budget that it had last, by the sizes of the allocations and the memory limit.
    budgets: dict[tuple[tuple[int, ...], int | None], Budget]


_fastest = weakref.WeakKeyDictionary[Variant, dict[Hashable, Placement]]()


def placements(request: Request, variant: Variant, guards: GuardPlan | None) -> Iterator[Placement]:
    """Yield those for which a block has room, from the fastest. CapacityError if there is none."""
    launch, known = request.launch, _fastest.setdefault(variant, {})
    key = guards, launch.grid, launch.block, launch.cluster, launch.shared, launch.cooperative
    if fastest := known.get(key):
        yield fastest
    found = _search(request, variant, guards)
    if len(known) >= _MOST_CACHED:
        known.clear()
    known[key] = first = next(found)
    if not fastest:
        yield first
    yield from found


def _search(request: Request, variant: Variant, guards: GuardPlan | None) -> Iterator[Placement]:
    launch, plan = request.launch, variant.plan
    threads, blocks = math.prod(launch.block), math.prod(launch.grid)
    cluster = math.prod(cluster_of(launch, plan.program))
    packing = _packing(variant, threads, blocks, cluster)
    lack, fits = f"a block has no room for {layout.BLOCK_BYTES} more bytes of shared memory", False
    for shared in shared_layouts(plan, launch, request.kernel.runtime.backend):
        function, arena = variant.function(request, shared.features, guards), Arena()
        if shared.dynamic_bytes > function.most_shared:
            continue
        if launch.cooperative or shared.features.has_arena:
            resident = function.resident_blocks(threads, shared.dynamic_bytes)
            if launch.cooperative and resident < blocks:
                lack = "its cooperative grid no longer fits on the device"
                continue
            if shared.features.has_arena:
                arena = lay_out_arena(plan, shared, threads, cluster)
                arena = arena._replace(slots=max(min(resident, blocks) // cluster, 1))
        fits = True
        yield Placement(function, packing, shared, arena, {})
    if not fits:
        raise CapacityError(lack)


def _packing(variant: Variant, threads: int, blocks: int, cluster: int) -> Packing:
    plan, sites = variant.plan, len(variant.plan.program.sites)
    packing = Packing.of(sites, threads, blocks, cluster)
    if sites >= layout.MAX_SITES or blocks > 2**32 or packing.time_bits < _MIN_TIME_BITS:
        raise CapacityError("it has too many threads and instructions to number")
    if has_reader_sets(plan):  # a word of one has a time, a site, a flag and 32 lanes
        packing = packing.with_time_bits(31 - sites.bit_length())
    if Feature.ASYNC in plan.features:
        packing = packing.with_time_bits(layout.COPY_TIME_BITS)
    return packing
