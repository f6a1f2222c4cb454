"""Correctly rounded floating-point arithmetic.

Round-to-nearest on f32 and f64 uses the host's instructions. Only the GPU's NaNs differ: f64
propagates the payload of an operand, and every narrower format has one canonical NaN.
"""

import operator
from collections.abc import Callable, Sequence

from .bits import Bits, outlined
from .convert import convert_float, finish, flush_result, operands
from .exact import ROUNDED, ROUNDINGS, Exact, rounds_outward
from .formats import F64, Float, Format, Real
from .table import Form, instruction, lanewise

_ON_HOST: dict[str, Callable[..., Real]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": lambda a, b, c: a.call("fma", b, c),
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
    "sqrt": lambda a: a.call("sqrt"),
}

# The operands of the fused multiply-add that gives the same result.
_AS_FMA: dict[str, Callable[..., tuple[Float, Float, Float]]] = {
    "add": lambda a, b: (a, a.like(a.format.one), b),
    "sub": lambda a, b: (a, a.like(a.format.one), -b),
    "mul": lambda a, b: (a, b, a.like((a.bits ^ b.bits) & a.format.sign)),
    "fma": lambda a, b, c: (a, b, c),
}

# Given a result and the operands: the product that should equal a third number, and that number.
_INVERSES: dict[str, Callable[..., tuple[Float, Float, Float]]] = {
    "div": lambda quotient, a, b: (quotient, b, a),
    "rcp": lambda reciprocal, a: (reciprocal, a, a.like(a.format.one)),
    "sqrt": lambda root, a: (root, root, a),
}

# Doubling these operands doubles the result. The other instructions never round a subnormal up.
_SCALING_OPERANDS = {"mul": (0,), "div": (0,), "fma": (0, 2)}

# Which operand's NaN payload an f64 result takes, lowest priority first, where that differs from
# the order of the operands.
_NAN_PRECEDENCE = {"div": (1, 0), "fma": (0, 2, 1)}


@instruction(
    "T = T T",
    f"add|sub|mul.{ROUNDED}?.ftz?.sat?.f32",
    f"add|sub|mul.{ROUNDED}?.f64",
    "add|sub|mul.rn?.ftz?.sat?.f16|f16x2",
    "add|sub|mul.rn?.bf16|bf16x2",
    f"div.{ROUNDED}.ftz?.f32",
    f"div.{ROUNDED}.f64",
)
@instruction(
    "T = T T T",
    f"fma|mad.{ROUNDED}.ftz?.sat?.f32",
    f"fma|mad.{ROUNDED}.f64",
    "fma.rn.ftz?.sat|relu?.f16|f16x2",
    "fma.rn.relu?.bf16|bf16x2",
)
@instruction("T = T", f"rcp|sqrt.{ROUNDED}.ftz?.f32", f"rcp|sqrt.{ROUNDED}.f64")
@lanewise
def arithmetic(form: Form, *sources: Bits) -> Bits:
    opcode = "fma" if form.opcode == "mad" else form.opcode
    compute = _flushed if "ftz" in form else _rounded
    result = compute(opcode, form.choice(ROUNDINGS, "rn"), operands(form, *sources))
    return finish(form, result)


def multiply(a: Float, b: Float, *, flushes: bool) -> Float:
    if flushes:
        return _flushed("mul", "rn", [a.flushed(), b.flushed()])
    return _rounded("mul", "rn", [a, b])


def _flushed(opcode: str, rounding: str, numbers: Sequence[Float]) -> Float:
    result = _rounded(opcode, rounding, numbers)
    if opcode not in _SCALING_OPERANDS:
        return result.flushed()
    doubled = [
        _nearest("add", [number, number]) if at in _SCALING_OPERANDS[opcode] else number
        for at, number in enumerate(numbers)
    ]
    return flush_result(result, _rounded(opcode, rounding, doubled))


def _rounded(opcode: str, rounding: str, numbers: Sequence[Float]) -> Float:
    format = numbers[0].format
    # f32 has over twice the digits of a half, so rounding through it is harmless, except in fma.
    if rounding == "rn" and (format.width >= 32 or opcode != "fma"):
        return _nearest(opcode, numbers)
    emit = _fused if opcode in _AS_FMA else _corrected
    return Float(emit(opcode, format, rounding, *(each.bits for each in numbers)), format)


