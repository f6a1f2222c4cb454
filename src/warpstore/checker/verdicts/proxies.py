"""Finds the pairs that happens-before orders, and that still race through a second path to memory."""

import numpy as np

from warpstore.checker import layout
from warpstore.checker.layout import Queue, Space
from warpstore.checker.verdicts.loops import Bools, Ints, lower_bound
from warpstore.checker.verdicts.order import Order
from warpstore.checker.verdicts.trace import NONCOHERENT, PROXIED, Pairs, Trace


def are_stale(trace: Trace, pairs: Pairs) -> Bools:
    """Return whether each ordered pair is a write and then an `ld.global.nc`."""
    return np.asarray(trace.site_traits[pairs.later.site] & NONCOHERENT != 0)


def lack_proxy_fence(trace: Trace, order: Order, pairs: Pairs) -> Bools:
    """Return whether each ordered pair is a generic write and then a proxied access, unfenced.

    The fences that are tried are the nearest in each side's thread, and in each side's block.
    """
    earlier, later = pairs.earlier, pairs.later
    lacking: Bools = (earlier.kind & 1 != 0) & (trace.site_queues[earlier.site] <= Queue.COPIES)
    lacking &= trace.site_traits[later.site] & PROXIED != 0
    records = trace.where(layout.PROXY_FENCE)
    for space in (Space.GLOBAL, Space.SHARED):
        fences = records[trace.detail[records] >> space & 1 != 0]
        for field in ("thread", "block"):
            for is_after in (True, False):
                chosen = np.flatnonzero(lacking & (pairs.place >> layout.SPACE_SHIFT == space))
                between = _nearest(trace, fences, pairs.take(chosen), field, is_after)
                chosen, between = chosen[between >= 0], between[between >= 0]
                some, fence = pairs.take(chosen), trace.entries.take(between)
                before = order.holds(some._replace(later=fence, record=between))
                lacking[chosen] = ~(before & order.holds(some._replace(earlier=fence)))
    return lacking


def _nearest(trace: Trace, fences: Ints, pairs: Pairs, field: str, is_after: bool) -> Ints:
    """Return the first fence after each write, or the last before each later access, or -1."""
    groups = getattr(trace.entries, field)[fences]
    if is_after:
        # Another thread's fence at the write's own time cannot follow it.
        start = pairs.earlier.time + (field == "block")
        keys, shift = trace.time_key(groups, trace.entries.time[fences]), trace.packing.time_bits
        wanted = trace.time_key(getattr(pairs.earlier, field), start)
    else:
        shift = len(trace).bit_length()
        keys = groups << shift | len(trace) - fences
        wanted = getattr(pairs.later, field) << shift | len(trace) - pairs.record
    order = np.argsort(keys, kind="stable")
    return np.asarray(np.append(fences[order], -1)[lower_bound(keys[order], wanted, shift)])
