"""The steps that access memory: each one's PTX, and its events."""

from dataclasses import replace
from functools import partial

from oracle.events import Commit, GroupWait
from oracle.hopper.operands import address, generic_address, is_remote, ptx, state_space
from oracle.hopper.program import BOXES, ROW_BYTES, Span
from oracle.hopper.synchronization import syncwarp

RESULTS = {
    2: ("u16 %0", ['"=h"(h)']),
    4: ("u32 %0", ['"=r"(r)']),
    8: ("u64 %0", ['"=l"(l)']),
    16: ("v4.u32 {%0, %1, %2, %3}", ['"=r"(r)', '"=r"(r2)', '"=r"(r3)', '"=r"(r4)']),
}
VALUES = {2: ("u16", "1"), 4: ("u32", "1"), 8: ("u64", "1"), 16: ("v4.u32", "{1, 2, 3, 4}")}
ACCUMULATORS = [f'"+r"(d[{n}])' for n in range(4)]
SIGNALS = "mbarrier::complete_tx::bytes"


def event(span, kind, **details):
    return partial(span.access, kind=kind, **details)


def signalling(span, kind, engine, signal):
    return lambda now: span.access(now, kind, engine=engine, signals=signal.phase(now))


def collective(spans, kind, **details):
    """Every thread may touch every byte."""

    def make(span, now):
        return span.access(now, kind, collective=f"{now.line}, {now.round}", **details)

    return [partial(make, span) for span in spans]


def qualified(build, opcode, threads, span, order, scope):
    """Return a mnemonic with no type, and its address operand."""
    if is_remote(span, threads):
        build.note("distributed shared memory")
    if order == "nc":
        return f"{opcode}.global.nc", address(span, threads)
    opcode += f".{order}.{scope}" if scope else ""
    if build.chance(0.25):
        return opcode, generic_address(span, threads)
    return f"{opcode}.{state_space(span, threads)}", address(span, threads)


def load(build, threads, span, order="weak", scope=None, until=None):
    mnemonic, operand = qualified(build, "ld", threads, span, order, scope)
    result, outputs = RESULTS[span.size]
    statement = ptx(f"{mnemonic}.{result}, [%{len(outputs)}];", operand, outputs=outputs)
    if until:
        statement = f"do {{ {statement} }} while ({outputs[0][-2]} != {until});"
    build.add(threads, statement, event(span, "load", order=order, scope=scope))


def store(build, threads, span, order="weak", scope=None):
    mnemonic, operand = qualified(build, "st", threads, span, order, scope)
    suffix, values = VALUES[span.size]
    statement = ptx(f"{mnemonic}.{suffix} [%0], {values};", operand)
    build.add(threads, statement, event(span, "store", order=order, scope=scope))


def clear(build, threads, flag):
    build.add(threads, ptx("st.shared.u32 [%0], 0;", address(flag, threads)), event(flag, "store"))


def increment(build, threads, span, order, scope):
    mnemonic, operand = qualified(build, "red", threads, span, order, scope)
    statement = ptx(f"{mnemonic}.add.u32 [%0], 1;", operand)
    build.add(threads, statement, event(span, "reduction", order=order, scope=scope))


