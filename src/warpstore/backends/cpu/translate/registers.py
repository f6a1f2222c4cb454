"""PTX registers as LLVM values.

Most registers are written and read within a straight run of code, and never touch memory. One gets
a stack slot only when it is read after a label or a guarded write. Its stores are added at the end,
and LLVM turns slots into phi nodes. A register that was never written reads as zero, since LLVM
could drop a bounds check on an undefined value.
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


class Registers:
    def __init__(self, builder: ir.IRBuilder, prologue: ir.IRBuilder) -> None:
        self._builder, self._prologue = builder, prologue
        self._known: MutableMapping[Register, ir.Value] = {}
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

    def forget(self) -> None:
        """Other paths join here."""
        self._known.clear()

    @contextlib.contextmanager
    def conditionally(self) -> Iterator[None]:
        """For code that may be skipped. What it learns does not hold after it."""
        before, learned = self._known, dict[Register, ir.Value]()
        self._known = ChainMap(learned, before)
        yield
        self.leave_block()
        self._known = before
        for register in learned:
            before.pop(register, None)

    def finish(self) -> None:
        for block, written in self._pending:
            self._builder.position_before(block.terminator)
            for register, value in written.items():
                if register.slot is not None:
                    self._builder.store(value, register.slot)
