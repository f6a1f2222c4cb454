"""A bit-exact model of the GPU's special function unit.

The unit splits a 23-bit argument into a segment and an offset t, and sums c0 + c1·t + c2·t² with
that segment's coefficients, using a squarer that leaves out its low partial products. Rounding is
folded into c0, so the sum is only truncated. Subnormal inputs and outputs are flushed to zero.
"""

import itertools
from collections.abc import Callable

from .bits import Bits, look_up, outlined
from .coefficients import COEFFICIENTS
from .exact import Exact
from .formats import F32, Float, Format

ARGUMENT_BITS = 23
OFFSET_BITS = 17  # a table of more segments pads its offsets with zeros
SQUARE_DROPS = 19  # the squarer has no partial product of a weight below this power of two
RESULT_BITS = 40  # of a sum, after the binary point

# The segments that tanh has in each binade, by exponent. Above them it is 1, and below them x.
TANH_SEGMENTS = {-8: 1, -7: 1, -6: 1, -5: 2, -4: 2, -3: 4, -2: 4, -1: 4, 0: 8, 1: 16, 2: 8}

_FRACTION = (1 << ARGUMENT_BITS) - 1


def evaluate(function: str, x: Float) -> Float:
    return x.like(_evaluate(function, x.format, x.bits))


@outlined
def _evaluate(function: str, format: Format, source: Bits) -> Bits:
    x = Float(source, format).flushed()
    return _FUNCTIONS[function](x).flushed().unless(x.is_nan, format.nan).bits


