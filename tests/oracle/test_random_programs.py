"""The checker against the reference. WARPSTORE_TEST_PROGRAMS=FIRST:LAST picks other programs."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
from oracle.cuda_source import KERNEL, Source
from oracle.generator import generate
from oracle.program import SCENARIO_BYTES
from oracle.reference import Access, find_races
from oracle.replay import rebuild_trace
from support import slow_after

import warpstore as ws

DEFAULT_SEEDS = range(18)
SCHEDULES = 3


def chosen_seeds():
    if chosen := os.environ.get("WARPSTORE_TEST_PROGRAMS"):
        first, last = map(int, chosen.split(":"))
        return range(first, last + 1)
    return DEFAULT_SEEDS


@dataclass
class Verdict:
    """What the reference says of one run of one scenario."""

    races: dict  # pairs of lines, by location
    touched: dict  # lines, by location

    @property
    def pairs(self):
        return set().union(*self.races.values())


def launch(dev, source):
    program = source.program
    data = dev.zeros(len(program.scenarios) * SCENARIO_BYTES, "uint8")
    seen = dev.zeros((program.grid_size, program.block_size, program.slots), "uint64")
    dev.compile(source.text, KERNEL).launch(program.grid_size, program.block_size, data, seen)
    return seen.numpy()


def judge(source, scenario, seen):
    trace = rebuild_trace(scenario, source.line_of, seen)
    touched = defaultdict(set)
    for event in trace:
        if isinstance(event, Access):
            for location in event.locations:
                touched[location].add(event.line)
    return Verdict(find_races(trace), touched)


def disagreements(verdict, reported):
    for pair in sorted(reported - verdict.pairs):
        yield f"lines {pair} are reported, but do not race"
    missed = defaultdict(list)
    for location, pairs in verdict.races.items():
        if not any(verdict.touched[location].issuperset(pair) for pair in reported):
            missed[tuple(sorted(pairs))].append(location)
    for pairs, locations in missed.items():
        yield f"no report for {len(locations)} bytes from {min(locations)}, where {pairs} race"


def listing(source, scenario, seen):
    for step in scenario.steps:
        line = source.line_of[step]
        yield f"{line:4} {source.lines[line - 1].strip()}"
        if step in scenario.recorded:
            slot = scenario.recorded.index(step)
            values = (f"{t.block}.{t.index}: {seen[*t, slot]:#x}" for t in sorted(step.threads))
            yield f"       saw {', '.join(values)}"


@pytest.mark.parametrize("seed", slow_after(2, chosen_seeds()))
def test_the_checker_agrees_with_the_reference(dev, seed):
    source = Source(generate(seed))
    for schedule in range(SCHEDULES):
        device = ws.device("cpu", seed=schedule) if dev.name == "cpu" else dev
        with ws.check(raises=False) as report:
            seen = launch(device, source)
        where = f"program {seed}, schedule {schedule}"
        assert report.complete, f"{where}: {report.gaps}"
        unclaimed = {
            tuple(sorted(access.line for access in finding.accesses))
            for finding in report.findings
            # A race with a thread that left early also names the barrier that it missed.
            if finding.severity == "error" and finding.accesses[1].op != "exit"
        }
        complaints = []
        for scenario in source.program.scenarios:
            lines = {source.line_of[step] for step in scenario.steps}
            reported = {pair for pair in unclaimed if lines.issuperset(pair)}
            unclaimed -= reported
            if found := list(disagreements(judge(source, scenario, seen), reported)):
                complaints += ["", *found, *listing(source, scenario, seen)]
        complaints += [f"lines {pair} are reported, but share no scenario" for pair in unclaimed]
        if complaints:
            pytest.fail("\n".join([where, *complaints]), pytrace=False)


def test_any_one_pair_reports_a_byte_but_every_byte_needs_one():
    first, second = ("global", None, 0), ("global", None, 1)
    verdict = Verdict(
        {first: {(1, 2), (1, 3)}, second: {(3, 4)}}, {first: {1, 2, 3}, second: {3, 4}}
    )
    assert not list(disagreements(verdict, {(1, 3), (3, 4)}))
    assert list(disagreements(verdict, {(1, 2), (1, 3)}))
    assert list(disagreements(verdict, {(1, 2), (2, 3), (3, 4)}))


FEATURES = """
ld, st, exch, add, cas, red, weak, volatile, relaxed, acquire, release, acq_rel,
1 bytes, 2 bytes, 4 bytes, 8 bytes, 16 bytes, global, shared, global generic, shared generic,
__syncthreads, bar.sync, bar.arrive, full __syncwarp, partial __syncwarp, exit,
fence.sc, fence.acq_rel, fence at cta, fence at gpu, fence at sys, fence.sc through barriers,
flag, two-step flag, chain, counter, last ticket, lock, plain access to an observed flag,
transitive, readers, atomics, slices, crowd, neighbouring byte
"""
WEAKNESSES = """
lane outside the mask, exit before the barrier, no barrier, named barrier, barriers in two blocks,
no release, no acquire, narrow release, narrow acquire, narrow signal, narrow wait, narrow atomic,
narrow lock, store ends the chain, failed compare-and-swap, another word, fence is not sc, intruder
"""


def names(text):
    return [name.strip() for name in text.split(",")]


def test_the_default_programs_mix_races_with_clean_uses_of_every_feature(cpu):
    clean, racy, totals = Counter(), Counter(), Counter()
    for seed in DEFAULT_SEEDS:
        source = Source(generate(seed))
        seen = launch(cpu, source)
        for scenario in source.program.scenarios:
            pairs = judge(source, scenario, seen).pairs
            is_weakened = any(name.startswith("weakened") for name in scenario.features)
            assert is_weakened or not pairs, "\n".join(listing(source, scenario, seen))
            (racy if pairs else clean).update(scenario.features)
            totals.update(all=1, racy=bool(pairs), subtle=0 < len(pairs) <= 2)
    assert 0.35 < totals["racy"] / totals["all"] < 0.65
    assert totals["subtle"] > totals["racy"] / 2
    assert [name for name in names(FEATURES) if not clean[name]] == []
    assert [name for name in names(WEAKNESSES) if not racy[f"weakened: {name}"]] == []
