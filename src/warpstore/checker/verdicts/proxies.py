"""Finds the ordered pairs that still race, since one takes a second path to memory."""

import itertools

import numpy as np

from warpstore.checker import layout
from warpstore.checker.layout import Queue, Space
from warpstore.checker.verdicts.loops import Bools, Ints, lower_bound
from warpstore.checker.verdicts.order import Order
from warpstore.checker.verdicts.reachability import TooMuchWork
from warpstore.checker.verdicts.trace import NONCOHERENT, PROXIED, Pairs, Trace

_BATCH, _MAX_BATCHES = 1 << 18, 64  # a batch counts queries


def are_stale(trace: Trace, pairs: Pairs) -> Bools:
    """Return whether each ordered pair is a write and then an `ld.global.nc`."""
    return np.asarray(trace.site_traits[pairs.later.site] & NONCOHERENT != 0)


def lack_proxy_fence(trace: Trace, order: Order, pairs: Pairs) -> Bools:
    """Return whether each ordered pair is a generic write and then a proxied access, unfenced."""
    earlier, later = pairs.earlier, pairs.later
    lacking: Bools = (earlier.kind & 1 != 0) & (trace.site_queues[earlier.site] <= Queue.COPIES)
    lacking &= trace.site_traits[later.site] & PROXIED != 0
    records = trace.where(layout.PROXY_FENCE)
    for space in (Space.GLOBAL, Space.SHARED):
        fences = records[trace.detail[records] >> space & 1 != 0]
        if not len(fences):
            continue
        in_space = pairs.place >> layout.SPACE_SHIFT == space
        # The fence is nearly always the nearest in one side's thread or block.
        for field, is_after in itertools.product(("thread", "block"), (True, False)):
            some = pairs.take(chosen := lacking & in_space)
            nearest = _nearest(trace, fences, some, field, is_after)
            lacking[chosen] = ~_lie_between(trace, order, nearest, some)
        chosen = lacking & in_space
        lacking[chosen] = ~_have_any_between(trace, order, fences, pairs.take(chosen))
    return lacking


def _lie_between(trace: Trace, order: Order, fences: Ints, pairs: Pairs) -> Bools:
    """Return whether each fence happens after its pair's write, and before its later access."""
    found: Bools = (fences >= 0) & (fences < pairs.record)
    records = fences[found]
    first_half = pairs.take(found)._replace(later=trace.entries.take(records), record=records)
    found[found] = order.holds(first_half)
    second_half = pairs.take(found)._replace(earlier=trace.entries.take(fences[found]))
    found[found] = order.holds(second_half)
    return found


def _have_any_between(trace: Trace, order: Order, fences: Ints, pairs: Pairs) -> Bools:
    """Try every fence for each pair. Once a pair has none, skip the rest at its two sites."""
    found, pending = np.zeros(len(pairs.place), np.bool_), np.arange(len(pairs.place))
    sites = pairs.earlier.site * layout.MAX_SITES + pairs.later.site
    for _ in range(_MAX_BATCHES):
        if not len(pending):
            break
        batch, pending = np.split(pending, [max(_BATCH // len(fences), 1)])
        repeated = pairs.take(batch.repeat(len(fences)))
        between = _lie_between(trace, order, np.tile(fences, len(batch)), repeated)
        found[batch] = between.reshape(len(batch), -1).any(axis=1)
        pending = pending[~np.isin(sites[pending], sites[batch[~found[batch]]])]
    if len(pending):
        raise TooMuchWork
    return found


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
