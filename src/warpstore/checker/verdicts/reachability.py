"""Batched reachability queries on the happens-before graph.

A sweep propagates one bit for each node of a batch, over the range of nodes that the batch's
queries span. It runs forward from the sources or backward from the targets, whichever is cheaper.
"""

import numpy as np

from warpstore.checker.verdicts.happens_before import Nodes
from warpstore.checker.verdicts.loops import Bools, Ints, compiled_if_hot, dense_ranks

MAX_STEPS = 20_000_000_000

_BATCH = 62


class TooMuchWork(Exception):
    """The analysis would exceed its limit on steps or pairs."""


def reaches(edges: Nodes, sources: Ints, targets: Ints) -> Bools:
    """Return whether each source reaches its target. No source may exceed its target."""
    if not len(sources):
        return np.zeros(0, np.bool_)
    directions = [_batches(starts, sources, targets) for starts in (sources, targets)]
    steps = [int((highs - lows).sum()) for *_, lows, highs in directions]
    if min(steps) > MAX_STEPS:
        raise TooMuchWork
    backward = steps[1] < steps[0]
    order, ranks, bounds, lows, highs = directions[backward]
    starts, ends = (targets, sources) if backward else (sources, targets)
    found = np.zeros(len(sources), np.bool_)
    sweep = compiled_if_hot(_sweep, min(steps) + len(sources))
    found[order] = sweep(edges, starts[order], ends[order], ranks, bounds, lows, highs, backward)
    return found


def _batches(starts: Ints, sources: Ints, targets: Ints) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    order = np.argsort(starts, kind="stable")
    ranks, distinct = dense_ranks(starts[order])
    firsts = np.searchsorted(ranks, np.arange(0, distinct, _BATCH))
    lows = np.minimum.reduceat(sources[order], firsts)
    highs = np.maximum.reduceat(targets[order], firsts) + 1
    return order, ranks % _BATCH, np.append(firsts, len(order)), lows, highs


def _sweep(
    edges: Nodes,
    starts: Ints,
    ends: Ints,
    bits: Ints,
    bounds: Ints,
    lows: Ints,
    highs: Ints,
    backward: bool,
) -> Bools:
    found = np.zeros(len(starts), np.bool_)
    masks = np.zeros(len(edges), np.int64)
    for batch in range(len(lows)):
        low, high = lows[batch], highs[batch]
        masks[low:high] = 0
        for pair in range(bounds[batch], bounds[batch + 1]):
            masks[starts[pair]] |= 1 << bits[pair]
        for step in range(high - low):
            node = high - 1 - step if backward else low + step
            for side in range(2):
                before = edges[node, side]
                if before >= low:
                    if backward:
                        masks[before] |= masks[node]
                    else:
                        masks[node] |= masks[before]
        for pair in range(bounds[batch], bounds[batch + 1]):
            found[pair] = masks[ends[pair]] >> bits[pair] & 1
    return found
