"""The `.approx` and `.full` instructions.

The GPU interpolates these from tables that are not published. Here they are computed in f64 and
rounded, so they differ from the GPU's by its own error, while zeros, infinities, NaNs and flushing
agree. The series are our own and not libm's, so that every host gives the same bits.
"""

import math
from collections.abc import Callable, Sequence

from .bits import Bits, outlined
from .convert import convert_float, finish, operands
from .floating import with_nan_of
from .formats import F32, F64, Float, Format, Real
from .table import Form, instruction, lanewise


def _polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _clamp(x: Real, limit: float) -> Real:
    return x.unless(x.compare(">", limit), limit).unless(x.compare("<", -limit), -limit)


def _exp2(x: Real) -> Real:
    x = _clamp(x, 200)
    whole = x.call("rint")
    scale = Float((whole.to_integer(64, signed=True).unsigned + F64.bias) << F64.fraction_bits, F64)
    series = [math.log(2) ** n / math.factorial(n) for n in range(11)]
    return _polynomial(x - whole, series) * scale.real()


def _log2(x: Real) -> Real:
    # Take out a power of two to leave [0.75, 1.5), where the series for atanh is quick.
    bits = x.encoded().bits
    whole = (bits + F64.quiet - F64.one).signed >> F64.fraction_bits
    rest = Float(bits - (whole << F64.fraction_bits), F64).real()
    ratio = (rest - 1) / (rest + 1)
    series = [2 / math.log(2) / n for n in range(1, 16, 2)]
    result = _polynomial(ratio * ratio, series) * ratio + Real.from_integer(whole, F64)
    result = result.unless(x.compare("==", 0), -math.inf).unless(x.compare("<", 0), math.nan)
    return result.unless(x.compare("==", math.inf, if_nan=True), x)


def _turns(radians: Real) -> Real:
    """As on the GPU, one f32 product rounded toward zero: that is most of the error of a sine."""
    per_radian = radians.like(1 / math.tau).to(F32).to(F64)
    return convert_float((radians * per_radian).encoded(), F32, "rz").flushed().real().to(F64)


def _sine_of_turns(turns: Real) -> Real:
    series = [(-1) ** (n // 2) * math.tau**n / math.factorial(n) for n in range(1, 16, 2)]
    return _polynomial(turns * turns, series) * turns


def _sin(x: Real) -> Real:
    turns = _turns(x)
    phase = (turns - turns.call("rint")).unless(turns.compare("==", 0), turns)
    mirrored = phase.like(0.5).call("copysign", phase) - phase
    return _sine_of_turns(phase.unless(phase.call("fabs").compare(">", 0.25), mirrored))


def _cos(x: Real) -> Real:
    turns = _turns(x)
    return _sine_of_turns(x.like(0.25) - (turns - turns.call("rint")).call("fabs"))


def _tanh(x: Real) -> Real:
    growth = _exp2(x * (2 / math.log(2)))
    return ((growth - 1) / (growth + 1)).unless(x.call("fabs").compare("<", 2**-13), x)


_FUNCTIONS: dict[str, Callable[[Real], Real]] = {
    "rcp": lambda x: 1 / x,
    "sqrt": lambda x: x.call("sqrt"),
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "ex2": _exp2,
    "lg2": _log2,
    "sin": _sin,
    "cos": _cos,
    "tanh": _tanh,
}


@instruction(
    "T = T",
    "rcp|sqrt|rsqrt|ex2|lg2|sin|cos.approx.ftz?.f32",
    "tanh.approx.f32|f16|f16x2|bf16|bf16x2",
    "ex2.approx.f16|f16x2",
    "ex2.approx.ftz.bf16|bf16x2",
    "rsqrt.approx.f64",
)
@lanewise
def evaluate(form: Form, source: Bits) -> Bits:
    (x,) = operands(form, source)
    return finish(form, x.like(_evaluate(form.opcode, x.format, x.bits)))


@outlined
def _evaluate(opcode: str, format: Format, source: Bits) -> Bits:
    x = Float(source, format)
    result = _FUNCTIONS[opcode](x.real().to(F64)).encoded()
    return with_nan_of(convert_float(result, format), [x]).bits


@instruction("T = T", "rcp|rsqrt.approx.ftz.f64")
def evaluate_upper_word(form: Form, source: Bits) -> Bits:
    """The seeds for Newton's method: they read and write only the upper 32 bits."""
    upper_word = -1 << 32
    (x,) = operands(form, source & upper_word)
    result = _FUNCTIONS[form.opcode](x.real()).encoded().flushed()
    return result.unless(result.is_nan, F32.nan << 32).bits & upper_word


@instruction("T = T T", "div.approx|full.ftz?.f32")
def divide(form: Form, *sources: Bits) -> Bits:
    a, b = operands(form, *sources)
    if "approx" in form:
        # This multiplies by a reciprocal, which is flushed to zero for the largest divisors.
        b = b.unless(abs(b).real().compare(">", 2.0**126), b.bits & F32.sign | F32.infinity)
    return finish(form, (a.real() / b.real()).encoded().canonical())
