"""Lays out a block's dynamic shared memory: the kernel's own bytes, and then the checker's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from warpstore.backends.protocol import Backend, Launch
from warpstore.checker import layout
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.layout import LINE_BYTES, Feature, Space

_COARSE = Feature.COARSE_CELLS | Feature.COARSE_READERS | Feature.COARSE_IN_ARENA


class SharedLayout(NamedTuple):
    features: Feature  # the plan's, and those that say where the state lies
    cells: int
    dynamic_bytes: int
    state_bytes: int  # of the coarse cells, the threads and the block, which lie at the end
    coarse_cells: int = 0


def shared_layouts(plan: Plan, launch: Launch, backend: Backend) -> Iterator[SharedLayout]:
    """Yield the layouts of a block's dynamic shared memory that may fit, from the fastest.

    What a layout leaves out goes to the arena: first the fine cells, and then the threads' state.
    """
    variables = plan.program.shared_variables
    room = backend.block_shared - sum(each.nbytes for each in variables)
    # The CPU device leaves gaps between variables.
    gap = 1536 if backend.is_emulated else 0
    extent = launch.shared + 128 + sum(each.nbytes + each.alignment + gap for each in variables)
    # Cells with no readers cost little in the arena, and are not worth the room of a second block.
    spare = backend.block_shared // 2 * (extent < backend.block_shared // 2)
    for each in _layouts(plan, launch, extent):
        has_only_writes = each.features & _COARSE == Feature.COARSE_CELLS
        if each.dynamic_bytes <= room - spare * has_only_writes:
            yield each


def _layouts(plan: Plan, launch: Launch, extent: int) -> Iterator[SharedLayout]:
    own, features = -(-launch.shared // 16) * 16, plan.features
    threads = (layout.THREAD_BYTES + cold_bytes(plan)) * math.prod(launch.block)
    state = threads + layout.BLOCK_BYTES + layout.COLD_BYTES
    sites, shift = plan.sites_in(Space.SHARED), plan.granule_shifts[Space.SHARED]
    # Coarse cells and the arena's start at address 0, below what the GPU reserves.
    whole = (extent // LINE_BYTES + 4) * LINE_BYTES * bool(sites)
    bare, cells = SharedLayout(features, 0, own + state, state), (extent >> shift | 1) + 1
    # A plain write replaces all that its cell holds, so such cells need no extras.
    heads_only = all(site.writes and not site.strength for site in sites)
    cell_bytes = cells * (layout.HEAD_BYTES + layout.EXTRAS_BYTES * (not heads_only))

    def near(start: SharedLayout) -> SharedLayout:
        return start._replace(cells=cells, dynamic_bytes=start.dynamic_bytes + cell_bytes)

    def far(start: SharedLayout) -> SharedLayout:
        return start._replace(
            features=start.features | Feature.CELLS_IN_ARENA, cells=whole >> shift
        )

    coarse, distant = [], []
    if plan.coarse.sites:
        count = whole >> plan.coarse.shift
        with_coarse = features | Feature.COARSE_CELLS
        if plan.coarse.has_readers:
            with_coarse |= Feature.COARSE_READERS
        nbytes = state + count * (with_coarse.coarse_bytes + 1)
        alone = SharedLayout(with_coarse, 0, own + nbytes, nbytes, count)
        coarse = [alone] if len(plan.coarse.sites) == len(sites) else [near(alone), far(alone)]
        both = with_coarse | Feature.COARSE_IN_ARENA
        distant = [far(bare._replace(features=both, coarse_cells=count))]
    if not sites:
        yield bare
    elif Feature.CELLS_IN_ARENA in features:
        yield far(bare)
    else:
        prefers_coarse = plan.coarse.shift > shift or features
        yield from [*coarse, near(bare)] if prefers_coarse else [near(bare), *coarse]
        yield from distant or [far(bare)]
        if not features:  # with no memory for an arena, the cells can be in shadow pages
            yield bare
    state = layout.BLOCK_BYTES
    yield far(SharedLayout(features | Feature.THREADS_IN_ARENA, 0, own + state, state))


def cold_bytes(plan: Plan) -> int:
    """Return how many bytes of a thread's `ColdState` the plan needs."""
    if plan.program.array_atomics:
        return layout.COLD_BYTES + layout.ELEMENT_BYTES
    if plan.tracked or plan.features:
        return layout.COLD_BYTES
    return 0 if plan.only_barriers else layout.UNTRACKED_COLD_BYTES
