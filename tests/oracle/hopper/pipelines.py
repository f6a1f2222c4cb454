"""Loops that reuse the stages of a ring buffer.

A weakness moves or drops only what guards the data. Each phase of an mbarrier still ends before the
next one gets an arrival, and no waiter can fall two phases behind.
"""

from dataclasses import replace

from oracle.hopper import accesses
from oracle.hopper import synchronization as sync
from oracle.hopper.program import INDEX, ROUND, Span
from oracle.hopper.synchronization import Signal


class Ring:
    def __init__(self, build, size):
        self.build, self.size = build, size
        self.stages = build.choose(2, 2, 3)
        self.rounds = 2 * self.stages + build.choose(0, 1)
        self.start = build.choose(0, 0, 1024, 128, 640)

    def stage(self, block, lag=0):
        address = (ROUND - lag) % self.stages * self.size + self.start
        return Span("shared", address, self.size, block)

    def signal(self, first, lag=0):
        address = (ROUND - lag) % self.stages * 8 + first.address
        return Signal(replace(first, address=address), (ROUND - lag) // self.stages)

    def read(self, threads, stage):
        build, size = self.build, self.build.choose(4, 16)
        count = build.choose(1, 5, self.size // size)
        index = (INDEX * build.choose(1, 7) + build.rng.randrange(64)) % count
        accesses.load(build, threads, element(stage, index, size))


def element(span, index, size):
    return replace(span, address=index * size + span.address, size=size)


def copy_pipeline(build):
    """All threads fill and read each stage, with groups of cp.async and one barrier a round."""
    build.note("cp.async pipeline")
    block, size = build.scenario.blocks[0], build.choose(*build.dialect.copy_sizes)
    threads = build.in_block(block)
    ring = Ring(build, size * min(len(threads), 128))
    ahead, fillers = ring.stages - 1, threads & build.warpgroup(block)
    with build.loop(ring.rounds + ahead):
        if is_early := build.weakens("barrier before the wait"):
            sync.syncthreads(build, [block])
        newest = ahead - 1 + build.weakens("pipeline waits for too little")
        accesses.wait_for_groups(build, threads, "cp.async", newest)
        if not is_early:
            sync.syncthreads(build, [block])
        with build.only_in(range(ring.rounds)):
            source = Span("given", INDEX * size, size)
            accesses.copy(build, fillers, element(ring.stage(block), INDEX, size), source)
        accesses.commit(build, threads, "cp.async")
        with build.only_in(range(ahead, ring.rounds + ahead)):
            ring.read(threads, ring.stage(block, ahead))
    accesses.wait_for_all_copies(build, threads)


def store_pipeline(build):
    """Some warps fill each stage, and one thread stores it."""
    build.note("bulk store pipeline")
    block, size = build.scenario.blocks[0], build.choose(4, 16)
    threads = {thread for thread in build.in_block(block) if thread.index < 64}
    ring, leader = Ring(build, size * len(threads)), {build.pick(build.in_block(block))}
    with build.loop(ring.rounds):
        newest = ring.stages - 1 + build.weakens("pipeline waits for too little")
        accesses.wait_for_groups(build, leader, "bulk", newest, only_reads=True)
        sync.syncthreads(build, [block])
        accesses.store(build, threads, element(ring.stage(block), INDEX, size))
        sync.proxy_fence(build, threads, "shared::cta")
        sync.syncthreads(build, [block])
        target = Span("global", ROUND * ring.size + build.base, ring.size)
        accesses.bulk_store(build, leader, target, ring.stage(block))
        accesses.commit(build, leader, "bulk")
    accesses.wait_for_groups(build, leader, "bulk")


class Specialized:
    """The last warp of a block fills the stages and others read them, with two mbarriers each."""

    def __init__(self, build):
        self.build = build
        self.way = build.dialect.filling
        self.blocks = [build.scenario.blocks[0]]
        if build.dialect.cluster_size > 1 and build.chance(0.7):
            self.way, self.blocks = "multicast", build.cluster_of(self.blocks[0])
        self.scope = "cluster" if self.way == "multicast" else "cta"
        self.multiplies = build.dialect.block_size > 128 and build.chance(0.8)
        is_wide = self.way in ("bulk", "multicast")
        self.ring = Ring(build, build.choose(256, 1024, 1280, 2048) if is_wide else 512)
        early = "early release" + " in a cluster" * (self.way == "multicast")
        self.is_early = build.weakens(early)
        self.is_alone = not self.multiplies and build.weakens("one lane releases a stage alone")
        self.lag = build.choose(0, 1, 1, 1) if self.multiplies else 0
        self.is_in_flight = self.multiplies and build.weakens("release with a wgmma in flight")
        # Only a wait for a wgmma shows that the other warps have passed their own waits.
        spacings = [1, 32] + [128] * (self.multiplies and not (self.is_early or self.is_in_flight))
        self.spacing = 32 if self.is_alone else build.choose(*spacings)
        self.consumer_count = 128 if self.multiplies else min(64, build.dialect.block_size - 32)
        arrivals = self.consumer_count // self.spacing * len(self.blocks)
        self.full = self.mbarriers(1 if is_wide else 32)
        self.empty = self.mbarriers(arrivals)

    def mbarriers(self, arrivals):
        """A multicast needs its mbarrier at one address in both blocks."""
        build = self.build
        first = build.mbarrier(self.blocks[0], arrivals, stages=self.ring.stages)
        for block in self.blocks[1:]:
            row = build.mbarriers[-self.ring.stages :]
            build.mbarriers += [(replace(span, owner=block), arrivals) for span, _ in row]
        return first

    def write(self):
        build = self.build
        build.note(f"pipeline filled by {self.way}")
        with build.loop(self.ring.rounds):
            for block in self.blocks:
                self.produce(block)
            for block in self.blocks:
                self.consume(block)
        for block in self.blocks if self.multiplies else []:
            accesses.wait_for_groups(build, build.warpgroup(block), "wgmma")

    def produce(self, block):
        build, ring = self.build, self.ring
        warp = build.warps_of({max(build.in_block(block))})
        full, empty = (ring.signal(first).in_block(block) for first in (self.full, self.empty))
        stage, source = ring.stage(block), Span("given", 0, ring.size)
        elected = build.chance(0.5)
        threads = warp if elected or self.way in ("cp.async", "stores") else {build.pick(warp)}
        sync.wait(build, threads, replace(empty, number=empty.number - 1), scope=self.scope)
        if self.way == "stores":
            accesses.store(build, warp, element(stage, INDEX % 32, 16))
            if self.multiplies:
                sync.proxy_fence(build, warp, "shared::cta")
            sync.arrive(build, warp, full)
        elif self.way == "cp.async":
            accesses.copy(build, warp, *(element(span, INDEX % 32, 16) for span in (stage, source)))
            sync.arrive_with_copies(build, warp, full, noinc=True)
        else:
            sync.arrive(build, threads, full, expects=ring.size, elected=elected)
            share = ring.size // len(self.blocks)
            spans = (element(span, self.blocks.index(block), share) for span in (stage, source))
            multicast = self.way == "multicast"
            accesses.bulk_load(build, threads, *spans, full, multicast=multicast, elected=elected)

    def consume(self, block):
        build, ring = self.build, self.ring
        threads = {each for each in build.in_block(block) if each.index < self.consumer_count}
        stage = ring.stage(block)
        if not self.multiplies and build.weakens("read before the wait"):
            ring.read(threads, stage)
        sync.wait(build, threads, ring.signal(self.full).in_block(block), scope=self.scope)
        if self.is_early:
            self.release(threads, 0)
        if self.multiplies:
            if self.way == "cp.async":
                sync.proxy_fence(build, threads, "shared::cta")
            a = replace(stage, size=2048 if ring.size == 2048 else 256)
            accesses.multiply(build, threads, a, element(stage, ring.size // 256 - 1, 256))
            accesses.wait_for_groups(build, threads, "wgmma", self.lag + self.is_in_flight)
        else:
            if self.is_alone:
                sync.syncwarp(build, threads)
            ring.read(threads, stage)
        if not self.is_early:
            with build.only_in(range(self.lag, ring.rounds)):
                self.release(threads, self.lag)

    def release(self, threads, lag):
        build = self.build
        if self.spacing > 1 and not self.is_alone:
            sync.syncwarp(build, threads)
        elected = self.spacing == 32 and not self.is_alone and build.chance(0.5)
        if not elected:
            threads = {thread for thread in threads if thread.index % self.spacing == 0}
        for block in self.blocks:
            empty = self.ring.signal(self.empty, lag).in_block(block)
            sync.arrive(build, threads, empty, scope=self.scope, elected=elected)
