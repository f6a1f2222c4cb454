"""Sizes the checker's memory for a launch: shared memory per block, and global memory."""

import math
from typing import NamedTuple

from warpstore.backends.protocol import Backend, Launch
from warpstore.checker import layout
from warpstore.checker.analysis.plan import ARRAYS, Plan
from warpstore.checker.analysis.provenance import ANYWHERE, SHARED
from warpstore.checker.layout import Space

# With no `memory` option: the minimum if a kernel may access any address, and the maximum for all.
_UNBOUNDED_BYTES, MAX_BYTES = 1 << 30, 16 << 30
_UNBOUNDED_BYTES_PER_THREAD = 256
_SPARE_PAGES = 256  # for accesses outside the known allocations
_MIN_LOG_BYTES = 256 << 20
_MAX_RECORDS = 1 << 30
# Events logged for a kernel with no release: to find who saw a write, or only to explain races.
_OBSERVING_EVENTS, _EXPLAINING_EVENTS = 1 << 17, 1 << 12
_TABLE_WORDS_PER_PAGE = 4  # at most
_PAGE_COST = (
    layout.PAGE_CELLS * (layout.HEAD_BYTES + layout.EXTRAS_BYTES) + 8 * _TABLE_WORDS_PER_PAGE
)


class SharedLayout(NamedTuple):
    cells: int
    dynamic_bytes: int
    state_bytes: int  # of the threads and the block, which the hooks find from the end


def lay_out_shared(plan: Plan, launch: Launch, backend: Backend, limit: int) -> SharedLayout:
    """Lay out a block's dynamic shared memory.

    The shadow cells of shared memory are included if the total is within `limit`. Otherwise they go
    into shadow pages in global memory.
    """
    own = -(-launch.shared // 16) * 16
    threads = (layout.THREAD_BYTES + cold_bytes(plan)) * math.prod(launch.block)
    fixed = own + threads + layout.BLOCK_BYTES + layout.COLD_BYTES
    sites, variables = plan.sites_in(Space.SHARED), plan.program.shared_variables
    # The CPU device leaves gaps between variables.
    gap = 1536 if backend.is_emulated else 0
    extent = launch.shared + 128 + sum(each.nbytes + each.alignment + gap for each in variables)
    cells = (extent >> plan.granule_shifts[Space.SHARED] | 1) + 1 if sites else 0
    # A plain write replaces all that its cell holds, so such cells need no extras.
    heads_only = all(site.writes and not site.strength for site in sites)
    with_cells = fixed + cells * (layout.HEAD_BYTES + layout.EXTRAS_BYTES * (not heads_only))
    cells, total = (cells, with_cells) if with_cells <= limit else (0, fixed)
    return SharedLayout(cells, total, fixed - own)


def cold_bytes(plan: Plan) -> int:
    """Return how many bytes of a thread's `ColdState` the plan needs."""
    if plan.program.array_atomics:
        return layout.COLD_BYTES + layout.ELEMENT_BYTES
    if plan.tracked or plan.program.copies:
        return layout.COLD_BYTES
    return 0 if plan.only_barriers else layout.UNTRACKED_COLD_BYTES


class Budget(NamedTuple):
    """How global memory is split between shadow pages and the log. Windows come first."""

    windows: list[tuple[range, int]]  # the addresses of each, and its first page
    first_page: int
    pages: int
    records: int
    tracked_events: int

    @property
    def table_words(self) -> int:
        return 1 << (self.pages * _TABLE_WORDS_PER_PAGE // 2).bit_length()


def budget(
    plan: Plan, launch: Launch, allocations: list[range], shared: SharedLayout, memory: int | None
) -> Budget:
    """Budget shadow pages for all the memory that a launch can reach, up to the `memory` limit."""
    threads = math.prod(launch.grid) * math.prod(launch.block)
    available = (memory or MAX_BYTES) - layout.HEADER_BYTES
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
    tracked = min(events, records) if plan.tracked else 0
    return Budget(windows, first_page, pages - first_page, records, tracked)
