"""The reductions that asynchronous copies make, as functions for the runtime to call."""

from collections.abc import Callable

from llvmlite import ir

from warpstore.backends.cpu import operations, tensor_map
from warpstore.backends.cpu.runtime.state import Space
from warpstore.backends.cpu.translate import atomics
from warpstore.backends.cpu.translate.emitter import Emitter
from warpstore.backends.cpu.translate.unit import Unsupported

_BITWISE = ("and", "or", "xor")
# The types of each operation, by where the result goes. A tensor is in global memory.
_TYPES = {
    Space.GLOBAL: {
        "add": "u32 s32 u64 f16 bf16 f32 f64",
        **dict.fromkeys(["min", "max"], "u32 s32 u64 s64 f16 bf16"),
        **dict.fromkeys(["inc", "dec"], "u32"),
        **dict.fromkeys(_BITWISE, "b32 b64 u32 s32 u64"),
    },
    Space.CLUSTER: {
        "add": "u32 s32 u64 s64",
        **dict.fromkeys(["min", "max"], "u32 s32"),
        **dict.fromkeys(["inc", "dec"], "u32"),
        **dict.fromkeys(_BITWISE, "b32"),
    },
}
OPERATIONS = {name: name for name in _TYPES[Space.GLOBAL]}
_SPECIAL: dict[str, Callable[..., ir.Value]] = {
    "inc.u32": atomics.increment,
    "dec.u32": atomics.decrement,
    "add.f64": atomics.add_doubles,
}


def reduction(e: Emitter, space: Space) -> ir.Value:
    """Return the `Reduction` for the instruction's operation and type."""
    operation = e.choice(OPERATIONS)
    if e.type() not in _TYPES[space][operation].split():
        raise Unsupported
    return e.unit.table(_fields(e, operation, e.type(), flushes=False))


def tensor_reductions(e: Emitter) -> ir.Value:
    """Return an array with a `Reduction` for each element type of a tensor map."""
    operation, words = e.choice(OPERATIONS), list[ir.Value | int]()
    for number, type_name in enumerate(tensor_map.TYPES):
        exists = type_name in _TYPES[Space.GLOBAL][operation].split()
        flushes = number == tensor_map.FLUSHED_F32
        words += _fields(e, operation, type_name, flushes=flushes) if exists else [0, 0]
    return e.unit.table(words)


def _fields(e: Emitter, operation: str, type_name: str, *, flushes: bool) -> list[ir.Value | int]:
    width = operations.width(type_name)
    spelling = (
        f"{operation}{'.ftz' * flushes}.{f'b{width}' if operation in _BITWISE else type_name}"
    )

    def combine(builder: ir.IRBuilder, old: ir.Value, operand: ir.Value, _: ir.Value) -> ir.Value:
        values = [builder.trunc(each, ir.IntType(width)) for each in (old, operand)]
        if spelling in _SPECIAL:
            return _SPECIAL[spelling](builder, *values)
        return operations.apply(builder, spelling, *values)

    return [e.unit.helper(spelling, combine), width // 8]
