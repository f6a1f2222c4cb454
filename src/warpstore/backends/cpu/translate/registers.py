"""PTX registers as LLVM values.

Most registers are written and read in straight-line code, and never touch memory. A register gets a
stack slot only when it is read after a label or a predicated write. Its stores are added at the
end, and LLVM turns slots into phi nodes. A register that was never written reads as zero, since
LLVM could drop a bounds check on an undefined value.
"""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass

from llvmlite import ir


@dataclass(eq=False, slots=True)
class Register:
    width: int
    slot: ir.Value | None = None
    # An accumulator's offset among its kind. Every read and write of one goes to its slot.
    offset: int | None = None


class Registers:
    def __init__(self, builder: ir.IRBuilder, prologue: ir.IRBuilder) -> None:
        self._builder, self._prologue = builder, prologue
        self._cached: MutableMapping[Register, ir.Value] = {}
        self._written: dict[Register, ir.Value] = {}
        self._pending: list[tuple[ir.Block, dict[Register, ir.Value]]] = []

    def read(self, register: Register) -> ir.Value:
        if register.offset is not None:
            return self._builder.load(register.slot, typ=ir.IntType(register.width))
        if register not in self._cached:
            if register.slot is None:
                kind = ir.IntType(register.width)
                register.slot = self._prologue.alloca(kind)
                self._prologue.store(kind(0), register.slot)
            self._cached[register] = self._builder.load(register.slot)
        return self._cached[register]

    def write(self, register: Register, value: ir.Value) -> None:
        if register.offset is None:
            self._cached[register] = self._written[register] = value
        else:
            self._builder.store(value, register.slot)

    def leave_block(self) -> None:
        """Record the registers that this basic block wrote, for `finish` to store at its end."""
        if self._written:
            self._pending.append((self._builder.block, self._written))
            self._written = {}

    def clear_cache(self) -> None:
        """Drop the cached register values. Call it where other control-flow paths join."""
        self._cached.clear()

    @contextlib.contextmanager
    def conditionally(self) -> Iterator[None]:
        """Wrap predicated code, whose cached register values are not valid after it."""
        before, inside = self._cached, dict[Register, ir.Value]()
        self._cached = ChainMap(inside, before)
        yield
        self.leave_block()
        self._cached = before
        for register in inside:
            before.pop(register, None)

    def finish(self) -> None:
        """Emit the stores to the registers that turned out to need a stack slot."""
        for block, written in self._pending:
            self._builder.position_before(block.terminator)
            for register, value in written.items():
                if register.slot is not None:
                    self._builder.store(value, register.slot)
