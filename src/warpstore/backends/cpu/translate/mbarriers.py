"""`mbarrier`: a barrier in a word of shared memory. A wait only tests it, and the kernel loops."""

from llvmlite import ir

from warpstore.backends.cpu.runtime.mbarriers import (
    FIELD_BITS,
    FIELD_MASK,
    PHASE_SHIFT,
    update_mbarrier,
)
from warpstore.backends.cpu.translate.addresses import SPACES, Access, locate, stated_space
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.transfers import ORDERS, SCOPES
from warpstore.backends.cpu.translate.unit import I64
from warpstore.ptx import tree


def locate_barrier(e: Emitter, address: tree.Operand) -> ir.Value:
    return locate(e, address, Access(stated_space(e), 8, "atomic", synchronizes=True))


def _initialize(e: Emitter) -> None:
    address, operand = e.operands(2)
    count = e.builder.and_(e.word(operand), I64(FIELD_MASK))
    e.builder.store(e.builder.mul(count, I64(1 | 1 << FIELD_BITS)), locate_barrier(e, address))
    e.set_state("progressed", I64(1))


def _invalidate(e: Emitter) -> None:
    locate_barrier(e, e.operands(1)[0])


def _arrive(e: Emitter) -> None:
    token, address, *rest = e.operands(2, 3)
    count, transactions = e.word(rest[0]) if rest else I64(1), I64(0)
    if "expect_tx" in e.instruction.modifiers:
        count, transactions = I64(1), count
    dropped = count if "arrive_drop" in e.instruction.modifiers else I64(0)
    e.write(
        token, e.service(update_mbarrier, locate_barrier(e, address), count, transactions, dropped)
    )


def _count_transactions(e: Emitter) -> None:
    address, operand = e.operands(2)
    count = e.word(operand)
    change = count if "expect_tx" in e.instruction.modifiers else e.builder.neg(count)
    e.service(update_mbarrier, locate_barrier(e, address), I64(0), change, I64(0))


def _test(e: Emitter) -> None:
    b = e.builder
    done, address, operand, *_ = e.operands(3, 4)
    if "parity" in e.instruction.modifiers:
        awaited = b.and_(e.word(operand), I64(1))
    else:
        awaited = b.lshr(e.word(operand, "b64"), I64(PHASE_SHIFT))
    current = b.lshr(b.load(locate_barrier(e, address), typ=I64), I64(PHASE_SHIFT))
    e.write(done, b.icmp_unsigned("!=", current, awaited))


def _pending_count(e: Emitter) -> None:
    count, token = e.operands(2)
    pending = e.builder.lshr(e.word(token, "b64"), I64(FIELD_BITS))
    e.write(count, e.builder.and_(pending, I64(FIELD_MASK)))


_ACTIONS: dict[str, Handler] = {
    "init": _initialize,
    "inval": _invalidate,
    "arrive": _arrive,
    "arrive_drop": _arrive,
    "expect_tx": _count_transactions,
    "complete_tx": _count_transactions,
    "test_wait": _test,
    "try_wait": _test,
    "pending_count": _pending_count,
}


def _mbarrier(e: Emitter) -> None:
    e.allow(_ACTIONS, SPACES, SCOPES, ORDERS, ["b64", "parity", "noComplete"])
    e.choice(_ACTIONS)(e)


HANDLERS: dict[str, Handler] = {"mbarrier": _mbarrier}
