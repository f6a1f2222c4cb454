"""Finds mixed-size atomics, which do not synchronise, and which end a release sequence.

A vector or packed access counts as one access for each scalar. The log has the first scalar's
address, so that is the one that synchronises.
"""

import re

import numpy as np

from warpstore.checker import layout
from warpstore.checker.analysis.sites import Site, type_of
from warpstore.checker.layout import Space
from warpstore.checker.verdicts.loops import Ints, dense_ranks
from warpstore.checker.verdicts.trace import Trace


def scalar_sizes(trace: Trace) -> Ints:
    """Return the bytes in a scalar of each logged read and write, and 0 for other records.

    An atomic on an array's element also gets 0: it acts on that element, whatever word it uses.
    """
    sites, sizes = trace.plan.program.sites, np.zeros(len(trace.site_traits), np.int64)
    for number in trace.plan.tracked:
        sizes[number] = _scalar_size(sites[number])
    sized = trace.are(layout.READ, layout.WRITE) & (
        trace.place >> layout.SPACE_SHIFT != Space.ARRAY
    )
    return np.asarray(sizes[trace.entries.site] * sized)


def clobbering_writes(trace: Trace, sizes: Ints) -> Ints:
    """Return each access's last earlier write of another size and address that overlaps it, or -1.

    A read is logged late, so it may not have seen that write. But nothing orders it before the
    write, so it could have.
    """
    found = np.full(len(trace), -1)
    distinct = (np.flatnonzero(np.bincount(sizes)[1:]) + 1).tolist()
    if len(distinct) < 2:
        return found
    sites = trace.plan.program.sites
    extents = np.array([0, *(site.nbytes for site in sites.values())])[trace.entries.site]
    for size in distinct:
        accesses = np.flatnonzero(sizes == size)
        others = np.flatnonzero((trace.kind == layout.WRITE) & (sizes != size) & (sizes > 0))
        for extent in np.unique(extents[others]).tolist():
            # Accesses are aligned to their size, so two overlap if the larger contains the smaller.
            writes = others[extents[others] == extent]
            last = _last_before(trace.place // max(size, extent), writes, accesses)
            found[accesses] = np.maximum(found[accesses], last)
    return np.where(trace.place[found] == trace.place, -1, found)


def _last_before(keys: Ints, candidates: Ints, records: Ints) -> Ints:
    """Return the last of the candidates before each record that has the same key, or -1."""
    both = np.concatenate([candidates, records])
    ranked = dense_ranks(keys[both])[0] * len(keys) + both
    ordered, wanted = np.sort(ranked[: len(candidates)]), ranked[len(candidates) :]
    last = np.append(ordered, -1)[np.searchsorted(ordered, wanted) - 1]
    return np.where(last // len(keys) == wanted // len(keys), last % len(keys), -1)


def _scalar_size(site: Site) -> int:
    bits = re.search(r"\d+", type_of(site.instruction))
    return int(bits[0]) // 8 if bits else 0
