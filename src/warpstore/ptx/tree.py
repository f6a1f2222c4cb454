"""The syntax tree of a PTX module.

Nodes are immutable, and equal when they print the same. Names of directives, types and modifiers
are kept without their dot. Instructions are not interpreted here, so any opcode passes through.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    **{"f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "f32": 32, "f64": 64},
    **{"b128": 128, "pred": 1},
    # Opaque handles.
    **{"texref": 64, "samplerref": 64, "surfref": 64},
}


@dataclass(frozen=True, slots=True)
class Name:
    """A register, variable, function or label, or the sink `_`."""

    name: str
    offset: int = 0
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Integer:
    value: int


@dataclass(frozen=True, slots=True)
class Float:
    """An IEEE bit pattern, 32 or 64 bits wide."""

    bits: int
    width: int


@dataclass(frozen=True, slots=True)
class Address:
    """`[base+offset]`. Texture and tensor instructions put more operands in the brackets."""

    base: str | None
    offset: int = 0
    coordinates: tuple["Operand", ...] = ()


@dataclass(frozen=True, slots=True)
class Vector:
    """`{a, b}`"""

    items: tuple["Operand", ...]


@dataclass(frozen=True, slots=True)
class Arguments:
    """`(a, b)`: the arguments or the results of a call."""

    items: tuple["Operand", ...]


@dataclass(frozen=True, slots=True)
class Pair:
    """`a|b`: two destinations."""

    first: "Operand"
    second: "Operand"


Operand = Name | Integer | Float | Address | Vector | Arguments | Pair


@dataclass(frozen=True, slots=True)
class Reference:
    """A symbol's address in an initialiser. A mask selects one byte of the address."""

    name: str
    offset: int = 0
    generic: bool = False
    mask: int | None = None


Initializer = Integer | Float | Reference | tuple["Initializer", ...]


@dataclass(frozen=True, slots=True)
class Variable:
    """A variable, a parameter or a register. `count` declares `name0` to `name{count-1}`."""

    space: str
    type: str
    name: str
    count: int | None = None
    vector: int = 1
    shape: tuple[int | None, ...] = ()
    align: int | None = None
    linkage: str | None = None
    # What follows the type, as written: ".ptr .global .align 16" or ".attribute(.managed)".
    attributes: str = ""
    initializer: Initializer | None = None
    line: int = field(default=0, compare=False)

    @property
    def element_bytes(self) -> int:
        return max(TYPE_BITS[self.type] // 8, 1)

    @property
    def alignment(self) -> int:
        return self.align or self.element_bytes * self.vector

    @property
    def nbytes(self) -> int:
        """The size in bytes. An unsized dimension takes the initialiser's length, or zero."""
        initialized = len(self.initializer) if isinstance(self.initializer, tuple) else 0
        elements = math.prod(initialized if extent is None else extent for extent in self.shape)
        return elements * self.vector * self.element_bytes


@dataclass(frozen=True, slots=True)
class Location:
    """A `.loc` directive. `inlined_at` is the location of the inlined call that contains it."""

    file: int
    line: int
    column: int
    function_name: Name | None = None
    inlined_at: "Location | None" = None

    def chain(self) -> Iterator["Location"]:
        """Yield this location, then its inlined callers from the innermost to the outermost."""
        location: Location | None = self
        while location:
            yield location
            location = location.inlined_at


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...] = ()
    operands: tuple[Operand, ...] = ()
    guard: Name | None = None
    # The line in the PTX text, and the `.loc` in force there.
    line: int = field(default=0, compare=False)
    location: Location | None = field(default=None, compare=False)

    @property
    def mnemonic(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


@dataclass(frozen=True, slots=True)
class Label:
    name: str
    line: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Directive:
    """A directive that has only a name and arguments, such as `.target` or `.maxntid`."""

    name: str
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Targets:
    """`name: .branchtargets` or `name: .calltargets`."""

    name: str
    kind: str
    targets: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Prototype:
    """`name: .callprototype`"""

    name: str
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: tuple[Directive, ...] = ()


@dataclass(frozen=True, slots=True)
class Scope:
    statements: tuple["Statement", ...]


Statement = Instruction | Label | Variable | Location | Directive | Targets | Prototype | Scope


@dataclass(frozen=True, slots=True)
class Function:
    """An `entry` or a `func`. A declaration has no body."""

    kind: str
    name: str
    results: tuple[Variable, ...] = ()
    parameters: tuple[Variable, ...] = ()
    directives: tuple[Directive, ...] = ()
    body: Scope | None = None
    linkage: str | None = None
    line: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class File:
    """A `.file` directive. The path is still escaped, and `details` are its timestamp and size."""

    index: int
    path: str
    details: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Section:
    """Debug data, kept as text."""

    name: str
    text: str


Item = Directive | Variable | Function | File | Section


@dataclass(frozen=True, slots=True)
class Module:
    items: tuple[Item, ...]

    @property
    def definitions(self) -> dict[str, Function]:
        return {item.name: item for item in self.items if isinstance(item, Function) and item.body}

    @property
    def files(self) -> dict[int, str]:
        return {item.index: item.path for item in self.items if isinstance(item, File)}


def walk(scope: Scope) -> Iterator[Statement]:
    """Yield every statement in order, including those of nested scopes."""
    for statement in scope.statements:
        yield statement
        if isinstance(statement, Scope):
            yield from walk(statement)


def names(operands: Iterable[Operand]) -> Iterator[str]:
    """Yield every name that appears in the operands."""
    for operand in operands:
        match operand:
            case Name(name):
                yield name
            case Address(base, _, coordinates):
                yield from [base] if base else []
                yield from names(coordinates)
            case Vector(items) | Arguments(items):
                yield from names(items)
            case Pair(first, second):
                yield from names((first, second))
