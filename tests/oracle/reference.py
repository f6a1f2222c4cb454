"""A slow race detector that follows the PTX memory model and shares nothing with the checker."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import pairwise

from oracle.causality import Causality
from oracle.events import Access, CopiesArrive, PhaseArrive, PhaseWait

RACE = "race"  # stands for every kind of finding but the next three
NO_WAIT, NO_PROXY_FENCE, STALE = "missing-async-wait", "missing-proxy-fence", "stale-read"


@dataclass
class Verdict:
    """What the reference says of one trace. A location is (space, block or None, byte)."""

    races: dict = field(default_factory=dict)  # pairs of lines, lower line first, by location
    touched: dict = field(default_factory=dict)  # lines, by location
    # By pair of lines. It also has the pairs that the model lets a checker report or pass.
    kinds: dict = field(default_factory=lambda: defaultdict(set))
    asynchronous: set = field(default_factory=set)  # lines

    @property
    def pairs(self):
        return set().union(*self.races.values())


def judge(trace, cluster_size=1):
    accesses = {at: event for at, event in enumerate(trace) if isinstance(event, Access)}
    verdict = Verdict(asynchronous={each.line for each in accesses.values() if each.engine})
    rules = cache(lambda space: Rules(Causality(trace, space, cluster_size)))
    for (space, block), addresses, positions in segments(accesses):
        pairs, is_written = set(), any(trace[at].kind != "load" for at in positions)
        for pair, kinds, is_certain in rules(space).faults(positions) if is_written else ():
            verdict.kinds[pair] |= kinds
            if is_certain:
                pairs.add(pair)
        locations = [(space, block, address) for address in addresses]
        verdict.touched |= dict.fromkeys(locations, frozenset(trace[at].line for at in positions))
        if pairs:
            verdict.races |= dict.fromkeys(locations, pairs)
    widen_reads(verdict.touched, accesses.values())
    return verdict


def widen_reads(touched, accesses):
    """A read of part of the smallest write races with what a read of all of it does."""
    for space in {each.space for each in accesses if each.kind != "load"}:
        here = [each for each in accesses if each.space == space]
        granule = min(16, *(each.size for each in here if each.kind != "load"))
        for read in (each for each in here if each.size < granule):
            start = read.address - read.address % granule
            for location in ((*read.memory, start + byte) for byte in range(granule)):
                touched[location] = touched.get(location, frozenset()) | {read.line}


def segments(accesses):
    """Yield each run of bytes that the same accesses touch, with its memory and those accesses."""
    edges = defaultdict(lambda: defaultdict(set))
    for at, access in accesses.items():
        edges[access.memory][access.address].add(at)
        edges[access.memory][access.address + access.size].add(at)
    for memory, toggles in edges.items():
        inside = set()
        for start, end in pairwise(sorted(toggles)):
            inside ^= toggles[start]
            if inside:
                yield memory, range(start, end), sorted(inside)


class Rules:
    """Decides the pairs of accesses in one space."""

    def __init__(self, order):
        self.order, self.trace = order, order.trace
        self.kinds = cache(self.kinds)
        self.fences_after = cache(self.fences_after)

    def faults(self, positions):
        """Yield the lines and kinds of the faults on a byte, and whether each must be reported."""
        kinds = defaultdict(set)
        writes = [at for at in positions if self.trace[at].kind != "load"]
        # A checker may name a lane's read by the line of another read of its warp.
        namesakes = defaultdict(set)
        for at in positions:
            if warp := warp_of_shared_read(self.trace[at]):
                namesakes[warp].add(self.trace[at].line)
        for second in positions:
            b = self.trace[second]
            for first in writes if b.kind == "load" else positions:
                if first >= second:
                    break
                a = self.trace[first]
                if a.collective is None or a.collective != b.collective:
                    operations = a.collective or first, b.collective or second
                    lines = min(a.line, b.line), max(a.line, b.line)
                    found = self.outcomes(first, second, positions)
                    kinds[operations, lines] |= found
                    for read, write in ((a, b), (b, a)) if found != {None} else ():
                        for line in namesakes.get(warp_of_shared_read(read), ()):
                            lines = min(line, write.line), max(line, write.line)
                            kinds[None, lines] |= {None, *found}
        # The threads of a collective may disagree, and which of them touches the byte is unknown.
        for (_, lines), found in kinds.items():
            if found != {None}:
                yield lines, found - {None}, None not in found

    def outcomes(self, first, second, positions):
        """The kinds that a checker may give the pair. None is no finding."""
        a, b = self.trace[first], self.trace[second]
        if a.scope and b.scope and a.size != b.size and not (a.engine or b.engine):
            return {None} if self.order.precedes(first, second) else {None, RACE}
        kinds = self.kinds(first, second)
        if kinds == {None} or self.order.precedes(first, second):
            return kinds
        # A completion releases nothing, but what came before a copy of this byte is really over.
        copies = [at for at in positions if first < at < second and self.trace[at].engine]
        copies = [at for at in copies if self.order.precedes(first, at)]
        if any(self.is_physically_over(at, second) for at in copies + [first] * bool(a.engine)):
            return {None, *kinds, NO_PROXY_FENCE} if changes_proxy(a, b) else {None, *kinds}
        return kinds

    @cached_property
    def strengthened(self):
        """The order if all that reaches an mbarrier or a cluster's barrier were a release."""
        trace, positions = [], []
        for event in self.trace:
            positions.append(len(trace))
            match event:
                case PhaseArrive() | PhaseWait():
                    trace.append(type(event)(event.thread, event.phase, scope="cluster"))
                case CopiesArrive(phase=phase) | Access(signals=phase) if phase:
                    trace += [event, PhaseArrive(event.thread, phase, scope="cluster")]
                case _:
                    trace.append(event)
        for at, event in enumerate(trace):
            if isinstance(event, Access) and event.source is not None:
                trace[at] = replace(event, source=positions[event.source])
        return Causality(trace, self.order.space, self.order.cluster_size), positions

    def is_physically_over(self, first, second):
        """A checker may let a completion pass through a barrier of any order and scope."""
        order, positions = self.strengthened
        return order.precedes(positions[first], positions[second])

    def kinds(self, first, second):
        a, b, order = self.trace[first], self.trace[second], self.order
        if order.precedes(first, second):
            if b.order == "nc":
                return {STALE}
            if changes_proxy(a, b) and not self.is_fenced(first, second):
                # PTX does not say if two atomics need a fence, or which proxy st.async uses.
                is_open = order.scopes_cover(a, b) or a.engine == "st.async"
                return {None, NO_PROXY_FENCE} if is_open else {NO_PROXY_FENCE}
            return {None}
        only_a_warning = a.scope and b.scope and "volatile" in (a.order, b.order)
        if order.scopes_cover(a, b) or only_a_warning:
            return {None}
        if a.engine and order.happens_before(first, second):
            return {NO_WAIT}
        return {RACE, NO_WAIT} if may_skip_wait(a, b) or may_skip_wait(b, a) else {RACE}

    def is_fenced(self, write, issue):
        return any(self.order.happens_before(at, issue) for at in self.fences_after(write))

    def fences_after(self, write):
        return [at for at in self.order.proxy_fences if self.order.precedes(write, at)]


def warp_of_shared_read(access):
    if (access.space, access.kind, access.scope, access.engine) == ("shared", "load", None, None):
        return access.thread.block, access.thread.index // 32
    return None


def changes_proxy(a, b):
    return a.kind != "load" and not a.uses_async_proxy and b.uses_async_proxy


def may_skip_wait(access, other):
    """Whether a race can be named for a missing wait, although nothing orders the issue either.

    One such reads what an mbarrier's first phase brings. The other refills an asynchronous source.
    """
    if access.kind == "load":
        return other.signals is not None and other.signals.number == 0
    return not access.engine and other.engine and other.kind == "load"
