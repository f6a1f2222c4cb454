"""`mbarrier`: a barrier in a word of shared memory. A wait only tests it, and the kernel loops."""

from typing import NamedTuple

from llvmlite import ir

from warpstore.backends.cpu.translate.addresses import SPACES, Access, locate, stated_space
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.transfers import ORDERS, SCOPES
from warpstore.backends.cpu.translate.unit import I64
from warpstore.ptx import tree

_FIELD_BITS = 21
_FIELD_MASK = I64((1 << _FIELD_BITS) - 1)


class _State(NamedTuple):
    """The bit fields of the barrier's word, lowest first. The phase is the top bit."""

    expected: ir.Value
    pending: ir.Value
    transactions: ir.Value
    phase: ir.Value


def _unpack(b: ir.IRBuilder, word: ir.Value) -> _State:
    return _State(*(b.and_(b.lshr(word, I64(i * _FIELD_BITS)), _FIELD_MASK) for i in range(4)))


def _pack(b: ir.IRBuilder, state: _State) -> ir.Value:
    word = I64(0)
    for index, field in enumerate(state):
        word = b.or_(word, b.shl(b.and_(field, _FIELD_MASK), I64(index * _FIELD_BITS)))
    return word


def _word(e: Emitter, address: tree.Operand) -> ir.Value:
    return locate(e, address, Access(stated_space(e), 8, "atomic", synchronizes=True))


def _update(
    e: Emitter,
    address: tree.Operand,
    arrivals: ir.Value,
    transactions: ir.Value,
    dropped: ir.Value,
) -> ir.Value:
    """Update the barrier and return its previous word, which is the token that a wait takes."""
    b, pointer = e.builder, _word(e, address)
    word = b.load(pointer, typ=I64)
    old = _unpack(b, word)
    expected, pending = b.sub(old.expected, dropped), b.sub(old.pending, arrivals)
    outstanding = b.add(old.transactions, transactions)
    complete = b.icmp_unsigned("==", b.and_(b.or_(pending, outstanding), _FIELD_MASK), I64(0))
    phase = b.xor(old.phase, b.zext(complete, I64))
    new = _State(expected, b.select(complete, expected, pending), outstanding, phase)
    b.store(_pack(b, new), pointer)
    e.set_state("progressed", I64(1))
    return word


def _initialize(e: Emitter) -> None:
    address, operand = e.operands(2)
    count = e.word(operand)
    e.builder.store(_pack(e.builder, _State(count, count, I64(0), I64(0))), _word(e, address))
    e.set_state("progressed", I64(1))


def _invalidate(e: Emitter) -> None:
    _word(e, e.operands(1)[0])


def _arrive(e: Emitter) -> None:
    token, address, *rest = e.operands(2, 3)
    count, transactions = e.word(rest[0]) if rest else I64(1), I64(0)
    if "expect_tx" in e.instruction.modifiers:
        count, transactions = I64(1), count
    dropped = count if "arrive_drop" in e.instruction.modifiers else I64(0)
    e.write(token, _update(e, address, count, transactions, dropped))


def _count_transactions(e: Emitter) -> None:
    address, operand = e.operands(2)
    count = e.word(operand)
    change = count if "expect_tx" in e.instruction.modifiers else e.builder.neg(count)
    _update(e, address, I64(0), change, I64(0))


def _test(e: Emitter) -> None:
    b = e.builder
    done, address, operand, *_ = e.operands(3, 4)
    if "parity" in e.instruction.modifiers:
        awaited = b.and_(e.word(operand), I64(1))
    else:
        awaited = _unpack(b, e.word(operand, "b64")).phase
    current = _unpack(b, b.load(_word(e, address), typ=I64)).phase
    e.write(done, b.icmp_unsigned("!=", current, awaited))


def _pending_count(e: Emitter) -> None:
    count, token = e.operands(2)
    e.write(count, _unpack(e.builder, e.word(token, "b64")).pending)


def arrive_after_copies(e: Emitter) -> None:
    """Emit `cp.async.mbarrier.arrive`. The copies are already complete.

    Without `.noinc`, the arrival cancels its own increment of the pending count.
    """
    arrivals = I64(int("noinc" in e.instruction.modifiers))
    _update(e, e.operands(1)[0], arrivals, I64(0), I64(0))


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
