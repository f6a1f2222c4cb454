"""The global memory that a launch may access, and the part that each pointer must stay in."""

import struct
from collections.abc import Iterable, Iterator

from warpstore.backends.protocol import Launch
from warpstore.checker.analysis.provenance import Root
from warpstore.runtime.observer import Request, Span


def address_in(launch: Launch, root: tuple[int, int]) -> int:
    position, offset = root
    return int.from_bytes(launch.parameters[position][offset : offset + 8], "little")


def bounds_of(request: Request, roots: Iterable[Root]) -> dict[Root, Span]:
    """Return the bounds of the roots that point to known memory."""
    found, views, variables = {}, request.reach.views, request.kernel.variables.spans
    for root in roots:
        if isinstance(root, str):
            span = variables.get(root)
        else:
            span = None if root[1] else views.get(root[0])
            if not span or not span.nbytes:  # an empty view may mark the end of another
                span = _around(request, address_in(request.launch, root)) or span
        if span:
            found[root] = span
    return found


def known_spans(request: Request) -> Iterator[Span]:
    yield from request.spans
    yield from request.kernel.variables.spans.values()
    yield from request.reach.others


def table_of(request: Request) -> bytes:
    """Return all known memory as a `Table` of guards.cu."""
    ends: list[int] = []
    for address, nbytes, _ in sorted(known_spans(request)):
        if ends and address <= ends[-1]:
            ends[-1] = max(ends[-1], address + nbytes)
        elif nbytes:
            ends += address, address + nbytes
    return struct.pack(f"<{len(ends) + 1}Q", len(ends) // 2, *ends)


def holds(span: Span, address: int) -> bool:
    return 0 <= address - span.address < span.nbytes


def overlap(a: Span, b: Span) -> bool:
    return a.address < b.address + b.nbytes and b.address < a.address + a.nbytes


def _around(request: Request, address: int) -> Span | None:
    """Return the spans that hold an address or end at it, as one. It may be an end pointer."""
    spans = [s for s in known_spans(request) if s.nbytes and 0 <= address - s.address <= s.nbytes]
    if len(spans) < 2:
        return spans[0] if spans else None
    start, end = min(s.address for s in spans), max(s.address + s.nbytes for s in spans)
    return Span(start, end - start, min(spans).name)