def _square(t: Bits) -> Bits:
    total = t.like(0)
    for bit in range((SQUARE_DROPS + 1) // 2, OFFSET_BITS):
        # This bit times itself, and twice this bit times each one below it.
        row = ((t & (1 << bit) - 1) >> SQUARE_DROPS - 1 - bit) + (1 << 2 * bit - SQUARE_DROPS)
        total += t.field(bit, 1).select(row, 0)
    return total


def _quadratic(table: str, position: Bits) -> Bits:
    """Evaluate a segment's polynomial. `position` packs the segment's index above the offset."""
    segment, t = position >> OFFSET_BITS, position & (1 << OFFSET_BITS) - 1
    c0, c1, c2 = (
        look_up(f"{table}.c{power}", column, segment)
        for power, column in enumerate(zip(*COEFFICIENTS[table], strict=True))
    )
    return c0 + c1 * t + c2 * _square(t)


def _interpolate(table: str, argument: Bits) -> Bits:
    stretch = (len(COEFFICIENTS[table]) << OFFSET_BITS) >> ARGUMENT_BITS
    return _quadratic(table, (argument.unsigned.to(64) & _FRACTION) * stretch)


def _decompose(x: Float) -> tuple[Bits, Bits]:
    """Return the exponent of a normal number, and its fraction as an argument for the tables."""
    format = x.format
    exponent = (x.magnitude >> format.fraction_bits).signed - format.bias
    return exponent, x.bits << ARGUMENT_BITS - format.fraction_bits & _FRACTION


def _fixed_point(x: Float, fraction_bits: int) -> Bits:
    """Return the magnitude in fixed point. Low bits are truncated, and high bits wrap."""
    exact = Exact.from_float(x)
    shift = exact.exponent + fraction_bits
    return (shift < 0).select(exact.significand >> -shift, exact.significand << shift)


def _compose(format: Format, negative: Bits, exponent: Bits, total: Bits) -> Float:
    return Exact(negative, exponent - RESULT_BITS, total).rounded(format, "rz")


def _at_limits(result: Float, x: Float, *, zero: Bits | int, infinity: Bits | int) -> Float:
    return result.unless(x.magnitude == 0, zero).unless(~x.is_finite, infinity)


def _nan_if_negative(result: Float, x: Float) -> Float:
    return result.unless(x.bits > x.format.sign, x.format.nan)


def _reciprocal(x: Float) -> Float:
    exponent, fraction = _decompose(x)
    result = _compose(x.format, x.negative, -exponent, _interpolate("rcp", fraction))
    return _at_limits(result, x, zero=x.bits | x.format.infinity, infinity=x.bits & x.format.sign)


def _root(name: str, exponent: Bits, fraction: Bits) -> Bits:
    """Evaluate a root of a number in [1, 4). The root of 1 is exact, regardless of the table."""
    even = (fraction == 0).select(1 << RESULT_BITS, _interpolate(f"{name}_even", fraction))
    return exponent.to(1).select(_interpolate(f"{name}_odd", fraction), even)


def _square_root(x: Float) -> Float:
    exponent, fraction = _decompose(x)
    result = _compose(x.format, x.negative, exponent >> 1, _root("sqrt", exponent, fraction))
    return _nan_if_negative(_at_limits(result, x, zero=x.bits, infinity=x.bits), x)


def _reciprocal_root(x: Float) -> Float:
    exponent, fraction = _decompose(x)
    result = _compose(x.format, x.negative, -(exponent >> 1), _root("rsqrt", exponent, fraction))
    return _nan_if_negative(_at_limits(result, x, zero=x.bits | x.format.infinity, infinity=0), x)


def _exp2(x: Float) -> Float:
    fixed = _fixed_point(x, ARGUMENT_BITS).signed
    # The unit negates a fraction by inverting its bits.
    fixed = x.negative.select(((fixed & _FRACTION) == 0).select(-fixed, ~fixed), fixed)
    exponent = (fixed >> ARGUMENT_BITS).to(32)
    result = _compose(F32, x.negative.like(0), exponent, _interpolate("ex2", fixed))
    out_of_range = abs(x).real().compare(">=", F32.bias + 1)
    return result.unless(out_of_range, x.negative.select(0, x.bits.like(F32.infinity)))


def _log2(x: Float) -> Float:
    exponent, fraction = _decompose(x)
    total = (exponent.to(64) << RESULT_BITS) + _interpolate("lg2", fraction)
    # The sum is negated by inverting its bits, and its lowest four bits are dropped.
    magnitude = (total < 0).select(~total, total).unsigned & -16
    result = _compose(F32, total < 0, exponent.like(0), magnitude).unless(x.bits == F32.one, 0)
    return _nan_if_negative(_at_limits(result, x, zero=F32.sign | F32.infinity, infinity=x.bits), x)


def _sine(turns: Float, quarters_ahead: int, negative: Bits) -> Float:
    phase = _fixed_point(turns, ARGUMENT_BITS + 2) + (quarters_ahead << ARGUMENT_BITS)
    falling, second_half = phase.field(ARGUMENT_BITS, 2).split(1)
    total = _interpolate("sin", falling.select(~phase, phase))
    result = _compose(F32, negative ^ second_half, phase.constant(0, 32).signed, total)
    return result.unless(~turns.is_finite, F32.nan)


def _tanh(x: Float) -> Float:
    exponent, fraction = _decompose(x)
    lowest, highest = min(TANH_SEGMENTS), max(TANH_SEGMENTS)
    binade = exponent.max(lowest).min(highest) - lowest
    counts = list(TANH_SEGMENTS.values())
    count = look_up("tanh.count", counts, binade)
    first = look_up("tanh.first", [0, *itertools.accumulate(counts[:-1])], binade)
    position = (first << OFFSET_BITS) + (fraction.to(64) * count >> ARGUMENT_BITS - OFFSET_BITS)
    result = _compose(F32, x.negative, (exponent + 1).min(0), _quadratic("tanh", position))
    return result.unless(exponent > highest, x.bits & F32.sign | F32.one)


_FUNCTIONS: dict[str, Callable[[Float], Float]] = {
    "rcp": _reciprocal,
    "sqrt": _square_root,
    "rsqrt": _reciprocal_root,
    "ex2": _exp2,
    "lg2": _log2,
    "tanh": _tanh,
    "sin": lambda turns: _sine(turns, 0, turns.negative),
    "cos": lambda turns: _sine(turns, 1, turns.negative.like(0)),
}
