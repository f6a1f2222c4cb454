"""`cp.async`, and the groups that it and bulk copies complete in."""

from llvmlite import ir

from warpstore.backends.cpu.runtime import async_queue, copies
from warpstore.backends.cpu.runtime.mbarriers import update_mbarrier
from warpstore.backends.cpu.runtime.state import Space
from warpstore.backends.cpu.translate.addresses import Access, address_in, check, locate
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.mbarriers import locate_barrier
from warpstore.backends.cpu.translate.transfers import CACHE_HINTS
from warpstore.backends.cpu.translate.unit import I1, I64
from warpstore.ptx import tree


def _copy(e: Emitter) -> None:
    e.allow(["async", "shared", "shared::cta", "global"], CACHE_HINTS)
    target, source, size_operand, *rest = e.operands(3, 4, 5)
    size = e.immediate(size_operand, (4, 8, 16))
    if "L2::cache_hint" in e.instruction.modifiers:
        rest = rest[:-1]
    pointer = locate(e, target, Access(Space.SHARED, size, "store"))
    if rest:
        count = _source_bytes(e, rest[0], size)
        origin = _locate_prefix(e, source, count, size)
    else:
        count, origin = I64(size), locate(e, source, Access(Space.GLOBAL, size, "load"))
    e.service(copies.copy_async, pointer, origin, size, count)


def _source_bytes(e: Emitter, operand: tree.Operand, size: int) -> ir.Value:
    """Return how many bytes to read. The operand is a count, or a predicate that means none."""
    builder = e.builder
    if isinstance(operand, tree.Name) and e.value(operand.name).type == I1:
        return builder.select(e.read(operand, "pred"), I64(0), I64(size))
    count = e.word(operand)
    return builder.select(builder.icmp_unsigned("<", count, I64(size)), count, I64(size))


def _locate_prefix(e: Emitter, source: tree.Operand, count: ir.Value, size: int) -> ir.Value:
    builder, start = e.builder, address_in(e, source, Space.GLOBAL)
    with builder.if_then(builder.icmp_unsigned("!=", count, I64(0))):
        with e.if_unlikely(builder.icmp_unsigned("!=", builder.and_(start, I64(size - 1)), I64(0))):
            check(e, start, Access(Space.GLOBAL, size, "load"))
        # An aligned copy this small cannot step over the gap between two allocations.
        for address in (start, builder.add(start, builder.sub(count, I64(1)))):
            check(e, address, Access(Space.GLOBAL, 1, "load"))
    return start


def _arrive(e: Emitter) -> None:
    """Emit `cp.async.mbarrier.arrive`. Without `.noinc`, it first adds an arrival to wait for."""
    e.allow(["async", "mbarrier", "arrive", "noinc", "shared", "shared::cta", "b64"])
    barrier = locate_barrier(e, e.operands(1)[0])
    if "noinc" not in e.instruction.modifiers:
        e.service(update_mbarrier, barrier, -1, 0, 0)
    e.service(copies.arrive_after_copies, barrier)


def _queue(e: Emitter) -> int:
    return async_queue.BULK_COPIES if "bulk" in e.instruction.modifiers else async_queue.COPIES


def _commit(e: Emitter) -> None:
    e.service(async_queue.commit_group, _queue(e))


def _wait(e: Emitter) -> None:
    allowed = e.word(e.operands(1)[0])
    if "read" in e.instruction.modifiers:
        e.service(async_queue.wait_for_reads, allowed)
    else:
        e.service(async_queue.wait_group, _queue(e), allowed)


def _wait_for_all(e: Emitter) -> None:
    e.service(async_queue.wait_group, async_queue.COPIES, -1)


HANDLERS: dict[str, Handler] = {
    "cp": _copy,
    "cp.mbarrier": _arrive,
    "cp.commit_group": _commit,
    "cp.wait_group": _wait,
    "cp.wait_all": _wait_for_all,
}
