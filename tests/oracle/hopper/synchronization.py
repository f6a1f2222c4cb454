"""The steps that order accesses: each one's PTX, and its events."""

from dataclasses import dataclass, replace

from oracle import events
from oracle.hopper.operands import address, ptx, state_space
from oracle.hopper.program import Number, Span, value

RESTRICTIONS = {
    ("release", "shared"): "release.sync_restrict::shared::cta",
    ("acquire", "shared"): "acquire.sync_restrict::shared::cluster",
    ("release", "mbarrier"): "mbarrier_init.release",
}


@dataclass(frozen=True)
class Signal:
    """A phase of an mbarrier. Phase -1 is complete from the start."""

    span: Span
    number: Number | int = 0

    def in_block(self, block):
        return replace(self, span=replace(self.span, owner=block))

    def phase(self, now):
        barrier = self.span.owner, value(self.span.address, now)
        return events.Phase(barrier, value(self.number, now))

    def use(self, now):
        return self.span.access(now, "load")


def halves(name_of):
    return [
        lambda now: events.Arrive(now.thread, name_of(now)),
        lambda now: events.Depart(now.thread, name_of(now)),
    ]


def syncwarp(build, threads, mask=0xFFFFFFFF):
    meeting = halves(lambda now: (now.line, now.round, now.thread.block, now.thread.index // 32))
    build.add(threads, f"__syncwarp({mask:#x});", *meeting)


def syncthreads(build, blocks):
    build.note("__syncthreads")
    meeting = halves(lambda now: (now.line, now.round, now.thread.block))
    build.add(build.in_blocks(blocks), "__syncthreads();", *meeting)


def named_barrier(build, arriving, waiting):
    build.note("named barrier")
    number, count = next(build.barrier_numbers), len(arriving | waiting)
    arrive, depart = halves(lambda now: (number, now.round))
    build.add(arriving, ptx(f"barrier.arrive {number}, {count};"), arrive)
    build.add(waiting, ptx(f"barrier.sync {number}, {count};"), arrive, depart)


def cluster_arrive(build, blocks, order="release"):
    """Return a function that adds the wait."""
    build.note("barrier.cluster")
    threads, name = build.in_blocks(blocks), object()

    def phase(now):
        return events.Phase((name, now.thread.block // 2), now.round)

    def add(instruction, event):
        if aligned := build.chance(0.3):
            syncwarp(build, threads)
        build.add(threads, ptx(f"barrier.cluster.{instruction}{'.aligned' * aligned};"), event)

    add(f"arrive.{order}", lambda now: events.PhaseArrive(now.thread, phase(now), order, "cluster"))
    return lambda: add(
        "wait", lambda now: events.PhaseWait(now.thread, phase(now), scope="cluster")
    )


def fence(build, threads, order, scope, only=None):
    build.note(f"fence of {only}" if only else f"fence at {scope}")
    statement = ptx(f"fence.{RESTRICTIONS.get((order, only), order)}.{scope};")
    build.add(threads, statement, lambda now: events.Fence(now.thread, order, scope, only))


def proxy_fence(build, threads, space=None):
    build.note(f"proxy fence of {space}" if space else "proxy fence")
    only = space and space.partition("::")[0]
    statement = ptx(f"fence.proxy.async.{space};" if space else "fence.proxy.async;")
    build.add(threads, statement, lambda now: events.ProxyFence(now.thread, only))


def initialize(build, thread, mbarriers):
    statements = [
        ptx(f"mbarrier.init.shared::cta.b64 [%0], {count};", address(span, [thread]))
        for span, count in mbarriers
    ]
    stores = [lambda now, span=span: span.access(now, "store") for span, _ in mbarriers]
    build.add({thread}, " ".join(statements), *stores)


def arrive(
    build, threads, signal, order="release", scope="cta", *, count=1, expects=0, elected=False
):
    """A thread that arrives in its own block keeps the token."""
    space = state_space(signal.span, threads)
    build.note("remote arrival" if space == "shared::cluster" else f"{order} arrival")
    rest = f", {expects or count}" if expects or count > 1 else ""
    mnemonic = f"mbarrier.arrive{'.expect_tx' * bool(expects)}.{order}.{scope}.{space}.b64"
    operand = address(signal.span, threads)
    if space == "shared::cluster":
        statement = ptx(f"{mnemonic} _, [%0]{rest};", operand)
    else:
        statement = ptx(f"{mnemonic} %0, [%1]{rest};", operand, outputs=['"=l"(token)'])
    build.add(
        threads,
        statement,
        signal.use,
        lambda now: events.PhaseArrive(now.thread, signal.phase(now), order, scope),
        elected=elected,
    )


def arrive_with_copies(build, threads, signal, *, noinc):
    build.note("cp.async.mbarrier.arrive" + ".noinc" * noinc)
    text = f"cp.async.mbarrier.arrive{'.noinc' * noinc}.shared::cta.b64 [%0];"
    build.add(
        threads,
        ptx(text, address(signal.span, threads)),
        signal.use,
        lambda now: events.CopiesArrive(now.thread, signal.phase(now), noinc),
    )


def wait(build, threads, signal, order="acquire", scope="cta", *, by_token=False):
    build.note("wait by token" if by_token else f"{order} wait")
    verb = build.choose("try_wait", "try_wait", "test_wait") + ".parity" * (not by_token)
    test = f"mbarrier.{verb}.{order}.{scope}.shared::cta.b64 p, [%1], %2;"
    awaited = '"l"(token)' if by_token else f'"r"({(signal.number + 2) % 2})'
    text = f"{{ .reg .pred p; {test} selp.u32 %0, 1, 0, p; }}"
    statement = ptx(text, address(signal.span, threads), awaited, outputs=['"=r"(r)'])
    build.add(
        threads,
        f"do {{ {statement} }} while (!r);",
        signal.use,
        lambda now: events.PhaseWait(now.thread, signal.phase(now), order, scope),
    )
