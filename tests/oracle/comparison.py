"""Compares the checker's report with the reference's verdicts."""

import os
from collections import defaultdict

import pytest
from oracle.reference import NO_PROXY_FENCE, NO_WAIT, RACE, STALE


def chosen_seeds(default):
    if chosen := os.environ.get("WARPSTORE_TEST_PROGRAMS"):
        first, last = map(int, chosen.split(":"))
        return range(first, last + 1)
    return default


def names(text):
    return [name.strip() for name in text.split(",")]


def errors(report):
    """The lines and the kind of each error, as the reference names them."""
    return {
        (
            tuple(sorted(access.line for access in finding.accesses)),
            finding.kind if finding.kind in (NO_WAIT, NO_PROXY_FENCE, STALE) else RACE,
        )
        for finding in report.findings
        # A race with a thread that left early also names the barrier that it missed.
        if finding.severity == "error" and finding.accesses[-1].op != "exit"
    }


def disagreements(verdict, reported):
    for pair, kind in sorted(reported):
        if pair not in verdict.kinds:
            yield f"lines {pair} are reported as {kind}, but do not race"
        elif kind not in verdict.kinds[pair]:
            yield f"lines {pair} are reported as {kind}, and not as {sorted(verdict.kinds[pair])}"
    found = {pair for pair, _ in reported}
    # An asynchronous line's race with itself may be left out if the line has another finding.
    excused = {(line, line) for pair in found for line in pair if line in verdict.asynchronous}
    missed = defaultdict(list)
    for location, pairs in verdict.races.items():
        is_reported = any(verdict.touched[location].issuperset(pair) for pair in found)
        if not is_reported and not pairs <= excused:
            missed[tuple(sorted(pairs))].append(location)
    for pairs, locations in missed.items():
        yield f"no report for {len(locations)} bytes from {min(locations)}, where {pairs} race"


def assert_agreement(report, scenarios, where):
    """`scenarios` has a verdict for each, and the lines to show if the report differs from it."""
    assert report.complete, f"{where}: {report.gaps}"
    unclaimed, complaints = errors(report), []
    for verdict, listing in scenarios:
        lines = set().union(*set(verdict.touched.values()))
        reported = {(pair, kind) for pair, kind in unclaimed if not lines.isdisjoint(pair)}
        unclaimed -= reported
        if found := list(disagreements(verdict, reported)):
            complaints += ["", *found, *listing]
    complaints += [f"lines {pair} are reported, but access nothing" for pair, _ in unclaimed]
    if complaints:
        pytest.fail("\n".join([where, *complaints]), pytrace=False)
