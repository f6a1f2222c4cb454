"""Floating-point formats, their encodings, and host arithmetic on f32 and f64."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from .bits import Bits, intrinsic


@dataclass(frozen=True)
class Format:
    name: str
    exponent_bits: int
    fraction_bits: int

    def __str__(self) -> str:
        return self.name

    @property
    def width(self) -> int:
        return 1 + self.exponent_bits + self.fraction_bits

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    # The remaining properties are bit patterns.

    @property
    def sign(self) -> int:
        return 1 << self.width - 1

    @property
    def smallest_normal(self) -> int:
        return 1 << self.fraction_bits

    @property
    def one(self) -> int:
        return self.bias << self.fraction_bits

    @property
    def infinity(self) -> int:
        """One past the largest finite number. e4m3 has no infinity, and its only NaN is here."""
        return self.sign - (1 if self.name == "e4m3" else self.smallest_normal)

    @property
    def quiet(self) -> int:
        return self.smallest_normal >> 1

    @property
    def nan(self) -> int:
        """The NaN that the GPU produces when it has no operand's NaN to propagate."""
        return self.sign | self.infinity | self.quiet if self.width == 64 else self.sign - 1


F64 = Format("f64", 11, 52)
F32 = Format("f32", 8, 23)
TF32 = Format("tf32", 8, 10)
F16 = Format("f16", 5, 10)
BF16 = Format("bf16", 8, 7)
E5M2 = Format("e5m2", 5, 2)
E4M3 = Format("e4m3", 4, 3)
FORMATS = {each.name: each for each in (F64, F32, TF32, F16, BF16, E5M2, E4M3)}

_HOST_TYPES = {F32: ir.FloatType(), F64: ir.DoubleType()}


@dataclass(frozen=True, eq=False)
class Float:
    """The encoding of a number in some format."""

    bits: Bits
    format: Format

    @property
    def negative(self) -> Bits:
        return self.bits.top_bit

    @property
    def magnitude(self) -> Bits:
        return self.bits & self.format.sign - 1

    @property
    def is_finite(self) -> Bits:
        return self.magnitude < self.format.infinity

    @property
    def is_nan(self) -> Bits:
        if self.format in _HOST_TYPES:
            return self.real().is_nan
        return self.magnitude > self.format.infinity - (self.format is E4M3)

    def like(self, bits: Bits | int) -> Float:
        return Float(self.bits.like(bits), self.format)

    def unless(self, condition: Bits, other: Float | Bits | int) -> Float:
        """Return `other` if the condition holds, and otherwise this number."""
        other = other.bits if isinstance(other, Float) else other
        return self.like(condition.select(other, self.bits))

    def with_sign(self, negative: Bits) -> Float:
        return self.like(self.magnitude | negative.to(self.format.width) << self.format.width - 1)

    def __neg__(self) -> Float:
        return self.like(self.bits ^ self.format.sign)

    def __abs__(self) -> Float:
        return self.like(self.magnitude)

    def flushed(self) -> Float:
        """Apply `.ftz`: replace a subnormal with a zero of the same sign."""
        return self.unless((self.bits & self.format.infinity) == 0, self.bits & self.format.sign)

    def saturated(self) -> Float:
        """Apply `.sat`: clamp to [+0, 1], with NaN becoming 0."""
        negative_or_nan = self.bits > self.format.infinity
        return self.like(negative_or_nan.select(0, self.bits.min(self.format.one)))

    def rectified(self) -> Float:
        """Apply `.relu`. A NaN must be canonical, and therefore positive."""
        return self.like(self.bits.signed.max(0).unsigned)

    def canonical(self) -> Float:
        return self.unless(self.is_nan, self.format.nan)

    def real(self) -> Real:
        """Convert to a host float: f64 stays f64, and every other format becomes f32."""
        builder = self.bits.builder
        if self.format in _HOST_TYPES:
            return Real(builder, builder.bitcast(self.bits.value, _HOST_TYPES[self.format]))
        if self.format is BF16:
            return Float(self.bits.to(32) << 16, F32).real()
        # LLVM's `half` would call a runtime library on hosts that lack the instruction.
        aligned = self.magnitude.to(32) << F32.fraction_bits - self.format.fraction_bits
        scaled = Float(aligned, F32).real() * math.ldexp(1, F32.bias - self.format.bias)
        magnitude = self.is_finite.select(scaled.encoded().bits, aligned | F32.infinity)
        return Float(magnitude | self.negative.to(32) << 31, F32).real()


@dataclass(frozen=True, eq=False)
class Real:
    """A host f32 or f64. Arithmetic rounds to nearest, and NaN payloads are unspecified."""

    builder: ir.IRBuilder
    value: ir.Value

    @classmethod
    def from_integer(cls, integer: Bits, format: Format) -> Real:
        builder = integer.builder
        convert = builder.sitofp if integer.is_signed else builder.uitofp
        return cls(builder, convert(integer.value, _HOST_TYPES[format]))

    @property
    def format(self) -> Format:
        return F64 if isinstance(self.value.type, ir.DoubleType) else F32

    @property
    def is_nan(self) -> Bits:
        return Bits(self.builder, self.builder.fcmp_unordered("uno", self.value, self.value))

    def like(self, other: Real | float) -> Real:
        if isinstance(other, Real):
            return other
        return Real(self.builder, ir.Constant(self.value.type, float(other)))

    def encoded(self) -> Float:
        bits = self.builder.bitcast(self.value, ir.IntType(self.format.width))
        return Float(Bits(self.builder, bits), self.format)

    def to(self, format: Format) -> Real:
        if format is self.format:
            return self
        convert = self.builder.fpext if format is F64 else self.builder.fptrunc
        return Real(self.builder, convert(self.value, _HOST_TYPES[format]))

    def to_integer(self, width: int, *, signed: bool) -> Bits:
        """Convert to an integer, truncating and saturating. NaN becomes 0."""
        name = f"llvm.fpto{'s' if signed else 'u'}i.sat.i{width}.{self.format}"
        value = intrinsic(self.builder, name, ir.IntType(width), self.value)
        return Bits(self.builder, value, signed)

    def unless(self, condition: Bits, other: Real | float) -> Real:
        chosen = self.builder.select(condition.value, self.like(other).value, self.value)
        return Real(self.builder, chosen)

    def compare(self, relation: str, other: Real | float, *, if_nan: bool = False) -> Bits:
        compare = self.builder.fcmp_unordered if if_nan else self.builder.fcmp_ordered
        return Bits(self.builder, compare(relation, self.value, self.like(other).value))

    def call(self, name: str, *others: Real) -> Real:
        operands = [operand.value for operand in (self, *others)]
        name = f"llvm.{name}.{self.format}"
        return Real(self.builder, intrinsic(self.builder, name, self.value.type, *operands))

    def __add__(self, other: Real | float) -> Real:
        return self._apply(self.builder.fadd, other)

    def __sub__(self, other: Real | float) -> Real:
        return self._apply(self.builder.fsub, other)

    def __mul__(self, other: Real | float) -> Real:
        return self._apply(self.builder.fmul, other)

    def __truediv__(self, other: Real | float) -> Real:
        return self._apply(self.builder.fdiv, other)

    def __rtruediv__(self, other: float) -> Real:
        return self.like(other) / self

    def _apply(self, instruction: Callable[..., ir.Value], other: Real | float) -> Real:
        return Real(self.builder, instruction(self.value, self.like(other).value))
