"""Short scenarios around one mbarrier, for rules that hold only for certain accesses."""

from oracle.hopper import accesses
from oracle.hopper import synchronization as sync
from oracle.hopper.program import INDEX, Span
from oracle.hopper.synchronization import Signal


def own_shared_memory(build):
    """A warp hands some of its block's shared memory to a warp of its cluster."""
    home = build.scenario.blocks[0]
    there = build.cluster_of(home)[-1]
    writers = build.warps_of({build.pick(build.in_block(home))})
    readers = build.warps_of({build.pick(build.in_block(there) - writers)})
    signal = Signal(build.mbarrier(there, len(writers)))
    accesses.store(build, writers, Span("shared", INDEX % 32 * 4, 4, home))
    if there != home and build.weakens("block scope at a remote mbarrier"):
        sync.arrive(build, writers, signal)
        sync.wait(build, readers, signal)
    else:
        sync.fence(build, writers, "release", "cluster", "shared")
        sync.arrive(build, writers, signal, "relaxed", "cluster")
        sync.wait(build, readers, signal, "relaxed", "cluster")
        sync.fence(build, readers, "acquire", "cluster", "shared")
    accesses.load(build, readers, Span("shared", (INDEX + 1) % 32 * 4, 4, home))


def late_initialization(build):
    """A flag orders an mbarrier's initialisation before its use."""
    build.note("initialisation behind a flag")
    block = build.choose(*build.scenario.blocks)
    first, user = build.rng.sample(sorted(build.in_block(block)), 2)
    signal, flag = Signal(build.mbarrier(block, 1)), build.flag()
    sync.initialize(build, first, [build.mbarriers.pop()])
    accesses.store(build, {first}, flag, "release", "gpu")
    # Even so the use comes later on a GPU, since it depends on the load.
    order = "relaxed" if build.weakens("unordered initialisation") else "acquire"
    accesses.load(build, {user}, flag, order, "gpu", until=1)
    sync.arrive(build, {user}, signal)
    sync.wait(build, {user}, signal)
