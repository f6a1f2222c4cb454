"""Unions of address ranges, stored as one sorted array of alternating starts and ends."""

import bisect
from array import array
from collections.abc import Iterable

Span = tuple[int, int]  # a start and an end


def merged(spans: Iterable[Span]) -> "array[int]":
    """Return the bounds of the union of sorted spans. Adjacent spans stay separate."""
    bounds = array("q")
    for start, end in spans:
        if bounds and start < bounds[-1]:
            bounds[-1] = max(bounds[-1], end)
        elif start < end:
            bounds.extend((start, end))
    return bounds


def overlapped(bounds: "array[int]", span: Span) -> tuple[slice, Span]:
    """Return the slice of `bounds` whose ranges overlap the span, and their union with the span."""
    first = bisect.bisect_right(bounds, span[0]) // 2 * 2
    last = (bisect.bisect_left(bounds, span[1]) + 1) // 2 * 2
    if first < last:
        span = min(span[0], bounds[first]), max(span[1], bounds[last - 1])
    return slice(first, last), span


class Coverage:
    """The union of a changing set of spans. They may overlap or repeat, but must not be empty."""

    def __init__(self) -> None:
        self.bounds = array("q")
        self._spans: list[Span] = []

    def add(self, span: Span) -> None:
        bisect.insort(self._spans, span)
        where, union = overlapped(self.bounds, span)
        self.bounds[where] = array("q", union)

    def remove(self, span: Span) -> None:
        del self._spans[bisect.bisect_left(self._spans, span)]
        where, union = overlapped(self.bounds, span)
        first, last = (bisect.bisect_left(self._spans, (each,)) for each in union)
        self.bounds[where] = merged(self._spans[first:last])
