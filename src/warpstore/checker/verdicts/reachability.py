"""Whether one node of a graph leads to another, for many pairs at once.

A sweep carries a bit for each of a batch of nodes over the stretch of the graph that their pairs
span. It goes up from the sources or down from the targets, whichever is less work.
"""

import numpy as np

from warpstore.checker.verdicts.happens_before import Nodes
from warpstore.checker.verdicts.loops import Bools, Ints, numbered, sized

MOST_STEPS = 20_000_000_000

_BATCH = 62


class TooMuchWork(Exception):
    pass


def reaches(edges: Nodes, sources: Ints, targets: Ints) -> Bools:
    """No source is past its target."""
    if not len(sources):
        return np.zeros(0, np.bool_)
    ways = [_batches(starts, sources, targets) for starts in (sources, targets)]
    steps = [int((highs - lows).sum()) for *_, lows, highs in ways]
    if min(steps) > MOST_STEPS:
        raise TooMuchWork
    downwards = steps[1] < steps[0]
    order, ranks, bounds, lows, highs = ways[downwards]
    starts, ends = (targets, sources) if downwards else (sources, targets)
    found = np.zeros(len(sources), np.bool_)
    sweep = sized(_sweep, min(steps) + len(sources))
    found[order] = sweep(edges, starts[order], ends[order], ranks, bounds, lows, highs, downwards)
    return found


def _batches(starts: Ints, sources: Ints, targets: Ints) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    order = np.argsort(starts, kind="stable")
    ranks, distinct = numbered(starts[order])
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
    downwards: bool,
) -> Bools:
    found = np.zeros(len(starts), np.bool_)
    masks = np.zeros(len(edges), np.int64)
    for batch in range(len(lows)):
        low, high = lows[batch], highs[batch]
        masks[low:high] = 0
        for pair in range(bounds[batch], bounds[batch + 1]):
            masks[starts[pair]] |= 1 << bits[pair]
        for step in range(high - low):
            node = high - 1 - step if downwards else low + step
            for side in range(2):
                before = edges[node, side]
                if before >= low:
                    if downwards:
                        masks[before] |= masks[node]
                    else:
                        masks[node] |= masks[before]
        for pair in range(bounds[batch], bounds[batch + 1]):
            found[pair] = masks[ends[pair]] >> bits[pair] & 1
    return found
