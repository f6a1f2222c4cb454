"""Arithmetic on integer significands, for every rounding that the host does not do by default.

Switching the host's rounding mode is slow, invisible to LLVM's optimiser, and would leak into
Python whenever a kernel stops early. So a result is computed exactly and rounded once, here.
"""

from __future__ import annotations

from dataclasses import dataclass

from .bits import Bits, outlined
from .formats import Float, Format

ROUNDINGS = ("rn", "rz", "rm", "rp")
ROUNDED = "|".join(ROUNDINGS)  # any of them, in a pattern


@dataclass(frozen=True, eq=False)
class Exact:
    """±significand · 2^exponent. The lowest bit may be sticky: set for any bits lost below it."""

    negative: Bits
    exponent: Bits
    significand: Bits

    @classmethod
    def from_float(cls, number: Float) -> Exact:
        """Convert a finite number, leaving room in the significand for a product."""
        format = number.format
        biased = (number.magnitude >> format.fraction_bits).to(32).max(1)
        significand = number.magnitude - ((biased - 1).to(format.width) << format.fraction_bits)
        exponent = biased.signed - (format.bias + format.fraction_bits)
        return cls(number.negative, exponent, significand.to(max(64, 2 * format.width)))

    @classmethod
    def from_integer(cls, integer: Bits) -> Exact:
        return cls(integer < 0, integer.constant(0, 32).signed, abs(integer).to(64))

    def __mul__(self, other: Exact) -> Exact:
        return Exact(
            self.negative ^ other.negative,
            self.exponent + other.exponent,
            self.significand * other.significand,
        )

    def plus(self, other: Exact, rounding: str) -> Exact:
        """Return the sum. The rounding mode only decides the sign of a zero."""
        # Two bits of headroom hold the carry and the sign. Bits are lost only when the exponents
        # are far apart, and then too few cancel for the sticky bit to rise to the rounding point.
        terms = self._normalised(2), other._normalised(2)
        exponent = terms[0].exponent.max(terms[1].exponent)
        left, right = (term.aligned_to(exponent) for term in terms)
        total = left + right
        if rounding == "rm":
            zero_is_negative = self.negative | other.negative
        else:
            zero_is_negative = self.negative & other.negative
        return Exact((total == 0).select(zero_is_negative, total < 0), exponent, abs(total))

    def rounded(self, format: Format, rounding: str) -> Float:
        exponent, significand = self.exponent, self.significand
        if excess := significand.width - 64:
            normal = self._normalised(0)
            exponent = normal.exponent + excess
            significand = _shift_sticky(normal.significand, exponent.like(excess)).to(64)
        return Float(_round(format, rounding, self.negative, exponent, significand), format)

    def _normalised(self, headroom: int) -> Exact:
        shift = self.significand.leading_zeros().to(32) - headroom
        # A zero gets an exponent below all others, so that nothing is ever aligned to it.
        exponent = (self.significand == 0).select(-(1 << 16), self.exponent - shift)
        return Exact(self.negative, exponent, self.significand << shift)

    def aligned_to(self, exponent: Bits) -> Bits:
        magnitude = _shift_sticky(self.significand, exponent - self.exponent)
        return self.negative.select(-magnitude, magnitude).signed


def rounds_outward(rounding: str, negative: Bits) -> Bits:
    """Return whether a directed rounding moves a number of this sign away from zero."""
    return {"rz": negative.like(0), "rm": negative, "rp": ~negative}[rounding]


def _shift_sticky(significand: Bits, count: Bits) -> Bits:
    kept = significand >> count
    return kept | (kept << count != significand).to(significand.width)


@outlined
def _round(
    format: Format, rounding: str, negative: Bits, exponent: Bits, significand: Bits
) -> Bits:
    zeros = significand.leading_zeros().to(32)
    normal = significand << zeros
    biased = exponent - zeros + (63 + format.bias)
    dropped = (1 - biased).max(0) + (63 - format.fraction_bits)
    kept = normal >> dropped
    rest = (dropped > 64).select(1, normal << 64 - dropped)  # in 2^-64 of the last place

    if rounding == "rn":
        increment = (rest | kept & 1) > 1 << 63  # an odd number breaks a tie upward
        limit = kept.like(format.infinity)
    else:
        outward = rounds_outward(rounding, negative)
        increment = outward & (rest != 0)
        limit = outward.to(64) + (format.infinity - 1)

    # The leading bit of `kept` adds one to the exponent field, and so does a carry out of it.
    field = (biased.max(1).min(1 << format.exponent_bits) - 1).unsigned.to(64)
    magnitude = ((field << format.fraction_bits) + kept + increment.to(64)).min(limit)
    magnitude = (significand == 0).select(0, magnitude).to(format.width)
    return magnitude | negative.to(format.width) << format.width - 1
