"""The table of instruction forms, and the notation that fills it.

A pattern spells the forms of an instruction: dots separate its parts, `|` separates the choices for
a part, and a trailing `?` makes the part optional. `"min|max.relu?.s32"` is four forms.

A signature names the operands' types, results first: `"pred = T T"`. `T` stands for the form's
last type, `D` for its first, and `W` for twice the width of `T`.
"""

import functools
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from llvmlite import ir

from .bits import Bits, join

_WIDTHS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **{f"{kind}{bits}": bits for kind in "us" for bits in (2, 4)},
    **dict.fromkeys(["pred", "cc"], 1),
    **dict.fromkeys(["f16", "bf16", "e4m3x2", "e5m2x2"], 16),
    **dict.fromkeys(["f32", "tf32", "f16x2", "bf16x2", "u16x2", "s16x2"], 32),
    "f64": 64,
    "b128": 128,
}


def width(type_name: str) -> int:
    """Return the number of bits in a PTX type. `cc`, the carry flag, has one."""
    return _WIDTHS[type_name]


@dataclass(frozen=True)
class Form:
    """An opcode with its modifiers. As in ptxas, only the order of the types matters."""

    opcode: str
    flags: tuple[str, ...]
    types: tuple[str, ...]

    @classmethod
    def parse(cls, opcode: str, modifiers: Sequence[str]) -> "Form":
        types = tuple(each for each in modifiers if each in _WIDTHS and each != "cc")
        return cls(opcode, tuple(sorted(each for each in modifiers if each not in types)), types)

    @property
    def type(self) -> str:
        return self.types[-1]

    def __contains__(self, flag: str) -> bool:
        return flag in self.flags

    def choice(self, choices: Container[str], default: str = "") -> str:
        """Return the flag that is one of `choices`, or the default."""
        return next((flag for flag in self.flags if flag in choices), default)


# Called with the form and one `Bits` for each source operand.
Semantics = Callable[..., Bits | tuple[Bits, ...]]
S = TypeVar("S", bound=Semantics)


@dataclass(frozen=True)
class Operation:
    """One form of one instruction. The carry flag comes last among its sources and results."""

    spelling: str
    form: Form
    results: tuple[str, ...]
    sources: tuple[str, ...]
    semantics: Semantics

    def emit(self, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> list[ir.Value]:
        operands = [
            Bits(builder, value, type_name.startswith("s"))
            for value, type_name in zip(values, self.sources, strict=True)
        ]
        results = self.semantics(self.form, *operands)
        return [each.value for each in (results if isinstance(results, tuple) else (results,))]


class _Row(NamedTuple):
    modifiers: list[str]
    signature: str
    semantics: Semantics


_ROWS: dict[str, list[_Row]] = {}


def instruction(signature: str, *patterns: str) -> Callable[[S], S]:
    """Register the decorated function as the semantics of every form that `patterns` match."""

    def register(semantics: S) -> S:
        for pattern in patterns:
            opcodes, *modifiers = pattern.split(".")
            for opcode in opcodes.split("|"):
                _ROWS.setdefault(opcode, []).append(_Row(modifiers, signature, semantics))
        return semantics

    return register


def lanewise(semantics: Callable[..., Bits]) -> Callable[..., Bits]:
    """Extend a scalar instruction to the `x2` types, which hold two of its operands each."""

    @functools.wraps(semantics)
    def on_each_half(form: Form, *operands: Bits) -> Bits:
        if not form.type.endswith("x2"):
            return semantics(form, *operands)
        scalar = replace(form, types=tuple(each.removesuffix("x2") for each in form.types))
        lanes = zip(*(operand.split(operand.width // 2) for operand in operands), strict=True)
        return join([semantics(scalar, *lane) for lane in lanes])

    return on_each_half


def lookup(opcode: str, modifiers: Sequence[str]) -> Operation | None:
    """Return the operation with exactly these modifiers (no dots, types included), or None."""
    return _operations(opcode).get(Form.parse(opcode, modifiers)) if opcode in _ROWS else None


def apply(builder: ir.IRBuilder, spelling: str, *values: ir.Value) -> ir.Value:
    """Emit a form that is known to exist, such as "add.f32", and return its result."""
    opcode, *modifiers = spelling.split(".")
    return _operations(opcode)[Form.parse(opcode, modifiers)].emit(builder, values)[0]


def forms() -> Iterator[Operation]:
    """Yield every operation that `lookup` can return."""
    for opcode in sorted(_ROWS):
        yield from _operations(opcode).values()


def expand(parts: Sequence[str]) -> Iterator[list[str]]:
    """Yield each list of modifiers that the parts of a pattern match."""
    choices = [[""] * part.endswith("?") + part.removesuffix("?").split("|") for part in parts]
    for chosen in itertools.product(*choices):
        yield [each for each in chosen if each]


@functools.cache
def _operations(opcode: str) -> dict[Form, Operation]:
    operations = {}
    for row in _ROWS[opcode]:
        for modifiers in expand(row.modifiers):
            form = Form.parse(opcode, modifiers)
            spelling = ".".join([opcode, *modifiers])
            assert form not in operations, f"{spelling} has two meanings"
            results, sources = (_resolve(side, form) for side in row.signature.split("="))
            operations[form] = Operation(spelling, form, results, sources, row.semantics)
    return operations


def _resolve(names: str, form: Form) -> tuple[str, ...]:
    aliases = {"T": form.type, "D": form.types[0], "W": f"{form.type[0]}{2 * width(form.type)}"}
    return tuple(aliases.get(name, name) for name in names.split())
