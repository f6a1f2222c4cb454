"""Connects the operands of a pure instruction to its entry in `operations`."""

from llvmlite import ir

from warpstore.backends.cpu import operations
from warpstore.backends.cpu.translate.emitter import Emitter, destinations
from warpstore.backends.cpu.translate.unit import Unsupported
from warpstore.ptx import tree

_CARRY = "cc"


def compute(e: Emitter) -> None:
    operation = operations.lookup(e.instruction.opcode, e.instruction.modifiers)
    if operation is None:
        raise Unsupported
    explicit = [each for each in operation.sources if each != _CARRY]
    destination, *sources = e.operands(1 + len(explicit))
    values = [_read(e, source, kind) for source, kind in zip(sources, explicit, strict=True)]
    if _CARRY in operation.sources:
        values.append(e.registers.read(e.carry))

    targets = destinations(destination)
    for index, value in enumerate(operation.emit(e.builder, values)):
        kind = operation.results[index]
        if kind == _CARRY:
            e.registers.write(e.carry, value)
        else:
            e.write(targets[index], value, kind)


def _read(e: Emitter, source: tree.Operand, kind: str) -> ir.Value:
    return e.read(source, kind if kind in tree.TYPE_BITS else f"b{operations.width(kind)}")
