"""The context for translating an instruction: operands, thread state and runtime calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from llvmlite import ir

from warpstore.backends.cpu.runtime import records, run_queue
from warpstore.backends.cpu.runtime.state import WINDOW_SHIFT, Space, Status, Thread
from warpstore.backends.cpu.translate import special
from warpstore.backends.cpu.translate.accumulators import Accumulators
from warpstore.backends.cpu.translate.layout import Symbol
from warpstore.backends.cpu.translate.registers import Register, Registers
from warpstore.backends.cpu.translate.scopes import Binding, Local, SymbolTable
from warpstore.backends.cpu.translate.unit import (
    DYNAMIC_SHARED,
    I1,
    I8,
    I64,
    POINTER,
    Unit,
    Unsupported,
)
from warpstore.errors import CompileError
from warpstore.ptx import tree
from warpstore.ptx.initializers import literal_bits
from warpstore.ptx.tokens import malformed

T = TypeVar("T")

SINK = tree.Name("_")
OPERAND_FRAME_BYTES = 256


def destinations(operand: tree.Operand) -> tuple[tree.Operand, tree.Operand]:
    """Return the two destinations of `a|b`. For a single destination, the second is the sink."""
    return (operand.first, operand.second) if isinstance(operand, tree.Pair) else (operand, SINK)


class Emitter:
    def __init__(self, unit: Unit, source: tree.Function) -> None:
        self.unit, self.source = unit, source
        self.function = unit.function(source)
        self.thread = self.function.args[0]
        self.prologue = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.exit = self.function.append_basic_block()
        self.registers = Registers(self.builder, self.prologue)
        self.accumulators = Accumulators(source, self.prologue)
        self.carry = Register(1)
        self.names = SymbolTable(None)
        self.instruction = tree.Instruction(source.name, line=source.line)
        # The most recent location in the source file that the function starts in.
        self.own_line: tree.Location | None = None
        # The start and the size of this call's local variables.
        self.local_base: ir.Value = I64(0)
        self.local_bytes = 0
        # An upper bound on the native frame: room to spill every value twice.
        self.frame_bytes = 256
        self._fields: dict[str, ir.Value] = {}
        self._constants: dict[str, ir.Value] = {}

    def malformed(self, problem: str) -> CompileError:
        return malformed(self.instruction.line, f"{self.instruction.mnemonic}: {problem}")

    def operands(self, *counts: int) -> tuple[tree.Operand, ...]:
        """Return the instruction's operands, whose number must be one of `counts`."""
        operands = self.instruction.operands
        if len(operands) not in counts:
            raise self.malformed(f"takes {' or '.join(map(str, counts))} operands")
        return operands

    def choice(self, table: dict[str, T], default: T | None = None) -> T:
        """Return the table's value for the first modifier that is one of its keys."""
        found = next((table[key] for key in self.instruction.modifiers if key in table), default)
        if found is None:
            raise Unsupported
        return found

    def allow(self, *known: Sequence[str] | set[str] | dict[str, Any]) -> None:
        """Raise Unsupported for a modifier in none of the groups, so that none is ignored."""
        for modifier in self.instruction.modifiers:
            if not any(modifier in group for group in known):
                raise Unsupported

    def require_target(self, target: str) -> None:
        if self.unit.target != target:
            raise self.malformed(
                f"needs the target {target}, and this PTX is for {self.unit.target}"
            )

    def immediate(self, operand: tree.Operand, allowed: Sequence[int]) -> int:
        if not isinstance(operand, tree.Integer) or operand.value not in allowed:
            raise self.malformed(f"expected one of the constants {', '.join(map(str, allowed))}")
        return operand.value

    def type(self) -> str:
        return self.choice(
            {name: name for name in self.instruction.modifiers if name in tree.TYPE_BITS}
        )

    def find(self, name: str) -> Binding:
        if binding := self.names.find(name):
            if name in self.accumulators.names and isinstance(binding, Register):
                self.accumulators.pin(binding)
            return binding
        if name.startswith("%") and not self.unit.declares(name) and special.is_reserved(name):
            raise Unsupported(f"the register {name}")
        return self.unit.symbol(name, self.instruction.line)

    def read(self, operand: tree.Operand, type_name: str) -> ir.Value:
        width = tree.TYPE_BITS.get(type_name) or 32
        match operand:
            case tree.Integer(value) if width == 1:
                return I1(int(value != 0))
            case tree.Integer() | tree.Float():
                return ir.IntType(width)(literal_bits(operand, type_name))
            case tree.Name(name, offset, negated):
                value = self.value(name)
                if offset:
                    value = self.builder.add(value, value.type(offset))
                value = self.resize(value, width)
                return self.builder.not_(value) if negated else value
            case tree.Vector(items) if items and width % (8 * len(items)) == 0:
                return self.join([self.read(item, f"b{width // len(items)}") for item in items])
        raise self.malformed("an operand has the wrong form")

    def word(self, operand: tree.Operand, type_name: str = "u32") -> ir.Value:
        """Read an operand and extend it to 64 bits."""
        return self.resize(self.read(operand, type_name), 64, type_name)

    def value(self, name: str) -> ir.Value:
        """Return a register's value, or a variable's address in its own state space."""
        if name in special.REGISTERS and not self.names.find(name):
            return special.REGISTERS[name](self)
        match self.find(name):
            case Register() as register:
                return self.registers.read(register)
            case Local(offset):
                return self.builder.add(self.local_base, I64(offset))
            case Symbol() as symbol if symbol is DYNAMIC_SHARED:
                return self.shared_address(self.builder.load(self.unit.dynamic_shared))
            case Symbol(Space.SHARED, offset):
                return self.shared_address(I64(offset))
            case Symbol(Space.GLOBAL, offset):
                return self.builder.add(self.constant("machine.variables"), I64(offset))
            case Symbol(Space.CODE, number):
                return I64((Space.CODE << WINDOW_SHIFT) + number)
            case Symbol(_, offset):
                return I64(offset)
        raise self.malformed(f"{name} has no value")

    def shared_address(self, offset: ir.Value) -> ir.Value:
        return self.builder.add(self.constant("block.window"), offset)

    def write(self, operand: tree.Operand, value: ir.Value, type_name: str = "b") -> None:
        """Write to a register. A narrower value is sign-extended if `type_name` is signed."""
        if operand == SINK:
            return
        if isinstance(operand, tree.Vector) and operand.items:
            parts = self.split(value, len(operand.items))
            for item, part in zip(operand.items, parts, strict=True):
                self.write(item, part, type_name)
            return
        register = self.find(operand.name) if isinstance(operand, tree.Name) else None
        if not isinstance(register, Register):
            raise self.malformed("the destination is not a register")
        self.frame_bytes += 2 * max(register.width // 8, 8)
        self.registers.write(register, self.resize(value, register.width, type_name))

    def resize(self, value: ir.Value, width: int, type_name: str = "b") -> ir.Value:
        kind = ir.IntType(width)
        if width <= value.type.width:
            return self.builder.trunc(value, kind)
        return (self.builder.sext if type_name[0] == "s" else self.builder.zext)(value, kind)

    def join(self, parts: Sequence[ir.Value]) -> ir.Value:
        step = parts[0].type.width
        whole = self.resize(parts[0], step * len(parts))
        for index, part in enumerate(parts[1:], 1):
            shifted = self.builder.shl(
                self.builder.zext(part, whole.type), whole.type(index * step)
            )
            whole = self.builder.or_(whole, shifted)
        return whole

    def split(self, whole: ir.Value, count: int) -> list[ir.Value]:
        if whole.type.width % (8 * count):
            raise self.malformed(f"{whole.type.width} bits do not make {count} parts")
        step = whole.type.width // count
        shifted = [self.builder.lshr(whole, whole.type(step * i)) for i in range(1, count)]
        return [self.resize(part, step) for part in (whole, *shifted)]

    def pointer(self, address: ir.Value) -> ir.Value:
        return self.builder.inttoptr(address, POINTER)

    def typed(self, pointer: ir.Value, kind: ir.Type) -> ir.Value:
        """Cast to a typed pointer, which llvmlite's atomic writes require."""
        return self.builder.inttoptr(self.builder.ptrtoint(pointer, I64), ir.PointerType(kind))

    def offset_pointer(self, pointer: ir.Value, offset: int) -> ir.Value:
        return self.builder.gep(pointer, [I64(offset)], source_etype=I8) if offset else pointer

    def copy(self, target: ir.Value, source: ir.Value, nbytes: ir.Value) -> None:
        memcpy = self.unit.module.declare_intrinsic("llvm.memcpy", [POINTER, POINTER, I64])
        self.builder.call(memcpy, [target, source, nbytes, I1(0)])

    def constant(self, path: str) -> ir.Value:
        """Return a field that is fixed for the thread's life, such as "block.shared".

        It is loaded once, in the prologue.
        """
        if path not in self._constants:
            self._constants[path] = self.prologue.load(self._field(path), typ=I64)
        return self._constants[path]

    def state(self, name: str) -> ir.Value:
        return self.builder.load(self._field(name), typ=I64)

    def set_state(self, name: str, value: ir.Value) -> None:
        self.builder.store(value, self._field(name))

    def _field(self, path: str) -> ir.Value:
        if path not in self._fields:
            record: Any = Thread
            *owners, last = path.split(".")
            for owner in owners:
                record = records.field(record, owner).type
            base = self.constant(".".join(owners)) if owners else self.thread
            address = self.prologue.add(base, I64(records.field(record, last).offset))
            self._fields[path] = self.prologue.inttoptr(address, POINTER)
        return self._fields[path]

    def site(self, note: str = "") -> ir.Value:
        location = self.instruction.location
        chain = [each for each in location.chain() if each.line] if location else []
        # Debug builds omit `inlined_at`, and optimised code can have no line.
        if self.own_line and all(each.file != self.own_line.file for each in chain):
            chain.append(self.own_line)
        return I64(self.unit.site(self.instruction, chain, note))

    def track_location(self, location: tree.Location) -> None:
        in_own_file = not self.own_line or location.file == self.own_line.file
        if location.line and not location.inlined_at and in_own_file:
            self.own_line = location

    def service(self, service: Callable[..., Any], *arguments: ir.Value | int) -> ir.Value:
        return self.builder.call(
            self.unit.service(service), [self.thread, *map(self.as_word, arguments)]
        )

    def as_word(self, value: ir.Value | int) -> ir.Value:
        if isinstance(value, int):
            return I64(int(value))
        return value if value.type == I64 else self.builder.ptrtoint(value, I64)

    def stop(self, note: str = "", status: Status = Status.STOPPED) -> None:
        self.service(run_queue.stop, self.site(note), status, 0)

    def allocate(self, nbytes: int) -> ir.Value:
        """Allocate zeroed bytes in the native frame."""
        kind = ir.ArrayType(I64, -(-nbytes // 8))
        self.frame_bytes += nbytes + 8
        slot = self.prologue.alloca(kind)
        self.prologue.store(kind(None), slot)
        slot.type = POINTER
        return slot

    @functools.cached_property
    def operand_frame(self) -> ir.Value:
        """Bytes in which an instruction passes registers to the runtime, for one call."""
        return self.allocate(OPERAND_FRAME_BYTES)

    @contextlib.contextmanager
    def if_unlikely(self, condition: ir.Value) -> Iterator[None]:
        """Emit a cold branch. The code in it must not read or write PTX registers."""
        with self.builder.if_then(condition, likely=False):
            yield


Handler = Callable[[Emitter], None]
