"""The checker against the reference. WARPSTORE_TEST_PROGRAMS=FIRST:LAST picks other programs."""

from collections import Counter

import pytest
from oracle.comparison import assert_agreement, chosen_seeds, names
from oracle.cuda_source import KERNEL, Source
from oracle.generator import generate
from oracle.program import SCENARIO_BYTES
from oracle.reference import judge
from oracle.replay import rebuild_trace
from support import slow_after

import warpstore as ws

DEFAULT_SEEDS = range(18)
SCHEDULES = 3


def launch(dev, source):
    program = source.program
    data = dev.zeros(len(program.scenarios) * SCENARIO_BYTES, "uint8")
    seen = dev.zeros((program.grid_size, program.block_size, program.slots), "uint64")
    dev.compile(source.text, KERNEL).launch(program.grid_size, program.block_size, data, seen)
    return seen.numpy()


def verdict_on(source, scenario, seen):
    return judge(rebuild_trace(scenario, source.line_of, seen))


def listing(source, scenario, seen):
    for step in scenario.steps:
        line = source.line_of[step]
        yield f"{line:4} {source.lines[line - 1].strip()}"
        if step in scenario.recorded:
            slot = scenario.recorded.index(step)
            values = (f"{t.block}.{t.index}: {seen[*t, slot]:#x}" for t in sorted(step.threads))
            yield f"       saw {', '.join(values)}"


@pytest.mark.parametrize("seed", slow_after(2, chosen_seeds(DEFAULT_SEEDS)))
def test_the_checker_agrees_with_the_reference(dev, seed):
    source = Source(generate(seed))
    for schedule in range(SCHEDULES):
        device = ws.device("cpu", seed=schedule) if dev.name == "cpu" else dev
        with ws.check(raises=False) as report:
            seen = launch(device, source)
        scenarios = [
            (verdict_on(source, scenario, seen), listing(source, scenario, seen))
            for scenario in source.program.scenarios
        ]
        assert_agreement(report, scenarios, f"program {seed}, schedule {schedule}")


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


@pytest.mark.slow
def test_the_default_programs_mix_races_with_clean_uses_of_every_feature(cpu):
    clean, racy, totals = Counter(), Counter(), Counter()
    for seed in DEFAULT_SEEDS:
        source = Source(generate(seed))
        seen = launch(cpu, source)
        for scenario in source.program.scenarios:
            pairs = verdict_on(source, scenario, seen).pairs
            is_weakened = any(name.startswith("weakened") for name in scenario.features)
            assert is_weakened or not pairs, "\n".join(listing(source, scenario, seen))
            (racy if pairs else clean).update(scenario.features)
            totals.update(all=1, racy=bool(pairs), subtle=0 < len(pairs) <= 2)
    assert 0.35 < totals["racy"] / totals["all"] < 0.65
    assert totals["subtle"] > totals["racy"] / 2
    assert [name for name in names(FEATURES) if not clean[name]] == []
    assert [name for name in names(WEAKNESSES) if not racy[f"weakened: {name}"]] == []
