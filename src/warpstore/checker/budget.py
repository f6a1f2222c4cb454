"""Sizes the checker's global memory for a launch: shadow pages and the log."""

from typing import NamedTuple

from warpstore.checker import layout
from warpstore.checker.analysis.plan import ARRAYS, Plan
from warpstore.checker.analysis.provenance import ANYWHERE, SHARED
from warpstore.checker.arena import Arena
from warpstore.checker.layout import Space
from warpstore.checker.shared_layout import SharedLayout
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


class Budget(NamedTuple):
    """How global memory is split between shadow pages and the log. Windows come first."""

    windows: list[tuple[int, int]]  # the allocation of each, and its first page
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
    threads: int,
    sizes: tuple[int, ...],
    shared: SharedLayout,
    arena: Arena,
    memory: int | None,
) -> Budget:
    """Budget shadow pages for allocations of these sizes, up to the `memory` limit."""
    available = (memory or MAX_BYTES) - layout.HEADER_BYTES
    if (arena_bytes := arena.total_zeroed + arena.total_scratch) > available * 3 // 4:
        raise CapacityError(f"its blocks' state takes {arena_bytes} bytes; raise the memory option")
    available -= arena_bytes
    max_pages = min(available * 3 // 4 // _PAGE_COST, layout.MAX_PAGES)
    page = layout.PAGE_CELLS << plan.granule_shifts[Space.GLOBAL]
    needs = {each: sizes[each] // page + 2 for each in plan.reached if each >= 0}
    wanted = _SPARE_PAGES + sum(needs.values())
    if plan.reached & {ANYWHERE, ARRAYS} or (
        SHARED in plan.reached and not (shared.cells or shared.coarse_cells)
    ):
        wanted += (
            memory or max(_UNBOUNDED_BYTES, _UNBOUNDED_BYTES_PER_THREAD * threads)
        ) // _PAGE_COST
    pages, windows, first_page = min(wanted, max_pages), [], 0
    # A window shadows its whole allocation, so there are none if memory is short.
    if 2 * sum(needs.values()) <= max_pages or wanted <= max_pages:
        for each in plan.windows:
            windows.append((each, first_page))
            first_page += needs[each]
    log_bytes = available - pages * _PAGE_COST
    if memory is None:
        log_bytes = min(log_bytes, max(_MIN_LOG_BYTES, pages * _PAGE_COST // 3))
    records = min(log_bytes // layout.RECORD.itemsize, _MAX_RECORDS)
    events = (
        records if plan.releases else _OBSERVING_EVENTS if plan.observable else _EXPLAINING_EVENTS
    )
    tracked = min(max(events * bool(plan.tracked), _BARRIER_EVENTS * bool(plan.features)), records)
    return Budget(windows, first_page, pages - first_page, records, tracked, arena)
