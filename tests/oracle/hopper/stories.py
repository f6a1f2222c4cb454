"""A row of operations on the bytes around one point of shared memory and one of global memory.

The threads of an operation do not conflict. It waits for whatever it issues, and a link orders it
before the next. Every access is within 2,560 bytes of its point.
"""

from dataclasses import replace

from oracle.hopper import accesses
from oracle.hopper import synchronization as sync
from oracle.hopper.links import link
from oracle.hopper.program import BOXES, INDEX, ROW_BYTES, Span
from oracle.hopper.synchronization import Signal

WIDE_SIZES = [16, 64, 256, 512, 1024, 1024, 1280, 2048, 2048]


class Story:
    def __init__(self, build):
        self.build, self.rng = build, build.rng
        self.home = build.choose(*build.scenario.blocks)  # has the shared memory
        self.points = {
            "shared": self.rng.randrange(3072, 4096, 16),
            "global": build.base + self.rng.randrange(3072, 4096, 16),
        }
        self.holders = set()  # each access so far is over for one of these threads
        self.unfenced = set()  # spaces with a generic write since their last proxy fence
        self.has_global_write = False
        self.to_come = []

    def write(self):
        self.to_come = self.choose_operations()
        while self.to_come:
            self.to_come.pop(0)()

    def choose_operations(self):
        build, dialect = self.build, self.build.dialect
        writes = [self.write_shared] * 3 + [self.copy] * 3 + [self.store_fragment]
        stores = [self.bulk_store] * dialect.has_phases
        reads = [self.read_shared] * 3 + stores * 2 + [self.load_fragment]
        writes += [self.bulk_load] * 4 * dialect.has_mbarriers
        reads += [self.multiply] * 2 * (dialect.has_phases and dialect.block_size > 128)
        if dialect.cluster_size > 1:
            writes += [self.store_async] * 3 + [self.write_shared] * 2
            reads += [self.remote_copy] * 3
        others = [self.write_global, self.read_global, self.read_noncoherent]
        chosen = [build.choose(*writes, *reads[:4], *others)]
        for _ in range(build.choose(1, 2, 2, 3)):
            if chosen[-1] in (self.bulk_store, *others) and build.chance(0.6):
                choices = [*others, self.copy, *stores]
            elif chosen[-1] in writes:
                choices = reads * 3 + writes + others
            else:
                choices = writes * 2 + reads[:4] + others
            chosen.append(build.choose(*choices))
        return chosen

    def cast(self, block, *, is_crowd=False):
        build = self.build
        everyone = build.in_block(block)
        nearby = build.warps_of(self.holders & everyone) or everyone
        first = build.pick(build.choose(everyone, nearby, self.holders & everyone or everyone))
        if is_crowd:
            return build.choose(everyone, build.warps_of({first}), build.warps_of({first}), {first})
        return {first}

    def cast_readers(self, block):
        if self.build.chance(0.5):
            return self.cast(block, is_crowd=True)
        return {self.build.pick(self.build.in_block(block)) for _ in range(self.rng.randint(2, 6))}

    def block_for(self, space):
        blocks = self.build.scenario.blocks
        return self.build.choose(
            *(blocks if space == "global" else self.build.cluster_of(self.home))
        )

    def span(self, space, address, size):
        return Span(space, address, size, self.home if space == "shared" else None)

    def slices(self, space, threads, size):
        """Each thread has an element of its own, and one of these is at the point."""
        hit = self.build.pick(threads).index
        return self.span(space, INDEX * size + (self.points[space] - hit * size), size)

    def wide(self, space, size, alignment=16):
        point = self.points[space]
        if size >= 1024 and self.build.chance(0.5):
            self.build.note("whole KiB" if size % 1024 == 0 else "whole KiB and a part")
            alignment = 1024
        starts = range(point - point % alignment, point - size, -alignment)
        return self.span(space, self.rng.choice(starts), size)

    def enter(self, threads, *async_spaces):
        """Order all accesses so far before these threads, and before the async proxy in spaces."""
        build = self.build
        needed = self.unfenced.intersection(async_spaces)
        if needed and self.holders and build.weakens("proxy fence in a bystander"):
            bystander = {build.pick(build.in_block(min(threads).block))}
            link(build, self.holders, threads | bystander)
            self.fence_proxy(bystander, needed)
        elif needed and not build.weakens("no proxy fence"):
            bystander = self.cast(min(threads).block)
            fencing = build.choose(self.holders, self.holders, threads, bystander)
            if fencing is not self.holders:
                link(build, self.holders, fencing)
            self.fence_proxy(fencing, needed)
            if fencing is not threads:
                link(build, fencing, threads)
        elif self.holders:
            link(build, self.holders, threads)
        self.unfenced -= needed
        self.holders = threads

    def fence_proxy(self, threads, spaces):
        build = self.build
        shared = "shared::cluster" if build.dialect.cluster_size > 1 else "shared::cta"
        names = {"shared": shared, "global": "global"}
        if build.weakens("proxy fence of another space"):
            sync.proxy_fence(build, threads, names["global" if "shared" in spaces else "shared"])
        elif len(spaces) == 1 and build.chance(0.6):
            sync.proxy_fence(build, threads, names[min(spaces)])
        else:
            sync.proxy_fence(build, threads)

    def will_write(self, space, threads):
        """Call it before a generic write is made or waited for."""
        self.has_global_write |= space == "global"
        if self.build.weakens("proxy fence too early"):
            sync.proxy_fence(self.build, threads)
        else:
            self.unfenced.add(space)

    def write_plainly(self, space):
        build = self.build
        threads = self.cast(self.block_for(space), is_crowd=True)
        self.enter(threads)
        self.will_write(space, threads)
        span = self.slices(space, threads, build.choose(2, 4, 8, 16))
        if build.dialect.cluster_size > 1 and build.weakens("write after the cluster's arrival"):
            cluster = build.cluster_of(min(threads).block)
            wait = sync.cluster_arrive(build, cluster)
            accesses.store(build, threads, span)
            wait()
            self.holders = self.cast(build.peer_of(min(threads).block))
        else:
            accesses.store(build, threads, span)

    def read_plainly(self, space, order="weak"):
        build = self.build
        threads, size = self.cast_readers(self.block_for(space)), build.choose(2, 4, 8, 16)
        self.enter(threads)
        if build.chance(0.5):
            build.note("many readers of one word")
            accesses.load(build, threads, self.span(space, self.points[space], size), order)
        else:
            accesses.load(build, threads, self.slices(space, threads, size), order)

    def write_shared(self):
        self.write_plainly("shared")

    def write_global(self):
        self.write_plainly("global")

    def read_shared(self):
        self.read_plainly("shared")

    def read_global(self):
        self.read_plainly("global")

    def read_noncoherent(self):
        if not self.has_global_write or self.build.weakens("stale read"):
            self.build.note("ld.global.nc")
            self.read_plainly("global", "nc")

    def move_fragment(self, kind):
        build = self.build
        space = build.choose("shared", "shared", "global")
        warp = build.warps_of(self.cast(self.home))
        self.enter(warp)
        if kind == "store":
            self.will_write(space, warp)
        pitch, point = build.choose(64, 96), self.points[space]
        corner = self.span(space, point - point % 32 - pitch * self.rng.randrange(16), 0)
        accesses.move_fragment(build, warp, kind, corner, pitch)

    def load_fragment(self):
        self.move_fragment("load")

    def store_fragment(self):
        self.move_fragment("store")

    def copy(self):
        build = self.build
        threads, size = self.cast(self.home, is_crowd=True), build.choose(*build.dialect.copy_sizes)
        self.enter(threads)
        target, source = (self.slices(space, threads, size) for space in ("shared", "global"))
        build.endings.append(lambda: accesses.wait_for_all_copies(build, threads))
        if build.dialect.has_mbarriers and build.chance(0.7):
            self.copy_behind_mbarrier(threads, target, source)
            return
        accesses.copy(build, threads, target, source)
        self.will_write("shared", threads)
        if build.weakens("no cp.async wait"):
            accesses.commit(build, threads, "cp.async")
        elif build.chance(0.3):
            accesses.wait_for_all_copies(build, threads)
        else:
            if not build.weakens("uncommitted copy"):
                accesses.commit(build, threads, "cp.async")
            self.wait_past_empty_groups(threads, "cp.async")
        if build.chance(0.4):
            build.note("read of a thread's own copy")
            accesses.load(build, threads, target)

    def wait_past_empty_groups(self, threads, engine, **details):
        newest = self.build.choose(0, 0, 1, 2)
        for _ in range(newest):
            accesses.commit(self.build, threads, engine)
        newest += self.build.weakens("wait leaves the group")
        accesses.wait_for_groups(self.build, threads, engine, newest, **details)

    def copy_behind_mbarrier(self, threads, target, source):
        build = self.build
        signal, noinc = Signal(build.mbarrier(self.home, len(threads))), build.chance(0.6)
        if is_late := noinc and build.weakens("copy after its arrival"):
            sync.arrive_with_copies(build, threads, signal, noinc=True)
        accesses.copy(build, threads, target, source)
        self.will_write("shared", threads)
        if not is_late and (noinc or not build.weakens("arrival without its copies")):
            sync.arrive_with_copies(build, threads, signal, noinc=noinc)
        if not noinc:
            sync.arrive(build, threads, signal)
        self.receive(signal, target, threads if noinc else set())

    def receive(self, signal, target, issuers, scope="cta"):
        """Some threads wait for a copy. Its completion tells them nothing of the issuers' past."""
        build = self.build
        waiters = self.cast_readers(self.home)
        kind = "remote " * (scope == "cluster")
        skipping = {build.pick(waiters)} if build.weakens(f"no wait for a {kind}copy") else set()
        if skipping:
            skipping = build.choose(skipping, build.warps_of(skipping) & waiters)
            build.endings.append(lambda: sync.wait(build, skipping, signal, scope=scope))
        sync.wait(build, waiters - skipping, signal, scope=scope)
        if skipping or build.chance(0.3):
            accesses.load(build, waiters, self.span("shared", self.points["shared"], 4))
        if issuers and build.weakens("completion as a release"):
            issuers = set()
        self.holders = waiters | issuers

    def box(self):
        """Return a tensor map's number, a corner from which it covers the point, and a tile."""
        number = self.rng.randrange(len(BOXES))
        (width, height), point = BOXES[number], self.points["global"]
        left = self.rng.randrange(0, min(width, point % ROW_BYTES + 1), 16)
        corner = point - left - ROW_BYTES * self.rng.randrange(height)
        return number, corner, self.wide("shared", width * height, 128)

    def bulk_load(self):
        build = self.build
        issuer = self.cast(self.home)
        self.enter(issuer, "shared", "global")
        signal = Signal(build.mbarrier(self.home, 1))
        if build.chance(0.3):
            number, corner, target = self.box()
            sync.arrive(build, issuer, signal, expects=target.size)
            accesses.tensor_load(build, issuer, target, number, corner, signal)
        else:
            size = build.choose(*WIDE_SIZES)
            target, source = self.wide("shared", size), self.wide("global", size)
            sync.arrive(build, issuer, signal, expects=size)
            pieces = build.choose(1, 1, 2) if size > 16 else 1
            halves = (
                span.rows(pieces, size // pieces, size // pieces) for span in (target, source)
            )
            for pair in zip(*halves, strict=True):
                accesses.bulk_load(build, issuer, *pair, signal)
        self.receive(signal, target, set())

    def remote_copy(self):
        """The story moves to the peer's shared memory, or stays to reuse the source."""
        build, size = self.build, self.build.choose(*WIDE_SIZES)
        issuer, source = self.cast(self.home), self.wide("shared", size)
        self.enter(issuer, "shared")
        self.home = build.peer_of(self.home)
        target, signal = self.wide("shared", size), Signal(build.mbarrier(self.home, 1))
        sync.arrive(build, self.cast(self.home), signal, expects=size)
        accesses.bulk_load(build, issuer, target, source, signal)
        self.receive(signal, target, issuer, "cluster")
        if build.weakens("source of a remote copy reused"):
            self.home, self.holders = source.owner, issuer
        elif build.chance(0.3):
            self.home = source.owner

    def store_async(self):
        build = self.build
        threads = self.cast(build.peer_of(self.home), is_crowd=True)
        self.enter(threads)
        target = self.slices("shared", threads, build.choose(4, 8, 16))
        signal = Signal(build.mbarrier(self.home, 1))
        sync.arrive(build, self.cast(self.home), signal, expects=target.size * len(threads))
        accesses.store_async(build, threads, target, signal)
        self.unfenced.add("shared")
        self.receive(signal, target, threads, "cluster")

    def bulk_store(self):
        build = self.build
        issuers = self.cast(self.home)
        way = build.choose("copy", "copy", "tensor", "reduction")
        if way == "reduction":
            issuers |= self.cast(self.home)
        self.enter(issuers, "shared", "global")
        self.has_global_write = True
        if way == "tensor":
            number, corner, source = self.box()
            # A store that the tensor's edge clips may or may not read the rest of its source.
            overhang = max(0, corner % ROW_BYTES + BOXES[number][0] - ROW_BYTES)
            accesses.tensor_store(build, issuers, number, corner - overhang, source)
        else:
            size = build.choose(*WIDE_SIZES)
            target, source = self.wide("global", size), self.wide("shared", size)
            accesses.bulk_store(build, issuers, target, source, reduces=way == "reduction")
        if way == "reduction" and build.dialect.has_flags:
            build.note("atomic beside a bulk reduction")
            accesses.increment(build, issuers, replace(target, size=4), "relaxed", "gpu")
            self.unfenced.add("global")
        accesses.commit(build, issuers, "bulk")
        build.endings.append(lambda: accesses.wait_for_groups(build, issuers, "bulk"))
        if build.weakens("bulk wait in another thread"):
            other = {build.pick(build.in_block(self.home) - issuers)}
            link(build, issuers, other)
            self.holders = other
        local = self.write_shared, self.read_shared, self.multiply, self.store_async
        only_reads = set(self.to_come) <= set(local) or build.weakens("wait only for the source")
        self.wait_past_empty_groups(self.holders, "bulk", only_reads=only_reads)

    def multiply(self):
        build = self.build
        threads = build.warpgroup(self.home)
        self.enter(threads, "shared")
        a, b = self.wide("shared", build.choose(256, 2048), 128), self.wide("shared", 256, 128)
        elsewhere = self.span("shared", 0, 256)
        accesses.multiply(build, threads, *build.choose((a, b), (a, elsewhere), (elsewhere, b)))
        if build.weakens("no wgmma wait"):
            build.endings.append(lambda: accesses.wait_for_groups(build, threads, "wgmma"))
            return
        accesses.wait_for_groups(build, threads, "wgmma")
        if build.chance(0.4):
            build.note("one thread speaks for its warpgroup")
            self.holders = {build.pick(threads)}
