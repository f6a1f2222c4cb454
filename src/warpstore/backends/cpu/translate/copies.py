"""`cp.async`. A copy completes immediately, so the wait instructions do nothing."""

from llvmlite import ir

from warpstore.backends.cpu.runtime.state import Space
from warpstore.backends.cpu.translate.addresses import Access, check, locate
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.mbarriers import arrive_after_copies
from warpstore.backends.cpu.translate.transfers import CACHE_HINTS
from warpstore.backends.cpu.translate.unit import I1, I64, Unsupported
from warpstore.ptx import tree


def _copy_async(e: Emitter) -> None:
    modifiers = e.instruction.modifiers
    if modifiers in (("async", "commit_group"), ("async", "wait_group"), ("async", "wait_all")):
        return
    if modifiers[:3] == ("async", "mbarrier", "arrive"):
        arrive_after_copies(e)
        return
    e.allow(["async", "shared", "shared::cta", "global"], CACHE_HINTS)
    target, source, size, *rest = e.operands(3, 4, 5)
    if not isinstance(size, tree.Integer) or size.value not in (4, 8, 16):
        raise e.malformed("the size must be 4, 8 or 16")
    if "L2::cache_hint" in modifiers:
        rest = rest[:-1]
    builder, kind = e.builder, ir.IntType(8 * size.value)
    pointer = locate(e, target, Access(Space.SHARED, size.value, "store"))
    e.set_state("progressed", I64(1))
    if not rest:
        origin = locate(e, source, Access(Space.GLOBAL, size.value, "load"))
        builder.store(builder.load(origin, typ=kind, align=1), pointer, align=1)
        return
    builder.store(kind(0), pointer, align=1)
    _copy_prefix(e, pointer, source, _source_bytes(e, rest[0], size.value))


def _source_bytes(e: Emitter, operand: tree.Operand, size: int) -> ir.Value:
    """Return how many bytes to read. The operand is a count, or a predicate that means none."""
    builder = e.builder
    if isinstance(operand, tree.Name) and e.value(operand.name).type == I1:
        return builder.select(e.read(operand, "pred"), I64(0), I64(size))
    count = e.word(operand)
    return builder.select(builder.icmp_unsigned("<", count, I64(size)), count, I64(size))


def _copy_prefix(e: Emitter, pointer: ir.Value, source: tree.Operand, count: ir.Value) -> None:
    if not isinstance(source, tree.Address) or not source.base:
        raise Unsupported
    builder = e.builder
    start = builder.add(e.resize(e.value(source.base), 64), I64(source.offset))
    with builder.if_then(builder.icmp_unsigned("!=", count, I64(0))):
        # An aligned copy this small cannot step over the gap between two allocations.
        for address in (start, builder.add(start, builder.sub(count, I64(1)))):
            check(e, address, Access(Space.GLOBAL, 1, "load"))
        e.copy(pointer, e.pointer(start), count)


HANDLERS: dict[str, Handler] = {"cp": _copy_async}
