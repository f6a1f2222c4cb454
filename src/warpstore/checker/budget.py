"""How much memory a checked launch gets, in each block and on the device."""

import math
from typing import NamedTuple

from warpstore.backends.protocol import Backend, Launch
from warpstore.checker import layout
from warpstore.checker.analysis.plan import ARRAYS, Plan
from warpstore.checker.analysis.provenance import ANYWHERE, SHARED
from warpstore.checker.layout import Space

# With no `memory` option: the least for a kernel that may reach anywhere, and the most for any.
_OPEN_ENDED_BYTES, MOST_BYTES = 1 << 30, 16 << 30
_OPEN_ENDED_A_THREAD = 256
_SPARE_PAGES = 256  # for accesses that stray
_LEAST_LOG_BYTES = 256 << 20
_MOST_RECORDS = 1 << 30
# With no release, this many events are logged: to tell who saw a write, or only to explain races.
_OBSERVING_EVENTS, _EXPLAINING_EVENTS = 1 << 17, 1 << 12
_TABLE_WORDS_A_PAGE = 4  # at most
_PAGE_COST = layout.PAGE_CELLS * (layout.HEAD_BYTES + layout.EXTRAS_BYTES) + 8 * _TABLE_WORDS_A_PAGE


class SharedLayout(NamedTuple):
    cells: int
    dynamic_bytes: int


def lay_out_shared(plan: Plan, launch: Launch, backend: Backend, room: int) -> SharedLayout:
    """The cells of shared memory go there too if they fit in `room`, and else into pages."""
    own = -(-launch.shared // 16) * 16
    threads = (layout.THREAD_BYTES + rest_bytes(plan)) * math.prod(launch.block)
    fixed = own + threads + layout.BLOCK_BYTES + layout.REST_BYTES
    sites, variables = plan.sites_in(Space.SHARED), plan.program.shared_variables
    # The CPU device leaves gaps between variables.
    gap = 1536 if backend.is_emulated else 0
    extent = launch.shared + 128 + sum(each.nbytes + each.alignment + gap for each in variables)
    cells = (extent >> plan.granule_shifts[Space.SHARED] | 1) + 1 if sites else 0
    # A plain write leaves nothing else in its cell.
    alone = all(site.writes and not site.strength for site in sites)
    with_cells = fixed + cells * (layout.HEAD_BYTES + layout.EXTRAS_BYTES * (not alone))
    return SharedLayout(cells, with_cells) if with_cells <= room else SharedLayout(0, fixed)


def rest_bytes(plan: Plan) -> int:
    if plan.program.array_atomics:
        return layout.REST_BYTES + layout.ELEMENT_BYTES
    if plan.tracked or plan.program.copies:
        return layout.REST_BYTES
    return 0 if plan.only_barriers else layout.UNTRACKED_REST_BYTES


class Budget(NamedTuple):
    """How the memory is shared out. Windows take the first pages."""

    windows: list[tuple[range, int]]  # the addresses of each, and its first page
    first_page: int
    pages: int
    records: int
    tracked_events: int

    @property
    def table_words(self) -> int:
        return 1 << (self.pages * _TABLE_WORDS_A_PAGE // 2).bit_length()


def budget(
    plan: Plan, launch: Launch, allocations: list[range], shared: SharedLayout, memory: int | None
) -> Budget:
    """A launch gets pages for all that it can reach, if that is known and within the cap."""
    threads = math.prod(launch.grid) * math.prod(launch.block)
    available = (memory or MOST_BYTES) - layout.HEADER_BYTES
    most_pages = min(available * 3 // 4 // _PAGE_COST, layout.MOST_PAGES)
    page = layout.PAGE_CELLS << plan.granule_shifts[Space.GLOBAL]
    needs = {each: len(allocations[each]) // page + 2 for each in plan.reached if each >= 0}
    wanted = _SPARE_PAGES + sum(needs.values())
    if plan.reached & {ANYWHERE, ARRAYS} or (SHARED in plan.reached and not shared.cells):
        wanted += (memory or max(_OPEN_ENDED_BYTES, _OPEN_ENDED_A_THREAD * threads)) // _PAGE_COST
    pages, windows, first_page = min(wanted, most_pages), [], 0
    # A window pays for its whole allocation, so there are none if memory is short.
    roomy = 2 * sum(needs.values()) <= most_pages or wanted <= most_pages
    for each in plan.windows:
        windows.append((allocations[each] if roomy else range(0), first_page))
        first_page += needs[each] * roomy
    log_bytes = available - pages * _PAGE_COST
    if memory is None:
        log_bytes = min(log_bytes, max(_LEAST_LOG_BYTES, pages * _PAGE_COST // 3))
    records = min(log_bytes // layout.RECORD.itemsize, _MOST_RECORDS)
    events = (
        records if plan.releases else _OBSERVING_EVENTS if plan.observable else _EXPLAINING_EVENTS
    )
    tracked = min(events, records) if plan.tracked else 0
    return Budget(windows, first_page, pages - first_page, records, tracked)
