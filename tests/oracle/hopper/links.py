"""Ways to order `sources` before `targets`. The targets are in one block."""

from dataclasses import replace

from oracle.builder import blocks_of, warp_of
from oracle.hopper import accesses
from oracle.hopper import synchronization as sync
from oracle.hopper.synchronization import Signal


def link(build, sources, targets, *, may_relay=True):
    if may_relay and build.chance(0.15):
        build.note("transitive")
        middle = {build.pick(build.in_block(build.pick(sources | targets).block))}
        link(build, sources, middle, may_relay=False)
        link(build, middle, targets, may_relay=False)
        return
    for block in blocks_of(sources):
        some = {thread for thread in sources if thread.block == block}
        if len(some | targets) > 1:
            build.choose(*ways(build, some, targets))(build, some, targets)


def ways(build, sources, targets):
    source, target = min(sources).block, min(targets).block
    found = [flag] * build.dialect.has_flags
    if source in build.cluster_of(target):
        found += [mbarrier] * 2 * build.dialect.has_mbarriers
        found += [cluster_barrier] * (build.dialect.cluster_size > 1) * (1 + (source != target))
    if source == target:
        found += [syncthreads] + [named_barrier] * build.dialect.has_phases
    if len({warp_of(thread) for thread in sources | targets}) == 1:
        found += [syncwarp] * 3
    return found


def syncwarp(build, sources, targets):
    lanes = build.choose(sources | targets, build.warps_of(targets))
    if build.weakens("lane outside the mask"):
        lanes = lanes - {build.pick(sources | targets)}
    build.note("__syncwarp")
    sync.syncwarp(build, lanes, sum(1 << lane.index % 32 for lane in lanes))


def syncthreads(build, sources, targets):
    if not build.weakens("no barrier"):
        sync.syncthreads(build, blocks_of(targets))


def named_barrier(build, sources, targets):
    everyone, waiting = build.warps_of(sources | targets), build.warps_of(targets)
    if len(everyone) > 32 and build.weakens("named barrier"):
        waiting = everyone - build.warps_of({build.pick(targets)})
    sync.named_barrier(build, everyone - waiting, waiting)


def cluster_barrier(build, sources, targets):
    blocks = build.cluster_of(min(targets).block)
    if build.weakens("barriers in two blocks"):
        sync.syncthreads(build, blocks)
    elif build.weakens("relaxed cluster barrier"):
        sync.cluster_arrive(build, blocks, "relaxed")()
    elif build.chance(0.3):
        build.note("fence before a relaxed cluster barrier")
        scope = "cta" if build.weakens("narrow fence at a cluster barrier") else "cluster"
        sync.fence(build, sources, build.choose("release", "acq_rel"), scope)
        sync.cluster_arrive(build, blocks, "relaxed")()
    else:
        sync.cluster_arrive(build, blocks)()


def mbarrier(build, sources, targets):
    is_local = len(blocks_of(sources | targets)) == 1
    scope = "cta" if is_local and build.chance(0.8) else "cluster"
    if is_local and build.weakens("open phase"):
        open_phase(build, sources, targets)
        return
    if len(sources) > 1 and build.chance(0.4):
        build.note("one lane arrives for its warp")
        warps = build.warps_of(sources)
        if not build.weakens("one lane arrives alone"):
            sync.syncwarp(build, warps)
        lane = build.rng.randrange(32)
        sources = {thread for thread in warps if thread.index % 32 == lane}
    by_token = is_local and build.chance(0.3)
    arriving = sources | targets if by_token else sources
    signal = Signal(build.mbarrier(min(targets).block, len(arriving)))
    only = "shared" if build.weakens("restricted fence") else None
    if only or build.chance(0.25):
        build.note("relaxed mbarrier between fences")
        scope = "cluster" if only else scope
        restricted = build.choose((only, only), (only, None), (None, only))
        sync.fence(build, sources, "release", scope, restricted[0])
        sync.arrive(build, arriving, signal, "relaxed", scope)
        sync.wait(build, targets, signal, "relaxed", scope, by_token=by_token)
        sync.fence(build, targets, "acquire", scope, restricted[1])
        return
    where = "" if is_local else "remote "
    order = "relaxed" if build.weakens(f"relaxed {where}arrival") else "release"
    sync.arrive(build, arriving, signal, order, scope)
    order = "relaxed" if build.weakens(f"relaxed {where}wait") else "acquire"
    sync.wait(build, targets, signal, order, scope, by_token=by_token)


def open_phase(build, sources, targets):
    """The targets wait for the first phase after the sources have arrived in the second."""
    block, count = min(targets).block, len(sources) + 1  # so that the second never completes
    first, nudge = Signal(build.mbarrier(block, count)), Signal(build.mbarrier(block, len(sources)))
    sync.arrive(build, {build.pick(targets)}, first, count=count)
    sync.wait(build, sources, first)
    sync.arrive(build, sources, replace(first, number=1))
    sync.arrive(build, sources, nudge, "relaxed")
    sync.wait(build, targets, nudge, "relaxed")
    sync.wait(build, targets, first)


def flag(build, sources, targets):
    build.note("flag")
    source, target = min(sources).block, min(targets).block
    scopes = ["cta"] * (source == target) + ["cluster"] * 2 * (source in build.cluster_of(target))
    scope = build.choose(*scopes, "gpu")
    word = build.flag(build.choose(None, target) if scopes else None)
    narrow = None
    if source != target and scopes and build.weakens("block scope in a cluster"):
        narrow = "cta"
    elif not scopes and build.weakens("cluster scope across clusters"):
        narrow = "cluster"
    # On a GPU, a load at too narrow a scope could spin on its own cache for ever.
    release_scope, acquire_scope = build.choose((narrow, None), (None, narrow))
    order = "relaxed" if release_scope or build.chance(0.5) else "release"
    if order == "relaxed":
        sync.fence(build, sources, build.choose("release", "acq_rel"), release_scope or scope)
    signal = accesses.store if len(sources) == 1 else accesses.increment
    signal(build, sources, word, order, scope)
    if word.space == "global" and build.weakens("flag of another size"):
        word = replace(word, size=build.choose(2, 8))
    order = "relaxed" if acquire_scope or build.chance(0.5) else "acquire"
    accesses.load(build, targets, word, order, scope, until=len(sources))
    if order == "relaxed":
        sync.fence(build, targets, build.choose("acquire", "acq_rel"), acquire_scope or scope)
    build.note(f"flag at {scope}")
