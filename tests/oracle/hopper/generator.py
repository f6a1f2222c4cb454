"""Seeded random sm_90a programs. Half of the scenarios have a weakness that makes a fault.

They are safe on a GPU, weakened or not: every wait ends, every mbarrier gets the arrivals and bytes
that it expects, and no block exits while a copy or a peer may use its shared memory.
"""

import random
from itertools import islice

from oracle.hopper import accesses, handoffs, pipelines
from oracle.hopper import synchronization as sync
from oracle.hopper.builder import Builder
from oracle.hopper.program import SCENARIO_BYTES, Dialect, Program
from oracle.hopper.stories import Story
from oracle.reference import judge

FAULTS = 4  # in a program
ATTEMPTS = 20_000  # to draw a scenario that has a place for its weakness
# The weaknesses of each family of programs.
FAMILIES = {
    "mbarriers": [
        *("no wait for a copy", "early release", "relaxed arrival", "copy after its arrival"),
        *("open phase", "release with a wgmma in flight", "relaxed wait", "read before the wait"),
        *("flag of another size", "unordered initialisation", "restricted fence"),
        *("completion as a release", "one lane arrives alone", "arrival without its copies"),
        *("one lane releases a stage alone", "wait leaves the group"),
    ],
    "clusters": [
        *("relaxed cluster barrier", "no wait for a remote copy", "early release in a cluster"),
        *("relaxed remote arrival", "block scope in a cluster", "cluster scope across clusters"),
        *("barriers in two blocks", "source of a remote copy reused", "relaxed remote wait"),
        *("write after the cluster's arrival", "narrow fence at a cluster barrier"),
        *("restricted fence", "no proxy fence", "completion as a release", "named barrier"),
        "block scope at a remote mbarrier",
    ],
    "bulk groups": [
        *("no proxy fence", "wait only for the source", "no wgmma wait", "proxy fence too early"),
        *("proxy fence in a bystander", "bulk wait in another thread"),
        *("proxy fence of another space", "pipeline waits for too little"),
    ],
    "cp.async": [
        *("no cp.async wait", "uncommitted copy", "stale read", "barrier before the wait"),
        *("wait leaves the group", "no barrier", "pipeline waits for too little"),
        "lane outside the mask",
    ],
}
# The family of each seed, and which of its weaknesses come first. One lap has them all.
LAP = [
    (family, first)
    for first in range(0, max(map(len, FAMILIES.values())), FAULTS)
    for family, weaknesses in FAMILIES.items()
    if first < len(weaknesses)
]
NEED_FLAGS = {
    *("flag of another size", "unordered initialisation"),
    *("block scope in a cluster", "cluster scope across clusters"),
}


def generate(seed):
    rng = random.Random(seed)
    family, first = LAP[seed % len(LAP)]
    weaknesses = FAMILIES[family][first : first + FAULTS]
    multiplies = any("wgmma" in weakness for weakness in weaknesses) or rng.random() < 0.3
    dialect = Dialect(
        block_size=160 if multiplies else rng.choice([64, 96]),
        cluster_size=2 if family == "clusters" else 1,
        has_phases=family != "cp.async",
        has_mbarriers=family in ("mbarriers", "clusters"),
        has_flags=not NEED_FLAGS.isdisjoint(weaknesses) or rng.random() < 0.3,
        copy_sizes=rng.choice([(4,), (8,), (16,), (4, 8, 16)]),
        filling=["bulk", "cp.async", "stores"][(first // FAULTS + seed // len(LAP)) % 3],
    )
    scenarios, used, plots = [], set(), [story] * 6 + [pipeline] * 2 + [handoff]
    for weakness in weaknesses:
        drafts = draft(rng, dialect, scenarios, plots, weakness)
        scenarios.append(next(each for each in drafts if has_fault(each, dialect)))
    # A weakness that happens to be harmless makes a clean scenario that is nearly a faulty one.
    scenarios.append(next(draft(rng, dialect, scenarios, plots, rng.choice(weaknesses))))
    for plot in (story, story, pipeline, handoff):
        drafts = islice(draft(rng, dialect, scenarios, [plot]), 16 if plot is story else 1)
        scenarios.append(max(drafts, key=lambda each: len(each.features - used)))
        used |= scenarios[-1].features
    return Program(dialect, scenarios)


def draft(rng, dialect, earlier, plots, weakness=None):
    """Yield scenarios with this weakness that could follow the earlier ones."""
    first = earlier[-1].blocks.stop if earlier else 0
    for _ in range(ATTEMPTS):
        clusters = rng.choice([1, 1, 2]) if dialect.has_flags else 1
        blocks = range(first, first + clusters * dialect.cluster_size)
        build = Builder(rng, dialect, blocks, len(earlier) * SCENARIO_BYTES, weakness)
        rng.choice(plots)(build)
        finish(build)
        if build.weakness is None:
            yield build.scenario


def has_fault(scenario, dialect):
    line_of = {step: line for line, step in enumerate(scenario.steps)}
    return bool(judge(scenario.trace(line_of), dialect.cluster_size).races)


def story(build):
    Story(build).write()


def pipeline(build):
    if build.dialect.has_mbarriers:
        pipelines.Specialized(build).write()
    else:
        stores = [pipelines.store_pipeline] * 2 * build.dialect.has_phases
        build.choose(pipelines.copy_pipeline, *stores)(build)


def handoff(build):
    ways = [handoffs.own_shared_memory] + [handoffs.late_initialization] * build.dialect.has_flags
    build.choose(*(ways if build.dialect.has_mbarriers else [story]))(build)


def finish(build):
    dialect = build.dialect
    for ending in build.endings:
        ending()
    if dialect.cluster_size > 1:
        sync.cluster_arrive(build, build.scenario.blocks)()
    with build.prologue():
        prepare(build)


def prepare(build):
    """Initialise the mbarriers and flags. A block may not be used before it has started."""
    blocks, is_cluster = build.scenario.blocks, build.dialect.cluster_size > 1
    is_relaxed = is_cluster and not build.shared_flags and build.chance(0.4)
    for flag in build.shared_flags:
        accesses.clear(build, {build.pick(build.in_block(flag.owner))}, flag)
    for block in blocks:
        if mbarriers := [each for each in build.mbarriers if each[0].owner == block]:
            thread = build.pick(build.in_block(block))
            sync.initialize(build, thread, mbarriers)
            if is_relaxed:
                sync.fence(build, {thread}, "release", "cluster", "mbarrier")
            else:
                sync.proxy_fence(build, {thread})
    if is_cluster:
        sync.cluster_arrive(build, blocks, "relaxed" if is_relaxed else "release")()
    elif build.mbarriers or build.shared_flags:
        sync.syncthreads(build, blocks)
