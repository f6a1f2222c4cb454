"""Chooses the shared-memory sites that can use coarse cells. See device/coarse.cuh."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from warpstore.checker import layout
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Role, Shape

_SIZES = 4, 8, 16


class CoarseSites(NamedTuple):
    """Sites of one size, each with whether its accesses must be recorded."""

    sites: Mapping[int, bool] = {}
    shift: int = 0
    has_readers: bool = False  # whether a read is among those that are recorded


def coarse_sites(
    program: Program,
    tags: Mapping[int, int],
    granularity: int,
    is_overwritten: Callable[[int], bool],
) -> CoarseSites:
    """Return the sites of the commonest size. `tags` are those of the checked shared sites."""
    sites = program.sites
    near_warp_sync = program.flow.before(
        program.nodes_of(program.sites_with(Role.WARP_SYNC)), program.cuts
    )
    eligible = {}
    for number, tag in tags.items():
        site = sites[number]
        is_plain = site.space == "shared" and site.shape is Shape.FIXED and not site.strength
        if not is_plain or tag & layout.MAY_EXIT_EARLY or site.nbytes < granularity:
            continue
        if site.writes or not (
            tag & layout.SYNC_IN_BLOCK or program.nodes[number] in near_warp_sync
        ):
            eligible[number] = True
        elif is_overwritten(number):
            eligible[number] = False
    # A mark expires at a barrier, so every copy must be coarse.
    copies = {number for number in tags if sites[number].is_async}
    counts = Counter(sites[number].nbytes for number in copies or eligible)
    size = max(_SIZES, key=counts.__getitem__)
    chosen = {
        number: records for number, records in eligible.items() if sites[number].nbytes == size
    }
    if not copies <= chosen.keys() or len(sites) >= layout.COARSE_SITES:
        return CoarseSites()
    has_readers = any(records and not sites[number].writes for number, records in chosen.items())
    return CoarseSites(chosen, size.bit_length() - 1, has_readers)
