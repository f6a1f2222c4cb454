"""Analyses a checked launch's results, after the kernel has finished, trapped or timed out."""

from collections.abc import Iterator

import numpy as np

from warpstore.checker import layout
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.sites import Role
from warpstore.checker.describe import Describer
from warpstore.checker.findings import Finding
from warpstore.checker.layout import Note, Packing
from warpstore.checker.settings import Settings
from warpstore.checker.verdicts.escalated import escalated_pairs
from warpstore.checker.verdicts.judge import Judge, Verdict
from warpstore.checker.verdicts.reachability import TooMuchWork
from warpstore.checker.verdicts.trace import DEVICE, Entries, Pairs, Trace
from warpstore.checker.workspace import Workspace
from warpstore.runtime.observer import Request

_TOO_MUCH_WORK = (
    "too many accesses are ordered only through atomics to analyse; check a smaller launch"
)
_TOO_LONG = "some accesses follow too many barriers and waits to analyse; check a smaller launch"
_UNOBSERVED = "plain accesses follow too many atomics to tell which of those they saw"


def analyze(
    request: Request,
    settings: Settings,
    plan: Plan,
    packing: Packing,
    workspace: Workspace,
    finished: bool,
) -> tuple[list[Finding], list[str]]:
    """Return the launch's findings and gaps.

    A GPU's memory cannot be read after a trap or during a hang, so then only the mirror is used.
    """
    readable = finished or request.kernel.runtime.backend.name == "cpu"
    records, counts = workspace.certain_races(readable)
    certain = Pairs.of(records, np.full(len(records), -1), packing)._replace(counts=counts)
    log, is_complete = workspace.log(readable, finished)
    trace = Trace(log, plan, packing)
    describer = Describer(request, plan.program, packing, workspace.mirror)
    judge = Judge(trace, describer.is_user_memory, is_complete)

    at_barriers = np.isin(certain.later.site, plan.program.sites_with(Role.BARRIER))
    verdicts = [Verdict("divergent-barrier", "error", certain.take(at_barriers))]
    causes = records["kind"] >> layout.CAUSE_SHIFT
    verdicts += [
        Verdict(kind, "error", certain.take(causes == n)) for n, kind in layout.CAUSES.items()
    ]
    suspects = trace.where(layout.SUSPECT)
    parts = [certain.take(~at_barriers & (causes == 0)), Pairs.of(log[suspects], suspects, packing)]
    gaps = []
    try:
        partial = np.zeros(0, np.int64)
        if Note.CONTESTED in workspace.notes():
            escalated, partial = escalated_pairs(trace)
            parts.append(escalated)
        verdicts += list(judge.verdicts(Pairs.joined(*parts)))
        racing = [each.pairs.place for each in verdicts if each.severity == "error"]
        gaps += [_TOO_MUCH_WORK] * (not np.isin(partial, np.concatenate(racing)).all())
    except TooMuchWork:
        gaps.append(_TOO_MUCH_WORK)
        verdicts += judge.verdicts(parts[0])
    if plan.features and len(log) > workspace.tracked_events:
        verdicts, lost = _within_log(trace, verdicts, workspace.tracked_events)
        gaps += [_TOO_LONG] * lost
    if finished and not is_complete and not plan.releases:
        certain_only = [
            each._replace(pairs=_racing_regardless(each.pairs, plan)) for each in verdicts
        ]
        lost = any(
            len(a.pairs.place) < len(b.pairs.place)
            for a, b in zip(certain_only, verdicts, strict=True)
        )
        verdicts, gaps = certain_only, gaps + [_UNOBSERVED] * lost
    verdicts = [each for each in verdicts if settings.warps or each.kind != "missing-warp-sync"]
    verdicts += list(_skipped_barriers(trace, verdicts))
    return describer.findings(verdicts, is_complete), gaps


def _within_log(trace: Trace, verdicts: list[Verdict], end: int) -> tuple[list[Verdict], bool]:
    """Drop the races that barriers or waits after record `end` may have ordered.

    Also return whether that drops the last race between some two sites.
    """
    kept, dropped, reported = [], set[frozenset[int]](), set[frozenset[int]]()
    for verdict in verdicts:
        pairs = verdict.pairs
        near = trace.scope_between(pairs.earlier, pairs.later) < DEVICE
        unsure = (pairs.record >= end) & (near | trace.are_async(pairs.earlier))
        kept.append(verdict._replace(pairs=pairs.take(~unsure)))
        for sites, chosen in ((dropped, unsure), (reported, ~unsure)):
            both = np.stack([pairs.earlier.site[chosen], pairs.later.site[chosen]], 1)
            sites.update(map(frozenset, np.unique(both, axis=0).tolist()))
    return kept, not dropped <= reported


def _racing_regardless(pairs: Pairs, plan: Plan) -> Pairs:
    """Return the pairs that race whether or not the later thread saw the earlier one's write."""
    return pairs.take(~np.isin(pairs.earlier.site, plan.observable) | (pairs.later.kind >> 1 != 0))


def _skipped_barriers(trace: Trace, verdicts: list[Verdict]) -> Iterator[Verdict]:
    """Yield the barriers that threads skipped by exiting.

    Exiting before a barrier is legal, unless the thread ran code that follows the barrier, or raced
    with a thread of its block that stayed.
    """
    records = trace.where(layout.EARLY_EXIT)
    barriers = Entries.unpack(trace.log["detail"][records], trace.packing)
    exits = trace.entries.take(records)._replace(site=barriers.site, kind=barriers.kind - 8)
    divergent, last_sites = np.zeros(len(records), np.bool_), trace.entries.site[records]
    for site in np.unique(last_sites[last_sites > 0]).tolist():
        divergent |= (last_sites == site) & np.isin(
            barriers.site, trace.plan.program.barriers_before(site)
        )
    for verdict in verdicts:
        if verdict.kind in ("unsynchronized", "missing-warp-sync") and verdict.severity == "error":
            sides = np.stack([verdict.pairs.earlier.thread, verdict.pairs.later.thread])
            exited = np.isin(sides, exits.thread)
            mixed = (exited[0] != exited[1]) & (
                verdict.pairs.earlier.block == verdict.pairs.later.block
            )
            divergent |= np.isin(exits.thread, sides[:, mixed])
    zeros = np.zeros(len(records), np.int64)
    pairs = Pairs(barriers, exits, zeros, zeros, zeros + 1)
    yield Verdict("divergent-barrier", "error", pairs.take(divergent))