def with_nan_of(result: Float, numbers: Sequence[Float]) -> Float:
    """Replace a NaN result with the GPU's choice of NaN. In f64, the last NaN operand wins."""
    if result.format is not F64:
        return result.canonical()
    nan = result.like(F64.nan)
    for number in numbers:
        nan = nan.unless(number.is_nan, number)
    return result.unless(result.is_nan, nan.bits | F64.quiet)


def _nearest(opcode: str, numbers: Sequence[Float]) -> Float:
    result = _ON_HOST[opcode](*(number.real() for number in numbers)).encoded()
    if result.format is numbers[0].format:
        order = _NAN_PRECEDENCE.get(opcode, range(len(numbers)))
        return with_nan_of(result, [numbers[at] for at in order])
    return convert_float(result, numbers[0].format)


@outlined
def _fused(opcode: str, format: Format, rounding: str, *sources: Bits) -> Bits:
    numbers = [Float(source, format) for source in sources]
    a, b, c = _AS_FMA[opcode](*numbers)
    product = Exact.from_float(a) * Exact.from_float(b)
    result = product.plus(Exact.from_float(c), rounding).rounded(format, rounding)
    finite = a.is_finite & b.is_finite & c.is_finite
    return finite.select(result.bits, _nearest(opcode, numbers).bits)


@outlined
def _corrected(opcode: str, format: Format, rounding: str, *sources: Bits) -> Bits:
    """Round to nearest, multiply back to find the error's sign, and adjust by an ulp if needed."""
    numbers = [Float(source, format) for source in sources]
    nearest = _nearest(opcode, numbers)
    a, b, target = _INVERSES[opcode](nearest, *numbers)
    product = Exact.from_float(abs(a)) * Exact.from_float(abs(b))
    excess = product.plus(Exact.from_float(-abs(target)), "rn")
    too_small = excess.negative & nearest.is_finite
    too_large = ~too_small & (excess.significand != 0) | ~nearest.is_finite
    outward = rounds_outward(rounding, nearest.negative)
    step = (outward & too_small).to(format.width) - (~outward & too_large).to(format.width)

    needs_rounding = ~nearest.is_nan
    for number in numbers:
        needs_rounding &= number.is_finite & (number.magnitude != 0)
    return needs_rounding.select(nearest.bits + step, nearest.bits)


@instruction("T = T", "abs|neg.ftz?.f32|f16|f16x2", "abs|neg.f64|bf16|bf16x2")
@lanewise
def change_sign(form: Form, source: Bits) -> Bits:
    (a,) = operands(form, source)
    return with_nan_of(abs(a) if form.opcode == "abs" else -a, [a]).bits


@instruction("T = T T", "copysign.f32|f64")
def copy_sign(form: Form, *sources: Bits) -> Bits:
    sign, number = operands(form, *sources)
    return number.with_sign(sign.negative).bits


@instruction(
    "T = T T",
    "min|max.ftz?.NaN?.f32|f16|f16x2",
    "min|max.ftz?.NaN?.xorsign.abs.f32|f16|f16x2",
    "min|max.NaN?.bf16|bf16x2",
    "min|max.NaN?.xorsign.abs.bf16|bf16x2",
    "min|max.f64",
)
@lanewise
def extremum(form: Form, *sources: Bits) -> Bits:
    a, b = operands(form, *sources)
    x, y = (abs(a), abs(b)) if "abs" in form else (a, b)
    # Encodings order as integers do, -0 below +0 included, but backwards when both are negative.
    x_is_less = (x.bits.signed < y.bits) ^ (x.bits & y.bits).top_bit
    a_is_nan, b_is_nan = a.is_nan, b.is_nan
    x_wins = (x_is_less if form.opcode == "min" else ~x_is_less) & ~a_is_nan | b_is_nan
    result = y.unless(x_wins, x)
    if "xorsign" in form:
        result = result.with_sign(a.negative ^ b.negative)
    nan = b.bits | F64.quiet if a.format is F64 else a.format.nan
    return result.unless(a_is_nan | b_is_nan if "NaN" in form else a_is_nan & b_is_nan, nan).bits
