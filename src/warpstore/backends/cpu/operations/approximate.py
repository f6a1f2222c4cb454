"""The `.approx` and `.full` instructions, as ptxas builds them around the special function unit."""

import math
from collections.abc import Callable

from . import special
from .bits import Bits, join, outlined
from .convert import convert_float, operands
from .floating import multiply, with_nan_of
from .formats import F32, F64, Float, Format, Real
from .table import Form, instruction, lanewise

_UPPER_WORD = Format("f64_upper", F64.exponent_bits, F64.fraction_bits - 32)

# The unit flushes subnormals, so without `.ftz` they are scaled up and the result is scaled back.
_SUBNORMAL_SCALE = 2.0**24
_UNSCALE: dict[str, Callable[[Real], Real]] = {
    "sqrt": lambda y: y * _SUBNORMAL_SCALE**-0.5,
    "rsqrt": lambda y: y * _SUBNORMAL_SCALE**0.5,
    "lg2": lambda y: y - math.log2(_SUBNORMAL_SCALE),
}


def _unit(function: str, x: Real) -> Real:
    return special.evaluate(function, x.encoded()).real()


def _is_subnormal(x: Real) -> Bits:
    return x.encoded().magnitude < x.format.smallest_normal


@instruction("T = T", "rcp|sqrt|rsqrt|ex2|lg2.approx.ftz.f32")
def direct(form: Form, source: Bits) -> Bits:
    return special.evaluate(form.opcode, Float(source, F32)).bits


@instruction("T = T", "sqrt|rsqrt|lg2.approx.f32")
def with_subnormals(form: Form, source: Bits) -> Bits:
    x = Float(source, F32).real()
    is_scaled = _is_subnormal(x)
    y = _unit(form.opcode, x.unless(is_scaled, x * _SUBNORMAL_SCALE))
    return y.unless(is_scaled, _UNSCALE[form.opcode](y)).encoded().canonical().bits


@instruction("T = T", "ex2.approx.f32")
def exp2(form: Form, source: Bits) -> Bits:
    x = Float(source, F32).real()
    underflows = x.compare("<", 1 - F32.bias)
    y = _unit("ex2", x.unless(underflows, x * 0.5))
    return y.unless(underflows, y * y).encoded().bits


@instruction("T = T", "sin|cos.approx.ftz?.f32")
def sin_or_cos(form: Form, source: Bits) -> Bits:
    radians = Float(source, F32).real()
    per_radian = radians.like(1 / math.tau)
    turns = convert_float((radians.to(F64) * per_radian.to(F64)).encoded(), F32, "rz")
    return special.evaluate(form.opcode, turns).bits


@instruction("T = T", "rcp.approx.f32")
def reciprocal(form: Form, source: Bits) -> Bits:
    return _divide(True, False, source.like(F32.one), source)


@instruction("T = T T", "div.approx|full.ftz?.f32")
def divide(form: Form, a: Bits, b: Bits) -> Bits:
    return _divide("full" in form, "ftz" in form, a, b)


@outlined
def _divide(full_range: bool, flushes: bool, dividend: Bits, divisor: Bits) -> Bits:
    """Multiply by the reciprocal, after scaling both operands so that it is a normal number."""
    a, b = Float(dividend, F32), Float(divisor, F32)
    scale = b.real().like(1)
    if not flushes:
        scale = scale.unless(_is_subnormal(b.real()), _SUBNORMAL_SCALE)
    if full_range:
        scale = scale.unless(abs(b).real().compare(">", 2.0 ** (F32.bias - 1)), 0.25)
    a, b = (multiply(each, scale.encoded(), flushes=flushes) for each in (a, b))
    return multiply(a, special.evaluate("rcp", b), flushes=flushes).bits


@instruction("T = T", "rcp|rsqrt.approx.ftz.f64")
def upper_word(form: Form, source: Bits) -> Bits:
    """Compute a seed for Newton's method, which reads and writes only the upper 32 bits."""
    return _seed(form.opcode, Float(source, F64)).bits


def _seed(function: str, x: Float) -> Float:
    low, high = x.bits.split(32)
    return x.like(join([low.like(0), special.evaluate(function, Float(high, _UPPER_WORD)).bits]))


@instruction("T = T", "rsqrt.approx.f64")
def refined_reciprocal_root(form: Form, source: Bits) -> Bits:
    return _refined_reciprocal_root(source)


@outlined
def _refined_reciprocal_root(source: Bits) -> Bits:
    number = Float(source, F64)
    is_scaled = _is_subnormal(number.real())
    x = number.real().unless(is_scaled, number.real() * 2.0**54)
    seed = _seed("rsqrt", x.encoded()).real()
    error = x.call("fma", seed * seed * -1, x.like(1))
    y = error.call("fma", x.like(0.375), x.like(0.5)).call("fma", seed * error, seed)
    y = y.unless(y.is_nan & ~x.is_nan, seed)
    return with_nan_of(y.unless(is_scaled, y * 2.0**27).encoded(), [number]).bits


@instruction("T = T", "ex2.approx.f16|f16x2", "ex2.approx.ftz.bf16|bf16x2")
@lanewise
def half_exp2(form: Form, source: Bits) -> Bits:
    (x,) = operands(form, source)
    y = _unit("ex2", x.real())
    y = y.unless(x.real().compare(">=", x.format.bias + 1), math.inf)
    return convert_float(y.encoded(), x.format, "rz").bits


@instruction("T = T", "tanh.approx.f32|f16|f16x2|bf16|bf16x2")
@lanewise
def tanh(form: Form, source: Bits) -> Bits:
    (x,) = operands(form, source)
    y = _unit("tanh", x.real()).encoded()
    if x.format is not F32:
        y = convert_float(y, x.format, "rz")
    # Below its table the unit passes x through, even a subnormal one.
    return y.unless(abs(x).real().compare("<", 2.0 ** min(special.TANH_SEGMENTS)), x).bits
