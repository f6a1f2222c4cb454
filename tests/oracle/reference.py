"""A slow race detector that follows the PTX memory model and shares nothing with the checker."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from oracle.causality import Causality
from oracle.events import Access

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
    return verdict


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
        self.kind = cache(self.kind)
        self.fences_after = cache(self.fences_after)

    def faults(self, positions):
        """Yield the lines and kinds of the faults on a byte, and whether each must be reported."""
        kinds = defaultdict(set)
        writes = [at for at in positions if self.trace[at].kind != "load"]
        for second in positions:
            b = self.trace[second]
            for first in writes if b.kind == "load" else positions:
                if first >= second:
                    break
                a = self.trace[first]
                if a.collective is None or a.collective != b.collective:
                    operations = a.collective or first, b.collective or second
                    lines = min(a.line, b.line), max(a.line, b.line)
                    kinds[operations, lines] |= self.outcomes(first, second, positions)
        # The threads of a collective may disagree, and which of them touches the byte is unknown.
        for (_, lines), found in kinds.items():
            if found != {None}:
                yield lines, found - {None}, None not in found

    def outcomes(self, first, second, positions):
        """The kinds that a checker may give the pair. None is no finding."""
        a, b = self.trace[first], self.trace[second]
        if a.scope and b.scope and a.size != b.size and not (a.engine or b.engine):
            return {None} if self.order.precedes(first, second) else {None, RACE}
        kind = self.kind(first, second)
        if kind is None or self.order.precedes(first, second):
            return {kind}
        # A completion releases nothing, but what came before a copy of this byte is over too.
        between = {
            self.trace[at].kind
            for at in positions
            if first < at < second and self.trace[at].engine
            if self.order.precedes(at, second) and self.order.precedes(first, at)
        }
        return {None} if "store" in between else {None, kind} if between else {kind}

    def kind(self, first, second):
        a, b, order = self.trace[first], self.trace[second], self.order
        if order.precedes(first, second):
            if b.order == "nc":
                return STALE
            changes_proxy = a.kind != "load" and not a.uses_async_proxy and b.uses_async_proxy
            if changes_proxy and not self.is_fenced(first, second):
                return NO_PROXY_FENCE
            return None
        only_a_warning = a.scope and b.scope and "volatile" in (a.order, b.order)
        if order.scopes_cover(a, b) or only_a_warning:
            return None
        if a.engine and order.happens_before(first, second):
            return NO_WAIT
        return NO_WAIT if reads_first_copy(a, b) or reads_first_copy(b, a) else RACE

    def is_fenced(self, write, issue):
        return any(self.order.happens_before(at, issue) for at in self.fences_after(write))

    def fences_after(self, write):
        return [at for at in self.order.proxy_fences if self.order.precedes(write, at)]


def reads_first_copy(read, copy):
    """Before the first phase of an mbarrier there is nothing to read, so the wait is missing."""
    return read.kind == "load" and copy.signals is not None and copy.signals.number == 0
