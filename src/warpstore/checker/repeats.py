"""Remembers the verdicts of launches, so that one that must have the same can run unchanged."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from warpstore.checker.findings import Finding
from warpstore.checker.settings import Settings
from warpstore.runtime.observer import Request, Span

if TYPE_CHECKING:
    from warpstore.runtime.loaded_kernel import LoadedKernel

MAX_VERDICTS = 4096
MAX_VERDICTS_PER_SHAPE = 256
MAX_ALLOCATIONS = 4096

# Other findings can depend on earlier launches, or would crash or hang an unchanged kernel.
_RACE_KINDS = ("unsynchronized", "narrow-scope", "stale-read", "missing-")


class Repeat(NamedTuple):
    """What is known of a launch that repeats an earlier one."""

    findings: Sequence[Finding]
    may_hang: bool  # though the earlier one did not


class _Rule(NamedTuple):
    """When two launches of a kernel with one shape have the same verdict."""

    mask: int  # the bits of the parameters that must be equal
    needs_no_race: bool  # a race could change a value that reaches an address or a branch
    may_hang: bool


@dataclasses.dataclass
class _Verdict:
    parameters: int
    findings: Sequence[Finding]
    allocations: int  # how many there had been when its memory was last known to be the same


class _AllocationLog:
    """The latest allocations. A buffer that is freed and allocated again is another buffer."""

    def __init__(self) -> None:
        self.count = 0
        self._latest = collections.deque[Span](maxlen=MAX_ALLOCATIONS)
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def add(self, span: Span) -> None:
        with self._lock:
            self._latest.append(span)
            self.count += 1

    def may_overlap(self, spans: Sequence[Span], since: int) -> bool:
        """Return whether any allocation after the first `since` may overlap one of the spans."""
        with self._lock:
            if self.count - since > len(self._latest):
                return True
            newer = list(itertools.islice(reversed(self._latest), self.count - since))
        return any(
            new.address < old.address + old.nbytes and old.address < new.address + new.nbytes
            for new in newer
            for old in spans
        )


allocations = _AllocationLog()
os.register_at_fork(after_in_child=allocations.reset_lock)

_rules: weakref.WeakKeyDictionary[LoadedKernel, _Rule | None] = weakref.WeakKeyDictionary()


class Repeats:
    """The verdicts of one check's launches. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By shape, from the least recently used. A shape is all of a launch but its parameters.
        self._verdicts = collections.OrderedDict[Hashable, list[_Verdict]]()
        self._count = 0

    def look_up(
        self, request: Request, settings: Settings
    ) -> tuple[Repeat | None, Callable[[Sequence[Finding]], None]]:
        """Return what is known of a launch, and the call to make if it is then checked in full."""
        if request.kernel in _rules and not _rules[request.kernel]:
            return None, lambda findings: None
        shape, now = _shape_of(request, settings), allocations.count
        parameters = int.from_bytes(b"".join(request.launch.parameters), "little")

        def remember(findings: Sequence[Finding]) -> None:
            if all(each.kind.startswith(_RACE_KINDS) for each in findings):
                self._add(shape, _Verdict(parameters, findings, now))

        with self._lock:
            if known := list(self._verdicts.get(shape, ())):
                self._verdicts.move_to_end(shape)
        # A kernel is analysed only once a shape has come twice.
        if known and (rule := _rule_for(request, settings)):
            same = (each for each in known if not (each.parameters ^ parameters) & rule.mask)
            verdict = next(same, None)
            if (
                verdict
                and not (rule.needs_no_race and verdict.findings)
                and not allocations.may_overlap(request.spans, verdict.allocations)
            ):
                verdict.allocations = now
                return Repeat(verdict.findings, rule.may_hang), lambda findings: None
        return None, remember

    def _add(self, shape: Hashable, verdict: _Verdict) -> None:
        with self._lock:
            older = self._verdicts.pop(shape, [])
            self._verdicts[shape] = [verdict, *older[: MAX_VERDICTS_PER_SHAPE - 1]]
            self._count += len(self._verdicts[shape]) - len(older)
            while self._count > MAX_VERDICTS:
                self._count -= len(self._verdicts.popitem(last=False)[1])


def _shape_of(request: Request, settings: Settings) -> Hashable:
    """Return all of a launch that can affect its verdict, except for its parameters."""
    launch, (views, others, is_complete) = request.launch, request.reach
    return (
        (weakref.ref(request.kernel), request.private_shared, settings),
        (launch.grid, launch.block, launch.cluster, launch.shared, launch.cooperative, launch.seed),
        (frozenset(request.spans), tuple(views.items()), tuple(others), is_complete),
    )


def _rule_for(request: Request, settings: Settings) -> _Rule | None:
    """Return the rule of a kernel that has been checked, or None if it is checked every time."""
    if request.kernel not in _rules:
        # These are slow to import, and most programs never check.
        from warpstore.checker.analysis.dependence import dependence_of
        from warpstore.checker.variants import variant_for

        rule = None
        if found := dependence_of(variant_for(request, settings)[0].plan.program):
            offsets, mask = [0, *itertools.accumulate(map(len, request.launch.parameters))], 0
            for position, start, end in found.parameters:
                mask |= (1 << 8 * (end - start)) - 1 << 8 * (offsets[position] + start)
            rule = _Rule(mask, found.through_shared, found.may_hang)
        _rules[request.kernel] = rule
    return _rules[request.kernel]
