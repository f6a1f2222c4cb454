"""PTX registers as LLVM values.

Most registers are written and read within a straight run of code, and never touch memory. One gets
a stack slot only when it is read after a label or a guarded write. Its stores are added at the end,
and LLVM turns slots into phi nodes. A register that was never written reads as zero, since LLVM
could drop a bounds check on an undefined value.
"""

from dataclasses import dataclass

from llvmlite import ir


@dataclass(eq=False, slots=True)
class Register:
    width: int
    slot: ir.Value | None = None


class Registers:
    def __init__(self, builder: ir.IRBuilder, prologue: ir.IRBuilder) -> None:
        self._builder, self._prologue = builder, prologue
        self._known: dict[Register, ir.Value] = {}
        self._written: dict[Register, ir.Value] = {}
        self._pending: list[tuple[ir.Block, dict[Register, ir.Value]]] = []

    def read(self, register: Register) -> ir.Value:
        if register not in self._known:
            if register.slot is None:
                kind = ir.IntType(register.width)
                register.slot = self._prologue.alloca(kind)
                self._prologue.store(kind(0), register.slot)
            self._known[register] = self._builder.load(register.slot)
        return self._known[register]

    def write(self, register: Register, value: ir.Value) -> None:
        self._known[register] = self._written[register] = value

    def leave_block(self) -> None:
        """Control may go elsewhere from the end of the current block."""
        if self._written:
            self._pending.append((self._builder.block, self._written))
            self._written = {}

    def known(self) -> dict[Register, ir.Value]:
        return dict(self._known)

    def merge(self, other: dict[Register, ir.Value]) -> None:
        """Another path, on which `other` was known, joins here."""
        self._known = {key: value for key, value in other.items() if self._known.get(key) is value}

    def finish(self) -> None:
        for block, written in self._pending:
            self._builder.position_before(block.terminator)
            for register, value in written.items():
                if register.slot is not None:
                    self._builder.store(value, register.slot)
