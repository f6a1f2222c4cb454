"""Evaluates the registers that depend only on thread indices, for a whole block at once."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.backends.protocol import Dim3
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.provenance import Root
from warpstore.ptx import tree

Ints = NDArray[np.int64]

_MAX_DEPTH = 64
_SHARED_EXTENT = 1 << 24
_INTEGER = re.compile(r"[bsu](16|32|64)")
_INDEX = re.compile(r"%(n?tid|n?ctaid)\.([xyz])")
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY: dict[str, Any] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_BINARY |= {"min": np.minimum, "max": np.maximum}
_DIVISIONS: dict[str, Any] = {"div": operator.floordiv, "rem": operator.mod}


class Formula(NamedTuple):
    """`base + offsets[thread] + strides · blockIdx`, modulo 2^(the register's width)."""

    offsets: Ints
    strides: Dim3 = (0, 0, 0)
    base: Root | None = None  # a shared variable, or a parameter that points into an allocation

    @property
    def is_plain(self) -> bool:
        return self.base is None and not any(self.strides)


class Grid(NamedTuple):
    """What is known of a launch besides its block shape."""

    blocks: Dim3
    pointers: Mapping[Root, int]
    read: Callable[[int, int, int], bytes]  # a parameter's bytes, by position, offset and count
    part: tuple[range, ...] = ()  # if set, evaluate only the blocks with these indices

    @property
    def indices(self) -> tuple[range, ...]:
        return self.part or tuple(map(range, self.blocks))

    def last_along(self, axis: int) -> "Grid":
        indices = enumerate(self.indices)
        return self._replace(part=tuple(e[-1:] if at == axis else e for at, e in indices))


class Unknown(Exception):
    """A value cannot be computed before the kernel runs."""


class Formulas:
    """Formulas for the entry's registers. Without a `grid`, only for those equal in every block."""

    def __init__(self, program: Program, block: Dim3, grid: Grid | None = None) -> None:
        self._program, self._block, self._grid = program, block, grid
        self._ranks = np.arange(math.prod(block))
        self._shared = {each.name for each in program.shared_variables}
        self._known: dict[str, Formula | None] = {}
        self._depth = 0

    def address(self, node: int, address: tree.Address | None) -> Formula:
        if not address or not address.base or self._program.flow.owners[node].kind != "entry":
            raise Unknown
        return self._of(tree.Name(address.base, address.offset))

    def outcomes(self, predicate: tree.Operand, depth: int = 0) -> tuple[int, int]:
        """Return bit masks of the threads for which a predicate may be false, and may be true."""
        if not isinstance(predicate, tree.Name) or depth > 4:
            return -1, -1
        fails = holds = -1
        match self._program.definitions.get(predicate.name):
            case tree.Instruction("setp", (test, kind), (_, a, b)) if test in _COMPARISONS:
                try:
                    truth = _COMPARISONS[test](self._plain(a, kind), self._plain(b, kind))
                except Unknown:
                    return -1, -1
                holds = int.from_bytes(np.packbits(truth, bitorder="little").tobytes(), "little")
                fails = ~holds
            case tree.Instruction("and" | "or" as opcode, ("pred",), (_, a, b)):
                (not_a, is_a), (not_b, is_b) = (self.outcomes(each, depth + 1) for each in (a, b))
                fails = not_a | not_b if opcode == "and" else not_a & not_b
                holds = is_a & is_b if opcode == "and" else is_a | is_b
            case tree.Instruction("not", ("pred",), (_, a)):
                holds, fails = self.outcomes(a, depth + 1)
        return (holds, fails) if predicate.negated else (fails, holds)

    def _of(self, operand: tree.Operand) -> Formula:
        if isinstance(operand, tree.Integer):
            return self._constant(operand.value)
        if not isinstance(operand, tree.Name) or self._depth > _MAX_DEPTH:
            raise Unknown
        if operand.name not in self._known:
            self._known[operand.name] = None
            self._depth += 1
            try:
                self._known[operand.name] = self._named(operand.name)
            finally:
                self._depth -= 1
        if (formula := self._known[operand.name]) is None:
            raise Unknown
        return _sum(formula, self._constant(operand.offset)) if operand.offset else formula

    def _constant(self, value: int) -> Formula:
        return Formula(np.full(len(self._ranks), _signed(value, 64), np.int64))

    def _named(self, name: str) -> Formula:
        if instruction := self._program.definitions.get(name):
            return self._result(instruction)
        if name in self._shared:
            return self._constant(0)._replace(base=name)
        if name == "%laneid":
            return Formula(self._ranks % 32)
        if not (index := _INDEX.fullmatch(name)):
            raise Unknown
        kind, axis = index[1], "xyz".index(index[2])
        if kind == "tid":
            return Formula(self._ranks // math.prod(self._block[:axis]) % self._block[axis])
        if kind == "ntid":
            return self._constant(self._block[axis])
        if not self._grid:
            raise Unknown
        if kind == "nctaid":
            return self._constant(self._grid.blocks[axis])
        indices = self._grid.indices[axis]
        x, y, z = (int(each == axis and len(indices) > 1) for each in range(3))
        return self._constant(indices[0])._replace(strides=(x, y, z))

    def _result(self, instruction: tree.Instruction) -> Formula:
        *details, kind = instruction.modifiers or ("",)
        if not _INTEGER.fullmatch(kind):
            raise Unknown
        match instruction.opcode, details, instruction.operands[1:]:
            case "ld", ["param"], [tree.Address(str(name), offset)]:
                return self._parameter(name, offset, kind)
            case ("mov", [], [a]) | ("cvta", [*_, "global" | "shared"], [a]):
                return self._of(a)
            case "cvt", [target], [a] if _INTEGER.fullmatch(target):
                return self._exact(self._exact(self._of(a), kind), target)
            case "mul" | "mad", ["wide"], [a, b, *addend]:
                product = _product(*(self._exact(self._of(each), kind) for each in (a, b)))
                return _sum(product, self._of(addend[0])) if addend else product
        formula = self._arithmetic(instruction.opcode, details, kind, instruction.operands[1:])
        bits = tree.TYPE_BITS[kind]
        x, y, z = (_signed(each, bits) for each in formula.strides)
        return Formula(formula.offsets << 64 - bits >> 64 - bits, (x, y, z), formula.base)

    def _arithmetic(
        self, opcode: str, details: list[str], kind: str, operands: tuple[tree.Operand, ...]
    ) -> Formula:
        match opcode, details, operands:
            case "add", [], [a, b]:
                return _sum(self._of(a), self._of(b))
            case "sub", [], [a, b]:
                return _sum(self._of(a), _product(self._of(b), self._constant(-1)))
            case "neg" | "not", [], [a]:
                negated = _product(self._of(a), self._constant(-1))
                return _sum(negated, self._constant(-(opcode == "not")))
            case "mul" | "mad", ["lo"], [a, b, *addend]:
                product = _product(self._of(a), self._of(b))
                return _sum(product, self._of(addend[0])) if addend else product
            case "shl" | "shr", [], [a, b]:
                if (shifts := self._plain(b, "u32")).max() >= tree.TYPE_BITS[kind]:
                    raise Unknown
                if opcode == "shr":
                    return Formula(self._plain(a, kind) >> shifts)
                return _product(self._of(a), Formula(1 << shifts))
            case _, [], [a, b] if opcode in _BINARY:
                return Formula(_BINARY[opcode](self._plain(a, kind), self._plain(b, kind)))
            case _, [], [a, b] if opcode in _DIVISIONS:
                left, right = self._plain(a, kind), self._plain(b, kind)
                if left.min() >= 0 and right.min() > 0:
                    return Formula(_DIVISIONS[opcode](left, right))
        raise Unknown

    def _parameter(self, name: str, offset: int, kind: str) -> Formula:
        names = [each.name for each in self._program.flow.functions[0].parameters]
        if not self._grid or name not in names:
            raise Unknown
        root, nbytes = (names.index(name), offset), tree.TYPE_BITS[kind] // 8
        if nbytes == 8 and root in self._grid.pointers:
            return self._constant(0)._replace(base=root)
        if len(data := self._grid.read(*root, nbytes)) != nbytes:
            raise Unknown
        return self._constant(int.from_bytes(data, "little", signed=kind[0] == "s"))

    def _plain(self, operand: tree.Operand, kind: str) -> Ints:
        if not _INTEGER.fullmatch(kind) or not (formula := self._of(operand)).is_plain:
            raise Unknown
        return self._exact(formula, kind).offsets

    def _exact(self, formula: Formula, kind: str) -> Formula:
        """Return the register's value as type `kind`. Raise Unknown if it wraps in any block."""
        bits, signed = tree.TYPE_BITS[kind], kind[0] == "s"
        offsets = formula.offsets << 64 - bits >> 64 - bits
        if not signed and bits < 64:
            offsets &= (1 << bits) - 1
        least, end = -(1 << bits - 1) * signed, 1 << min(bits - signed, 63)
        if formula.base is not None:
            if formula.base not in self._shared or bits < 32:
                raise Unknown
            least, end = 0, _SHARED_EXTENT
        blocks = map(len, self._grid.indices) if self._grid else (1, 1, 1)
        spreads = [each * (count - 1) for each, count in zip(formula.strides, blocks, strict=True)]
        lowest = int(offsets.min()) + sum(each for each in spreads if each < 0)
        highest = int(offsets.max()) + sum(each for each in spreads if each > 0)
        if lowest < least or highest >= end:
            raise Unknown
        return formula._replace(offsets=offsets)


def _signed(value: int, bits: int) -> int:
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


def _sum(a: Formula, b: Formula) -> Formula:
    if a.base is not None and b.base is not None:
        raise Unknown
    x, y, z = map(operator.add, a.strides, b.strides)
    return Formula(a.offsets + b.offsets, (x, y, z), b.base if a.base is None else a.base)


def _product(a: Formula, b: Formula) -> Formula:
    """Multiply two formulas. A block-dependent one can be scaled only by a uniform value."""
    a, b = (a, b) if b.is_plain else (b, a)
    if not b.is_plain or a.base is not None or (any(a.strides) and np.ptp(b.offsets)):
        raise Unknown
    x, y, z = (each * int(b.offsets[0]) for each in a.strides)
    return Formula(a.offsets * b.offsets, (x, y, z))