def copy(build, threads, target, source):
    build.note("cp.async")
    cache = build.choose("ca", "cg") if target.size == 16 else "ca"
    # The rest of the target is filled with zeros.
    read = build.choose(*[target.size] * 3, target.size // 2)
    sizes = f"{target.size}" + f", {read}" * (read < target.size)
    text = f"cp.async.{cache}.shared.global [%0], [%1], {sizes};"
    build.add(
        threads,
        ptx(text, address(target, threads), address(source, threads)),
        event(replace(source, size=read), "load", engine="cp.async"),
        event(target, "store", engine="cp.async"),
    )


def bulk_load(build, threads, target, source, signal, *, multicast=False, elected=False):
    """Copy from global memory, or from the block's shared memory to its peer's."""
    build.note("multicast" if multicast else "bulk load" if source.owner is None else "remote copy")
    text = f"cp.async.bulk.shared::cluster.{state_space(source, threads)}.{SIGNALS}"
    text += f"{'.multicast::cluster' * multicast} [%0], [%1], {target.size}, [%2]"
    operands = [address(span, threads) for span in (target, source, signal.span)]
    statement = ptx(f"{text}, %3;", *operands, '"h"((unsigned short)3)') if multicast else None
    events = [signalling(source, "load", "bulk", signal)]
    for block in build.cluster_of(target.owner) if multicast else [target.owner]:
        there = signal.in_block(block)
        events += [there.use, signalling(replace(target, owner=block), "store", "bulk", there)]
    build.add(threads, statement or ptx(f"{text};", *operands), *events, elected=elected)


def bulk_store(build, threads, target, source, *, reduces=False):
    build.note("bulk reduction" if reduces else "bulk store")
    text = f"cp{'.reduce' * reduces}.async.bulk.global.shared::cta.bulk_group{'.add.u32' * reduces}"
    operands = address(target, threads), address(source, threads)
    atomic = {"order": "relaxed", "scope": "gpu"} if reduces else {}
    build.add(
        threads,
        ptx(f"{text} [%0], [%1], {target.size};", *operands),
        event(source, "load", engine="bulk"),
        event(target, "reduction" if reduces else "store", engine="bulk", **atomic),
    )


def tensor_operands(box, corner):
    """Return a fence for the map, the map and coordinates, and the box's rows within the tensor."""
    (width, height), (y, x) = BOXES[box], divmod(corner, ROW_BYTES)
    tensor_map = f'"l"(maps + {128 * box})'
    fence = ptx("fence.proxy.tensormap::generic.acquire.sys [%0], 128;", tensor_map)
    rows = Span("global", corner, 0).rows(height, min(width, ROW_BYTES - x), ROW_BYTES)
    return fence, (tensor_map, f'"r"({x})', f'"r"({y})'), rows


def tensor_load(build, threads, target, box, corner, signal):
    build.note("tensor load")
    fence, tensor, rows = tensor_operands(box, corner)
    text = f"cp.async.bulk.tensor.2d.shared::cluster.global.{SIGNALS} [%3], [%0, {{%1, %2}}], [%4];"
    build.add(
        threads,
        f"{fence} {ptx(text, *tensor, address(target, threads), address(signal.span, threads))}",
        signal.use,
        *(signalling(row, "load", "bulk", signal) for row in rows),
        signalling(target, "store", "bulk", signal),
    )


def tensor_store(build, threads, box, corner, source):
    build.note("tensor store")
    fence, tensor, rows = tensor_operands(box, corner)
    text = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
    build.add(
        threads,
        f"{fence} {ptx(text, *tensor, address(source, threads))}",
        event(source, "load", engine="bulk"),
        *(event(row, "store", engine="bulk") for row in rows),
    )


def store_async(build, threads, target, signal):
    build.note("st.async")
    suffix, values = VALUES[target.size]
    text = f"st.async.weak.shared::cluster.{SIGNALS}.{suffix} [%0], {values}, [%1];"
    statement = ptx(text, address(target, threads), address(signal.span, threads))
    build.add(threads, statement, signal.use, signalling(target, "store", "st.async", signal))


def commit(build, threads, engine):
    statement = ptx(f"cp.async{'.bulk' * (engine == 'bulk')}.commit_group;")
    build.add(threads, statement, lambda now: Commit(now.thread, engine))


def wait_for_groups(build, threads, engine, newest=0, *, only_reads=False):
    if engine == "wgmma":
        syncwarp(build, threads)
        statement = ptx(f"wgmma.wait_group.sync.aligned {newest};", outputs=ACCUMULATORS)
    else:
        bulk, read = ".bulk" * (engine == "bulk"), ".read" * only_reads
        statement = ptx(f"cp.async{bulk}.wait_group{read} {newest};")
    build.note(f"{engine} wait{' for reads' * only_reads}{' with groups pending' * bool(newest)}")
    build.add(threads, statement, lambda now: GroupWait(now.thread, engine, newest, only_reads))


def wait_for_all_copies(build, threads):
    build.note("wait_all")
    events = (
        lambda now: Commit(now.thread, "cp.async"),
        lambda now: GroupWait(now.thread, "cp.async"),
    )
    build.add(threads, ptx("cp.async.wait_all;"), *events)


def multiply(build, threads, a, b):
    """Issue and commit a wgmma. B has 256 bytes. A has 2,048, or 256 that all its rows repeat."""
    build.note("wgmma")

    def descriptor(span):
        strides = 8 << 16 | (16 << 32) * (span.size > 256)
        return f'"l"(at(tile + {span.address}) >> 4 & 0x3FFFull | {strides:#x}ull)'

    product = "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3}, %4, %5, 1;"
    text = f"wgmma.fence.sync.aligned; {product} wgmma.commit_group.sync.aligned;"
    syncwarp(build, threads)
    statement = ptx(text, descriptor(a), descriptor(b), outputs=ACCUMULATORS)
    reads = collective([a, b], "load", engine="wgmma")
    build.add(threads, statement, *reads, lambda now: Commit(now.thread, "wgmma"))


def move_fragment(build, warp, kind, corner, pitch):
    """Load a wmma tile of 16 rows of 32 bytes, or store one of 16 rows of 64."""
    build.note(f"wmma {kind}")
    shape = f"sync.aligned.row.m16n16k16.{corner.space}"
    if kind == "load":
        registers = ", ".join(f"f{n}" for n in range(8))
        text = f"{{ .reg .b32 f<8>; wmma.load.a.{shape}.f16 {{{registers}}}, [%0], {pitch // 2}; }}"
    else:
        registers = ", ".join(["f"] * 8)
        text = f"wmma.store.d.{shape}.f32 [%0], {{{registers}}}, {pitch // 4};"
        text = f"{{ .reg .f32 f; mov.b32 f, 0; {text} }}"
    syncwarp(build, warp)
    rows = corner.rows(16, 32 if kind == "load" else 64, pitch)
    build.add(warp, ptx(text, address(corner, warp)), *collective(rows, kind))
