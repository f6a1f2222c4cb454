"""The symbol table of a function, and the things that a name can be bound to."""

import re
from dataclasses import dataclass

from llvmlite import ir

from warpstore.backends.cpu.translate.layout import Symbol
from warpstore.backends.cpu.translate.registers import Register
from warpstore.ptx import tree

_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,9})")


@dataclass
class Local:
    """A variable in local memory, at an offset into the function's frame."""

    offset: int
    nbytes: int


@dataclass
class Parameter:
    """A call's parameter or result. It is in native memory, so it is accessible only by name."""

    pointer: ir.Value
    nbytes: int


@dataclass
class Label:
    block: ir.Block
    # True once the label has been emitted, after which a branch to it is a backward branch.
    placed: bool = False


Binding = Register | Symbol | Local | Parameter | Label | tree.Targets | tree.Prototype


class SymbolTable:
    """The names that one scope declares. `families` are register ranges such as `%r<8>`."""

    def __init__(self, outer: "SymbolTable | None") -> None:
        self.outer = outer
        self.bindings: dict[str, Binding] = {}
        self.families: dict[str, tree.Variable] = {}

    def find(self, name: str) -> Binding | None:
        if name in self.bindings:
            return self.bindings[name]
        if self.families and (numbered := _NUMBERED.fullmatch(name)):
            family = self.families.get(numbered[1])
            if family and int(numbered[2]) < (family.count or 0):
                return self.bindings.setdefault(name, Register(tree.TYPE_BITS[family.type]))
        return self.outer.find(name) if self.outer else None
