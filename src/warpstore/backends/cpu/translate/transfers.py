"""Moves, loads, stores and fences."""

from llvmlite import ir

from warpstore.backends.cpu.runtime import services
from warpstore.backends.cpu.runtime.state import Space
from warpstore.backends.cpu.translate.addresses import SHARED, SPACES, Access, locate, stated_space
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.unit import I64
from warpstore.ptx import tree

VECTORS = {"v2": 2, "v4": 4, "v8": 8}
SCOPES = {"cta", "cluster", "gpu", "sys"}
ORDERS = {"relaxed", "acquire", "release", "acq_rel"}
CACHE_HINTS = {
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L1::no_allocate", "L2::cache_hint"),
    *(f"L2::{size}B" for size in (64, 128, 256)),
    *(f"L{n}::evict_{when}" for n in (1, 2) for when in ("normal", "unchanged", "first", "last")),
}
_STRONG = {"volatile", "mmio", *ORDERS}


def elements(e: Emitter, operand: tree.Operand) -> tuple[tree.Operand, ...]:
    count = e.choice(VECTORS, 1)
    if isinstance(operand, tree.Vector) and len(operand.items) == count:
        return operand.items
    if count > 1:
        raise e.malformed(f"expected a vector of {count}")
    return (operand,)


def element_type(e: Emitter) -> ir.IntType:
    if e.type() == "pred":
        raise e.malformed("a predicate cannot be in memory")
    return ir.IntType(tree.TYPE_BITS[e.type()])


def load_atomically(e: Emitter, pointer: ir.Value, kind: ir.IntType) -> ir.Value:
    return e.builder.load_atomic(pointer, "acquire", kind.width // 8, typ=kind)


def note_progress(e: Emitter, old: ir.Value, new: ir.Value) -> None:
    changed = e.builder.zext(e.builder.icmp_unsigned("!=", old, new), I64)
    e.set_state("progressed", e.builder.or_(e.state("progressed"), changed))


def _move(e: Emitter) -> None:
    e.allow(tree.TYPE_BITS, VECTORS)
    target, source = e.operands(2)
    values = [e.read(each, e.type()) for each in elements(e, source)]
    for each, value in zip(elements(e, target), values, strict=True):
        e.write(each, value)


def _access(e: Emitter, kind: str) -> Access:
    e.allow(tree.TYPE_BITS, SPACES, VECTORS, SCOPES, CACHE_HINTS, _STRONG, ["weak"])
    size = element_type(e).width // 8 * e.choice(VECTORS, 1)
    space = stated_space(e)
    strong = space != Space.LOCAL and not _STRONG.isdisjoint(e.instruction.modifiers)
    return Access(space, size, kind, strong)


def _load(e: Emitter) -> None:
    access, kind = _access(e, "load"), element_type(e)
    target, address, *_ = e.operands(2, 3)
    pointer = locate(e, address, access)
    for index, each in enumerate(elements(e, target)):
        at = e.offset_pointer(pointer, index * kind.width // 8)
        if access.synchronizes:
            value = load_atomically(e, at, kind)
        else:
            value = e.builder.load(at, typ=kind, align=1)
        e.write(each, value, e.type())


def _store(e: Emitter) -> None:
    access, kind = _access(e, "store"), element_type(e)
    address, source, *_ = e.operands(2, 3)
    pointer = locate(e, address, access)
    # A spin loop may store the same word each time: Triton broadcasts an atomic's result that way.
    is_compared = access.synchronizes or access.space in SHARED
    for index, each in enumerate(elements(e, source)):
        at, value = e.offset_pointer(pointer, index * kind.width // 8), e.read(each, e.type())
        if access.synchronizes:
            note_progress(e, load_atomically(e, at, kind), value)
            e.builder.store_atomic(value, e.typed(at, kind), "release", kind.width // 8)
        else:
            if is_compared:
                note_progress(e, e.builder.load(at, typ=kind, align=1), value)
            e.builder.store(value, at, align=1)
    if not is_compared and not any(m.startswith("param") for m in e.instruction.modifiers):
        e.set_state("progressed", I64(1))


def _fence(e: Emitter) -> None:
    """Emit a fence. A launch runs on one host thread, so only `.sys` needs a hardware fence."""
    e.service(services.preemption_point, e.site(), 0)
    if "sys" in e.instruction.modifiers:
        e.builder.fence("seq_cst")


def _create_policy(e: Emitter) -> None:
    e.write(e.operands(1, 2, 3, 4)[0], I64(0))


def _hint(e: Emitter) -> None:
    """Ignore a hint: there is no cache, register file or next launch to tune, and none faults."""


HANDLERS: dict[str, Handler] = {
    "mov": _move,
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "fence": _fence,
    "membar": _fence,
    "createpolicy": _create_policy,
    **dict.fromkeys(["prefetch", "prefetchu", "applypriority", "discard", "pmevent"], _hint),
    **dict.fromkeys(["griddepcontrol", "setmaxnreg"], _hint),
}
