"""Turns what the guards reported into findings, one for each kind and source line."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from warpstore.checker import findings
from warpstore.checker.analysis.provenance import Root
from warpstore.checker.findings import Finding, lines_of
from warpstore.checker.layout import Strength, unravel
from warpstore.checker.memory import layout, regions
from warpstore.checker.memory.accesses import Access
from warpstore.checker.memory.area import Example
from warpstore.checker.memory.layout import Event
from warpstore.checker.memory.plan import GuardPlan
from warpstore.ptx.names import readable
from warpstore.runtime.observer import Request, Span

# How far past its end an allocation is still named for a pointer of unknown origin.
_NEARBY = 4096


class Describer:
    def __init__(self, request: Request, plan: GuardPlan, bounds: Mapping[Root, Span]) -> None:
        self._request, self._plan, self._bounds = request, plan, bounds

    def findings(self, examples: Mapping[int, Example], races: Sequence[Finding]) -> list[Finding]:
        """Return the findings, without the uninitialised reads that one of `races` explains."""
        errors = [each for each in races if each.severity == "error"]
        reads = (each for each in self._unwritten(examples) if not _is_explained(each, errors))
        merged: dict[object, Finding] = {}
        for finding in sorted([*self._outside(examples), *reads], key=lambda each: each.severity):
            first = merged.get(key := (finding.kind, lines_of(finding)), replace(finding, count=0))
            merged[key] = replace(first, count=first.count + finding.count)
        return list(merged.values())

    def _outside(self, examples: Mapping[int, Example]) -> Iterator[Finding]:
        for access in self._plan.bounded:
            events = [Event.OUTSIDE, Event.STRAY] * bool(access.roots or access.is_anywhere)
            for event in events + [Event.OUTSIDE_SHARED] * bool(access.variables):
                if example := examples.get(self._plan.slot(access.node, event)):
                    is_mild = event is Event.STRAY and self._may_be_meant(access, example.address)
                    severity = "warning" if is_mild else "error"
                    yield self._finding("out-of-bounds", severity, access, event, example)

    def _unwritten(self, examples: Mapping[int, Example]) -> Iterator[Finding]:
        plan = self._plan
        used = {node for node in plan.uses.sinks if plan.slot(node, Event.USED) in examples}
        for access in plan.reads:
            for event in Event.UNWRITTEN, Event.UNWRITTEN_SHARED:
                example = examples.get(plan.slot(access.node, event))
                if example and (access.site.writes or used & plan.uses.sinks_of(access)):
                    yield self._finding("uninitialized-read", "warning", access, event, example)

    def _may_be_meant(self, access: Access, address: int) -> bool:
        """Return whether an access left a view, but not the array that it is a view of.

        That is legal, and seldom meant. It is never meant if it lands in a separate argument.
        """
        own, reach = [self._bounds[root] for root in access.roots], self._request.reach

        def is_own(span: Span) -> bool:
            return any(regions.overlap(span, each) for each in own)

        holders = [each for each in self._request.spans if regions.holds(each, address)]
        others = (each for each in reach.views.values() if regions.holds(each, address))
        return any(map(is_own, holders)) and all(map(is_own, others))

    def _finding(
        self, kind: str, severity: str, access: Access, event: Event, example: Example
    ) -> Finding:
        kernel, launch = self._request.kernel, self._request.launch
        origins, site = self._plan.accesses.program.origins, access.site
        op = "write" if site.writes else "read"
        op = "atomic" if site.strength >= Strength.BLOCK_ATOMIC else op
        frame = origins.user_frame(access.node)
        who = unravel(example.block, launch.grid), unravel(example.thread, launch.block)
        made = findings.Access(
            frame.file, frame.line, frame.source, op, *who, origins.frames(access.node)
        )
        is_shared = event in (Event.OUTSIDE_SHARED, Event.UNWRITTEN_SHARED)
        span, address = (
            self._in_shared(example.address)
            if is_shared
            else (self._in_global(access, example.address), example.address)
        )
        return Finding(
            kind,
            severity,
            "shared" if is_shared else "global",
            example.times,
            (made, made),
            kernel.name,
            span.name if span else None,
            address - (span.address if span else 0),
            launch.seed if kernel.runtime.backend.name == "cpu" else None,
        )

    def _in_shared(self, place: int) -> tuple[Span, int]:
        offset, number = divmod(place, 1 << 32)
        name, size = list(self._plan.accesses.sizes.items())[number]
        nbytes = self._request.launch.shared if size is None else size
        half = 1 << layout.SHARED_OFFSET_BITS - 1
        return Span(0, nbytes, readable(name).rpartition("::")[2]), (offset ^ half) - half

    def _in_global(self, access: Access, address: int) -> Span | None:
        def distance(span: Span) -> int:
            return max(span.address - address, address + 1 - span.address - span.nbytes, 0)

        spans = [self._bounds[root] for root in access.roots] or [
            each
            for each in regions.known_spans(self._request)
            if 0 <= address - each.address < each.nbytes + _NEARBY
        ]
        return min(spans, key=distance, default=None)


def _is_explained(read: Finding, races: Sequence[Finding]) -> bool:
    """Return whether a race may be why the read came before the write.

    Not every pair of lines that races has a finding, so any race in the same memory counts.
    """
    return any(
        lines_of(read) <= lines_of(race)
        or (race.space == read.space and race.buffer in (None, read.buffer))
        for race in races
    )
