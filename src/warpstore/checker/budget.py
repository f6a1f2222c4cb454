"""Sizes the checker's memory for a launch: shared memory per block, and global memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from warpstore.backends.protocol import Backend, Launch
from warpstore.checker import layout
from warpstore.checker.analysis.plan import ARRAYS, Plan
from warpstore.checker.analysis.provenance import ANYWHERE, SHARED
from warpstore.checker.arena import LINE_BYTES, Arena
from warpstore.checker.layout import Feature, Space
from warpstore.errors import CapacityError

# With no `memory` option: the minimum if a kernel may access any address, and the maximum for all.
_UNBOUNDED_BYTES, MAX_BYTES = 1 << 30, 16 << 30
_UNBOUNDED_BYTES_PER_THREAD = 256
_SPARE_PAGES = 256  # for accesses outside the known allocations
_MIN_LOG_BYTES = 256 << 20
_MAX_RECORDS = 1 << 30
# Events logged for a kernel with no release: to find who saw a write, or only to explain races.
_OBSERVING_EVENTS, _EXPLAINING_EVENTS = 1 << 17, 1 << 12
# Those logged for its barriers and copies, in case the device leaves a pair to the host.
_BARRIER_EVENTS = 1 << 16
_TABLE_WORDS_PER_PAGE = 4  # at most
_PAGE_COST = (
    layout.PAGE_CELLS * (layout.HEAD_BYTES + layout.EXTRAS_BYTES) + 8 * _TABLE_WORDS_PER_PAGE
)


class SharedLayout(NamedTuple):
    features: Feature  # the plan's, and those that say where the state lies
    cells: int
    dynamic_bytes: int
    state_bytes: int  # of the threads and the block, which the hooks find from the end


def shared_layouts(plan: Plan, launch: Launch, backend: Backend) -> Iterator[SharedLayout]:
    """Yield the layouts of a block's dynamic shared memory that may fit, from the fastest.

    What a layout leaves out goes to the arena: first the shadow cells, and then the threads' state.
    The last but one has the cells in shadow pages, for a launch with no memory for an arena.
    """
    own, features = -(-launch.shared // 16) * 16, plan.features
    threads = (layout.THREAD_BYTES + cold_bytes(plan)) * math.prod(launch.block)
    state = threads + layout.BLOCK_BYTES + layout.COLD_BYTES
    sites, variables = plan.sites_in(Space.SHARED), plan.program.shared_variables
    room = backend.block_shared - sum(each.nbytes for each in variables)
    # The CPU device leaves gaps between variables.
    gap = 1536 if backend.is_emulated else 0
    extent = launch.shared + 128 + sum(each.nbytes + each.alignment + gap for each in variables)
    shift = plan.granule_shifts[Space.SHARED]
    if not sites:
        yield from [SharedLayout(features, 0, own + state, state)] * (own + state <= room)
    elif Feature.CELLS_IN_ARENA not in features:
        # A plain write replaces all that its cell holds, so such cells need no extras.
        heads_only = all(site.writes and not site.strength for site in sites)
        cells = (extent >> shift | 1) + 1
        total = own + state + cells * (layout.HEAD_BYTES + layout.EXTRAS_BYTES * (not heads_only))
        yield from [SharedLayout(features, cells, total, state)] * (total <= room)
    # In the arena the cells start at address 0, below what the GPU reserves.
    cells = (extent // LINE_BYTES + 3) * LINE_BYTES >> shift if sites else 0
    in_arena = features | Feature.CELLS_IN_ARENA
    if sites and own + state <= room:
        yield SharedLayout(in_arena, cells, own + state, state)
        yield from [SharedLayout(features, 0, own + state, state)] * (not features)
    state = layout.BLOCK_BYTES
    yield SharedLayout(in_arena | Feature.THREADS_IN_ARENA, cells, own + state, state)


def cold_bytes(plan: Plan) -> int:
    """Return how many bytes of a thread's `ColdState` the plan needs."""
    if plan.program.array_atomics:
        return layout.COLD_BYTES + layout.ELEMENT_BYTES
    if plan.tracked or plan.features:
        return layout.COLD_BYTES
    return 0 if plan.only_barriers else layout.UNTRACKED_COLD_BYTES


class Budget(NamedTuple):
    """How global memory is split between shadow pages and the log. Windows come first."""

    windows: list[tuple[range, int]]  # the addresses of each, and its first page
    first_page: int
    pages: int
    records: int
    tracked_events: int
    arena: Arena

    @property
    def table_words(self) -> int:
        return 1 << (self.pages * _TABLE_WORDS_PER_PAGE // 2).bit_length()


def budget(
    plan: Plan,
    launch: Launch,
    allocations: list[range],
    shared: SharedLayout,
    arena: Arena,
    memory: int | None,
) -> Budget:
    """Budget shadow pages for all the memory that a launch can reach, up to the `memory` limit."""
    threads = math.prod(launch.grid) * math.prod(launch.block)
    available = (memory or MAX_BYTES) - layout.HEADER_BYTES
    if (arena_bytes := arena.total_zeroed + arena.total_scratch) > available * 3 // 4:
        raise CapacityError(f"its blocks' state takes {arena_bytes} bytes; raise the memory option")
    available -= arena_bytes
    max_pages = min(available * 3 // 4 // _PAGE_COST, layout.MAX_PAGES)
    page = layout.PAGE_CELLS << plan.granule_shifts[Space.GLOBAL]
    needs = {each: len(allocations[each]) // page + 2 for each in plan.reached if each >= 0}
    wanted = _SPARE_PAGES + sum(needs.values())
    if plan.reached & {ANYWHERE, ARRAYS} or (SHARED in plan.reached and not shared.cells):
        wanted += (
            memory or max(_UNBOUNDED_BYTES, _UNBOUNDED_BYTES_PER_THREAD * threads)
        ) // _PAGE_COST
    pages, windows, first_page = min(wanted, max_pages), [], 0
    # A window shadows its whole allocation, so there are none if memory is short.
    has_windows = 2 * sum(needs.values()) <= max_pages or wanted <= max_pages
    for each in plan.windows:
        windows.append((allocations[each] if has_windows else range(0), first_page))
        first_page += needs[each] * has_windows
    log_bytes = available - pages * _PAGE_COST
    if memory is None:
        log_bytes = min(log_bytes, max(_MIN_LOG_BYTES, pages * _PAGE_COST // 3))
    records = min(log_bytes // layout.RECORD.itemsize, _MAX_RECORDS)
    events = (
        records if plan.releases else _OBSERVING_EVENTS if plan.observable else _EXPLAINING_EVENTS
    )
    tracked = min(max(events * bool(plan.tracked), _BARRIER_EVENTS * bool(plan.features)), records)
    return Budget(windows, first_page, pages - first_page, records, tracked, arena)
