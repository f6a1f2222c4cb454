"""The checker against the reference, on asynchronous operations, mbarriers and clusters.

WARPSTORE_TEST_PROGRAMS=FIRST:LAST picks other programs.
"""

from collections import Counter

import numpy as np
import pytest
from oracle.comparison import assert_agreement, chosen_seeds, names
from oracle.cuda_source import KERNEL
from oracle.hopper.cuda_source import Source
from oracle.hopper.generator import FAMILIES, LAP, generate
from oracle.hopper.program import BOXES, ROW_BYTES, SCENARIO_BYTES
from oracle.reference import NO_PROXY_FENCE, NO_WAIT, RACE, STALE, judge
from support import slow_after

import warpstore as ws
from warpstore.backends.tensor_map import TensorMap
from warpstore.runtime.buffer import address

DEFAULT_SEEDS = range(len(LAP))
SCHEDULES = 3
UINT8 = 0  # as a tensor map's data type


def launch(dev, source):
    program = source.program
    data = dev.zeros(len(program.scenarios) * SCENARIO_BYTES, "uint8")
    sizes = [ROW_BYTES, len(data) // ROW_BYTES]
    tensors = [TensorMap(UINT8, address(data), sizes, [ROW_BYTES], box, [1, 1]) for box in BOXES]
    encoded = b"".join(map(dev._runtime.backend.encode_tensor_map, tensors))
    given, maps = dev.zeros(SCENARIO_BYTES, "uint8"), dev.asarray(np.frombuffer(encoded, np.uint8))
    kernel = dev.compile(source.text, KERNEL, options=["-arch=compute_90a"])
    kernel.launch(program.grid_size, program.dialect.block_size, data, given, maps)
    dev.synchronize()


def verdict_on(source, scenario):
    return judge(scenario.trace(source.line_of), source.program.dialect.cluster_size)


def listing(source, scenario):
    lines = range(source.line_of[scenario.steps[0]], source.line_of[scenario.steps[-1]] + 1)
    return [f"{line:4} {source.lines[line - 1].strip()}" for line in lines]


@pytest.mark.parametrize("seed", slow_after(1, chosen_seeds(DEFAULT_SEEDS)))
def test_the_checker_agrees_with_the_reference(hopper, seed):
    source = Source(generate(seed))
    scenarios = [(verdict_on(source, s), listing(source, s)) for s in source.program.scenarios]
    for schedule in range(SCHEDULES):
        device = ws.device("cpu", seed=schedule) if hopper.name == "cpu" else hopper
        with ws.check(raises=False) as report:
            launch(device, source)
        assert_agreement(report, scenarios, f"program {seed}, schedule {schedule}")


FEATURES = """
cp.async, bulk load, bulk store, bulk reduction, tensor load, tensor store, multicast, remote copy,
st.async, wgmma, wmma load, wmma store, ld.global.nc, distributed shared memory, wait_all,
cp.async wait, cp.async wait with groups pending, bulk wait, bulk wait for reads,
bulk wait for reads with groups pending, wgmma wait, wgmma wait with groups pending,
cp.async.mbarrier.arrive, cp.async.mbarrier.arrive.noinc, read of a thread's own copy,
proxy fence, proxy fence of global, proxy fence of shared::cta, proxy fence of shared::cluster,
__syncthreads, __syncwarp, named barrier, barrier.cluster, fence before a relaxed cluster barrier,
release arrival, remote arrival, acquire wait, wait by token, relaxed mbarrier between fences,
one lane arrives for its warp, one thread speaks for its warpgroup, elect.sync, transitive,
flag at cluster, flag at gpu, fence of shared, fence of mbarrier, initialisation behind a flag,
whole KiB, whole KiB and a part, many readers of one word, cp.async pipeline, bulk store pipeline,
pipeline filled by bulk, pipeline filled by cp.async, pipeline filled by stores,
pipeline filled by multicast
"""


@pytest.mark.slow
def test_the_default_programs_mix_faults_with_clean_uses_of_every_feature():
    clean, racy, kinds = Counter(), Counter(), set()
    for seed in DEFAULT_SEEDS:
        source = Source(generate(seed))
        for scenario in source.program.scenarios:
            verdict = verdict_on(source, scenario)
            is_weakened = any(name.startswith("weakened") for name in scenario.features)
            assert is_weakened or not verdict.pairs, "\n".join(listing(source, scenario))
            (racy if verdict.pairs else clean).update(scenario.features)
            kinds.update(*(verdict.kinds[pair] for pair in verdict.pairs))
    assert kinds == {RACE, NO_WAIT, NO_PROXY_FENCE, STALE}
    assert [name for name in names(FEATURES) if not clean[name]] == []
    weaknesses = [name for family in FAMILIES.values() for name in family]
    assert [name for name in weaknesses if not racy[f"weakened: {name}"]] == []
