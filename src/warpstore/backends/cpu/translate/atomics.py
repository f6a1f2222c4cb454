"""`atom` and `red`: an update rule from the table, inside a compare-and-swap loop."""

from collections.abc import Callable

from llvmlite import ir

from warpstore.backends.cpu import operations
from warpstore.backends.cpu.runtime.state import Space
from warpstore.backends.cpu.translate import transfers
from warpstore.backends.cpu.translate.addresses import (
    SHARED,
    SPACES,
    Access,
    is_in,
    locate,
    stated_space,
)
from warpstore.backends.cpu.translate.emitter import SINK, Emitter, Handler
from warpstore.backends.cpu.translate.unit import I1, Unsupported
from warpstore.ptx import tree

# Computes the new value from the old value and the operands.
Update = Callable[..., ir.Value]


def _pure(opcode: str, *flags: str) -> Update:
    def update(e: Emitter, old: ir.Value, operand: ir.Value) -> ir.Value:
        bitwise = opcode in ("and", "or", "xor")
        operation = operations.lookup(
            opcode, [*flags, f"b{old.type.width}" if bitwise else e.type()]
        )
        if operation is None:
            raise Unsupported
        return operation.emit(e.builder, [old, operand])[0]

    return update


def increment(b: ir.IRBuilder, old: ir.Value, limit: ir.Value) -> ir.Value:
    return b.select(b.icmp_unsigned(">=", old, limit), old.type(0), b.add(old, old.type(1)))


def decrement(b: ir.IRBuilder, old: ir.Value, limit: ir.Value) -> ir.Value:
    # Zero becomes the largest value, so this also wraps when `old` is zero.
    less = b.sub(old, old.type(1))
    return b.select(b.icmp_unsigned(">=", less, limit), limit, less)


def _compare_and_swap(e: Emitter, old: ir.Value, expected: ir.Value, new: ir.Value) -> ir.Value:
    return e.builder.select(e.builder.icmp_unsigned("==", old, expected), new, old)


_UPDATES: dict[str, Update] = {
    **{opcode: _pure(opcode) for opcode in ("add", "min", "max", "and", "or", "xor")},
    "inc": lambda e, old, limit: increment(e.builder, old, limit),
    "dec": lambda e, old, limit: decrement(e.builder, old, limit),
    "exch": lambda e, old, new: new,
    "cas": _compare_and_swap,
}


def _float_addition(e: Emitter, address: tree.Operand, space: Space) -> Update:
    """Return the update for a float add, which differs from `add` except in shared memory."""
    shared = I1(int(space in SHARED))
    if space == Space.GENERIC and isinstance(address, tree.Address) and address.base:
        shared = is_in(e, e.resize(e.value(address.base), 64), Space.SHARED)

    def update(e: Emitter, old: ir.Value, addend: ir.Value) -> ir.Value:
        in_shared = _pure("add")(e, addend, old)
        return e.builder.select(shared, in_shared, _global_addition(e, old, addend))

    return update


def _global_addition(e: Emitter, old: ir.Value, addend: ir.Value) -> ir.Value:
    """Add as global memory does: flush f32 subnormals, and propagate f64 NaNs without quieting."""
    if e.type() == "f32":
        return _pure("add", "ftz")(e, old, addend)
    return add_doubles(e.builder, old, addend)


def add_doubles(b: ir.IRBuilder, old: ir.Value, addend: ir.Value) -> ir.Value:
    total = operations.apply(b, "add.f64", old, addend)
    for each in (old, addend):
        number = b.bitcast(each, ir.DoubleType())
        total = b.select(b.fcmp_unordered("uno", number, number), each, total)
    return total


def _atomic(e: Emitter) -> None:
    e.allow(
        *(tree.TYPE_BITS, SPACES, _UPDATES, ["noftz", "L2::cache_hint"]),
        *(transfers.VECTORS, transfers.SCOPES, transfers.ORDERS),
    )
    update, kind, space = e.choice(_UPDATES), transfers.element_type(e), stated_space(e)
    arity = 2 if update is _compare_and_swap else 1
    returns = e.instruction.opcode == "atom"
    operands = e.operands(returns + 1 + arity + ("L2::cache_hint" in e.instruction.modifiers))
    address, *sources = operands[returns : returns + 1 + arity]
    if e.type() in ("f32", "f64") and update is _UPDATES["add"]:
        update = _float_addition(e, address, space)

    count = e.choice(transfers.VECTORS, 1)
    targets = (
        transfers.elements(e, operands[0]) if returns and operands[0] != SINK else [SINK] * count
    )
    columns = [[e.read(each, e.type()) for each in transfers.elements(e, s)] for s in sources]
    pointer = locate(e, address, Access(space, kind.width // 8 * count, "atomic", True))
    for index, (target, *values) in enumerate(zip(targets, *columns, strict=True)):
        at = e.offset_pointer(pointer, index * kind.width // 8)
        apply = _in_place if space in SHARED else _with_cas_loop
        old, new = apply(e, at, kind, update, values)
        transfers.note_progress(e, old, new)
        e.write(target, old)


def _in_place(
    e: Emitter, pointer: ir.Value, kind: ir.Type, update: Update, values: list[ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """Update shared memory with a plain load and store, since no host thread can see it."""
    old = e.builder.load(pointer, typ=kind)
    new = update(e, old, *values)
    e.builder.store(new, pointer)
    return old, new


def _with_cas_loop(
    e: Emitter, pointer: ir.Value, kind: ir.Type, update: Update, values: list[ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """Update memory in a compare-and-swap loop, and return the old and the new value."""
    builder = e.builder
    attempt, done = e.function.append_basic_block(), e.function.append_basic_block()
    typed = e.typed(pointer, kind)
    builder.branch(attempt)
    builder.position_at_end(attempt)
    old = transfers.load_atomically(e, pointer, kind)
    new = update(e, old, *values)
    outcome = builder.cmpxchg(typed, old, new, "seq_cst")
    builder.cbranch(builder.extract_value(outcome, 1), done, attempt)
    builder.position_at_end(done)
    return old, new


HANDLERS: dict[str, Handler] = {"atom": _atomic, "red": _atomic}
