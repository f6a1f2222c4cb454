"""LLVM integers with Python's operators, so that an instruction reads like its definition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec

from llvmlite import ir

P = ParamSpec("P")


def intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, operands)


class Bits:
    """An integer of fixed width. `signed` picks how it is compared, extended and shifted right.

    Arithmetic wraps, the left operand decides the result's signedness, and no operator is poison
    for any input. A comparison gives one unsigned bit.
    """

    __slots__ = ("builder", "is_signed", "value")

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, is_signed: bool = False) -> None:
        self.builder = builder
        self.value = value
        self.is_signed = is_signed

    @property
    def width(self) -> int:
        return int(self.value.type.width)

    @property
    def signed(self) -> Bits:
        return Bits(self.builder, self.value, True)

    @property
    def unsigned(self) -> Bits:
        return Bits(self.builder, self.value, False)

    @property
    def top_bit(self) -> Bits:
        return self.signed < 0

    def like(self, other: Bits | int) -> Bits:
        """Convert a Python integer to this width and signedness. Return `Bits` unchanged."""
        return other if isinstance(other, Bits) else self.wrap(ir.Constant(self.value.type, other))

    def constant(self, number: int, width: int) -> Bits:
        return Bits(self.builder, ir.Constant(ir.IntType(width), number))

    def to(self, width: int) -> Bits:
        """Truncate or extend."""
        if width == self.width:
            return self
        extend = self.builder.sext if self.is_signed else self.builder.zext
        resize = self.builder.trunc if width < self.width else extend
        return self.wrap(resize(self.value, ir.IntType(width)))

    def field(self, start: int, width: int) -> Bits:
        return (self >> start).to(width)

    def split(self, width: int) -> list[Bits]:
        """Split into pieces of `width` bits, lowest first."""
        return [self.field(start, width) for start in range(0, self.width, width)]

    def select(self, if_set: Bits | int, if_clear: Bits | int) -> Bits:
        model = if_set if isinstance(if_set, Bits) else if_clear
        assert isinstance(model, Bits), "one arm must give the width"
        arms = model.like(if_set).value, model.like(if_clear).value
        return model.wrap(self.builder.select(self.value, *arms))

    def min(self, other: Bits | int) -> Bits:
        return self.call("smin" if self.is_signed else "umin", self.like(other))

    def max(self, other: Bits | int) -> Bits:
        return self.call("smax" if self.is_signed else "umax", self.like(other))

    def saturate(self, width: int, *, signed: bool) -> Bits:
        """Clamp to the range of an integer of the given width and signedness."""
        value = self
        if self.width - self.is_signed > width - signed:
            value = value.min((1 << width - signed) - 1)
        if self.is_signed and not (signed and width >= self.width):
            value = value.max(-(1 << width - 1) if signed else 0)
        return Bits(self.builder, value.to(width).value, signed)

    def leading_zeros(self) -> Bits:
        return self.call("ctlz", self.constant(0, 1))

    def call(self, name: str, *others: Bits) -> Bits:
        """Call an LLVM intrinsic that is overloaded on this type and returns it."""
        operands = [operand.value for operand in (self, *others)]
        name = f"llvm.{name}.i{self.width}"
        return self.wrap(intrinsic(self.builder, name, self.value.type, *operands))

    def __add__(self, other: Bits | int) -> Bits:
        return self._apply(self.builder.add, other)

    def __sub__(self, other: Bits | int) -> Bits:
        return self._apply(self.builder.sub, other)

    def __rsub__(self, other: int) -> Bits:
        return self.like(other) - self

    def __mul__(self, other: Bits | int) -> Bits:
        return self._apply(self.builder.mul, other)

    def __and__(self, other: Bits | int) -> Bits:
        return self._apply(self.builder.and_, other)

    def __or__(self, other: Bits | int) -> Bits:
        return self._apply(self.builder.or_, other)

    def __xor__(self, other: Bits | int) -> Bits:
        return self._apply(self.builder.xor, other)

    def __invert__(self) -> Bits:
        return self ^ -1

    def __neg__(self) -> Bits:
        return 0 - self

    def __abs__(self) -> Bits:
        """Return the magnitude, unsigned so that the most negative value does not overflow."""
        return self.call("abs", self.constant(0, 1)).unsigned if self.is_signed else self

    def __lshift__(self, count: Bits | int) -> Bits:
        return self._shift(self.builder.shl, count)

    def __rshift__(self, count: Bits | int) -> Bits:
        if not self.is_signed:
            return self._shift(self.builder.lshr, count)
        if isinstance(count, int):
            return self._shift(self.builder.ashr, count)
        return self._apply(self.builder.ashr, count.unsigned.min(self.width - 1).to(self.width))

    def __eq__(self, other: Bits | int) -> Bits:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Bits | int) -> Bits:  # type: ignore[override]
        return self._compare("!=", other)

    def __lt__(self, other: Bits | int) -> Bits:
        return self._compare("<", other)

    def __le__(self, other: Bits | int) -> Bits:
        return self._compare("<=", other)

    def __gt__(self, other: Bits | int) -> Bits:
        return self._compare(">", other)

    def __ge__(self, other: Bits | int) -> Bits:
        return self._compare(">=", other)

    def __bool__(self) -> bool:
        raise TypeError("Bits have no value until the kernel runs; use select()")

    def wrap(self, value: ir.Value) -> Bits:
        return Bits(self.builder, value, self.is_signed)

    def _apply(self, instruction: Callable[..., ir.Value], other: Bits | int) -> Bits:
        return self.wrap(instruction(self.value, self.like(other).value))

    def _shift(self, instruction: Callable[..., ir.Value], count: Bits | int) -> Bits:
        if isinstance(count, int):
            return self._apply(instruction, count) if count else self
        count = count.unsigned
        return (count < self.width).select(self._apply(instruction, count.to(self.width)), 0)

    def _compare(self, relation: str, other: Bits | int) -> Bits:
        compare = self.builder.icmp_signed if self.is_signed else self.builder.icmp_unsigned
        return Bits(self.builder, compare(relation, self.value, self.like(other).value))


def join(pieces: Sequence[Bits]) -> Bits:
    """Concatenate pieces, lowest first. This is the inverse of `Bits.split`."""
    width = sum(piece.width for piece in pieces)
    whole, start = pieces[0].unsigned.to(width), pieces[0].width
    for piece in pieces[1:]:
        whole |= piece.unsigned.to(width) << start
        start += piece.width
    return whole


def outlined(body: Callable[P, Bits]) -> Callable[P, Bits]:
    """Emit `body` once per module as an internal function, and call that.

    Arguments that are not `Bits` specialise the function, and their `str` goes into its name.
    """

    def define(module: ir.Module, name: str, arguments: Sequence[object]) -> ir.Function:
        types = [each.value.type for each in arguments if isinstance(each, Bits)]
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), name)
        builder = ir.IRBuilder(function.append_basic_block())
        parameters = iter(function.args)
        inner = [
            Bits(builder, next(parameters), each.is_signed) if isinstance(each, Bits) else each
            for each in arguments
        ]
        result = body(*inner).value  # type: ignore[arg-type, call-arg]
        # Only now is the result's width known.
        function.ftype.return_type = function.return_value.type = result.type
        builder.ret(result)
        function.linkage = "internal"
        for attribute in ("noinline", "nounwind", "readnone"):
            function.attributes.add(attribute)
        return function

    def label(argument: object) -> str:
        if isinstance(argument, Bits):
            return f"{'s' if argument.is_signed else 'b'}{argument.width}"
        return str(argument)

    @functools.wraps(body)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Bits:
        assert not keywords, "outlined functions take their arguments by position"
        operands = [each for each in arguments if isinstance(each, Bits)]
        builder = operands[0].builder
        name = ".".join(["ptx", body.__name__.lstrip("_"), *map(label, arguments)])
        function = builder.module.globals.get(name) or define(builder.module, name, arguments)
        return Bits(builder, builder.call(function, [operand.value for operand in operands]))

    return call


def look_up(name: str, entries: Sequence[int], index: Bits) -> Bits:
    """Load an entry of a constant table of 64-bit integers. The index must be in range."""
    builder, name = index.builder, f"ptx.{name}"
    table = builder.module.globals.get(name)
    if table is None:
        contents = ir.Constant(ir.ArrayType(ir.IntType(64), len(entries)), list(entries))
        table = ir.GlobalVariable(builder.module, contents.type, name)
        table.initializer, table.global_constant, table.linkage = contents, True, "internal"
    return Bits(builder, builder.load(builder.gep(table, [index.like(0).value, index.value])))
