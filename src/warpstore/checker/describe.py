"""Turns verdicts on pairs of accesses into findings, one for each pair of source lines."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from warpstore.backends.protocol import Dim3
from warpstore.checker import layout
from warpstore.checker.advice import advice_for
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Role
from warpstore.checker.findings import Access, Finding, lines_of
from warpstore.checker.layout import Packing, Space, Strength, unravel
from warpstore.checker.variants import cluster_of, spans_of
from warpstore.checker.verdicts.judge import Verdict
from warpstore.checker.verdicts.loops import Bools, Ints
from warpstore.checker.verdicts.trace import Entries, Pairs
from warpstore.ptx.names import readable
from warpstore.runtime.observer import Request, Span

# One fix must cover every race between two lines, so the race that lacks the most synchronisation
# names the finding. With a truncated log, though, a race may only seem to have no handoff.
_HANDOFFS = ("missing-release", "missing-acquire", "narrow-scope")
_BEFORE_ALL = ("divergent-barrier", "out-of-bounds", "missing-async-wait")
_AFTER_ALL = ("missing-proxy-fence", "stale-read")
_BY_NEED = ("missing-lock", "unsynchronized", *_HANDOFFS, "missing-warp-sync")
_BY_EVIDENCE = ("missing-lock", *_HANDOFFS, "unsynchronized", "missing-warp-sync")


class Describer:
    def __init__(
        self, request: Request, program: Program, packing: Packing, mirror: np.void
    ) -> None:
        self._request, self._program = request, program
        self._packing, self._mirror = packing, mirror
        self._spans = spans_of(request)

    def is_user_memory(self, places: Ints) -> Bools:
        """Return which places lie in the launch's arguments or variables."""
        found = np.zeros(len(places), np.bool_)
        for span in self._spans:
            found |= (span.address <= places) & (places < span.address + span.nbytes)
        return found

    def findings(self, verdicts: Iterable[Verdict], log_is_complete: bool) -> list[Finding]:
        ranks = (*_BEFORE_ALL, *(_BY_NEED if log_is_complete else _BY_EVIDENCE), *_AFTER_ALL)
        found = [each for verdict in verdicts for each in self._by_sites(verdict)]
        merged: dict[object, Finding] = {}
        for finding in sorted(found, key=lambda each: (each.severity, ranks.index(each.kind))):
            key = lines_of(finding), finding.kind in ("divergent-barrier", "out-of-bounds")
            first = merged.get(key, replace(finding, count=0))
            merged[key] = replace(first, count=first.count + finding.count)
        # The wait that a copy lacks before another line also keeps it from racing with itself.
        waits = [lines_of(each) for each in merged.values() if each.kind == "missing-async-wait"]
        return [
            each
            for each in merged.values()
            if not (
                any(lines_of(each) < lines for lines in waits) and each.kind == "missing-async-wait"
            )
        ]

    def _by_sites(self, verdict: Verdict) -> Iterator[Finding]:
        pairs = verdict.pairs
        keys = pairs.earlier.site * layout.MAX_SITES + pairs.later.site
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        counts = np.bincount(groups, pairs.counts, len(firsts))
        for index, count in zip(firsts.tolist(), counts.tolist(), strict=True):
            yield self._finding(verdict, pairs, index, int(count))

    def _finding(self, verdict: Verdict, pairs: Pairs, index: int, count: int) -> Finding:
        place, kernel = int(pairs.place[index]), self._request.kernel
        accesses = self._access(pairs.earlier, index), self._access(pairs.later, index)
        shared = place >> layout.SPACE_SHIFT == Space.SHARED
        buffer, offset = None, None
        if verdict.kind == "divergent-barrier":
            shared = bool(self._program.shared_variables)
        elif verdict.kind != "out-of-bounds":
            buffer, offset = self._locate(place)
        earlier, later = (
            self._program.sites[int(each.site[index])] for each in (pairs.earlier, pairs.later)
        )
        seed = self._request.launch.seed if kernel.runtime.backend.name == "cpu" else None
        space = "shared" if shared else "global"
        return Finding(
            verdict.kind,
            verdict.severity,
            space,
            count,
            accesses,
            kernel.name,
            buffer,
            offset,
            seed,
            advice=advice_for(verdict.kind, earlier, later, space),
        )

    def _access(self, entries: Entries, index: int) -> Access:
        program, launch, number = self._program, self._request.launch, int(entries.site[index])
        site, node = program.sites[number], program.nodes[number]
        op = "write" if site.writes else "read"
        if site.role is not Role.ACCESS:
            op = "exit" if entries.kind[index] < 0 else "barrier"
        elif site.strength >= Strength.BLOCK_ATOMIC:
            op = "atomic"
        rank = int(entries.thread[index]) % (
            1 << self._packing.block_shift - self._packing.thread_shift
        )
        frame = program.origins.user_frame(node)
        block, thread = (
            self._block_index(int(entries.block[index])),
            unravel(rank, launch.block),
        )
        return Access(
            frame.file, frame.line, frame.source, op, block, thread, program.origins.frames(node)
        )

    def _block_index(self, number: int) -> Dim3:
        launch = self._request.launch
        sizes = cluster_of(launch, self._program)
        cluster, rank = divmod(number, 1 << self._packing.rank_bits)
        x, y, z = map(operator.floordiv, launch.grid, sizes)
        starts = map(operator.mul, unravel(cluster, (x, y, z)), sizes)
        x, y, z = map(operator.add, starts, unravel(rank, sizes))
        return x, y, z

    def _locate(self, place: int) -> tuple[str | None, int]:
        """Return the name of the buffer that holds a place, if known, and the offset in it."""
        space, address = divmod(place, 1 << layout.SPACE_SHIFT)
        if space == Space.ARRAY:
            number, offset = divmod(address, 1 << layout.ARRAY_PLACE_SHIFT)
            identity = self._mirror["arrays"][number]
            return next((s.name for s in self._spans if s.address == identity), None), offset
        spans = self._spans
        if space == Space.SHARED:
            address %= 1 << layout.BLOCK_PLACE_SHIFT
            spans = list(self._shared_spans())
        # A coarse granule can start before its buffer.
        for slack in (0, 127):
            for span in spans:
                if span.address - slack <= address < span.address + span.nbytes:
                    return span.name, max(address - span.address, 0)
        return None, address

    def _shared_spans(self) -> Iterator[Span]:
        addresses = self._mirror["shared_variables"].tolist()
        for variable, address in zip(self._program.shared_variables, addresses, strict=False):
            nbytes = variable.nbytes or self._request.launch.shared
            name = readable(variable.name).rpartition("::")[2]
            yield Span(address % (1 << layout.BLOCK_PLACE_SHIFT), nbytes, name)
