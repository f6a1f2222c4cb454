"""Multiplies matrices as an H100's tensor cores do, bit for bit.

A, B and C are row-major in the launch's scratch memory, an element to 32 bits, and D replaces C.
Products are exact. Each group of them is aligned with its addend to their largest exponent, every
term is truncated there, and the terms are summed exactly. The sum is truncated to f32, or rounded
to the nearest f16.

A vector holds eight columns of two rows, since the narrowest matrix has eight columns.
"""

from __future__ import annotations

from enum import IntEnum

from warpstore.backends.cpu.runtime.primitives import (
    LANE_BYTES,
    LANES,
    Lanes,
    any_lane,
    count_ones,
    leading_zeros,
    load32,
    load_halves,
    load_lanes,
    outlined,
    splat,
    splat_halves,
    store_halves,
    store_lanes,
)
from warpstore.backends.cpu.runtime.records import Record

# Offsets in the scratch memory. An operand's exponents lie `_EXPONENTS` after it.
A, _TWO_ROWS, B, C = 0, 4 << 10, 8 << 10, 40 << 10
_EXPONENTS = 56 << 10
SCRATCH_BYTES = _EXPONENTS + C

_VECTOR_BYTES = LANES * LANE_BYTES
_COLUMNS = LANES // 2
# The fraction bits of A's significands, of B's, and so of a product.
_A_POINT, _B_POINT, POINT = 15, 10, 25
# The exponents that stand for zero, and for an infinity or NaN. NaN has a significand of zero.
_ZERO, _SPECIAL = -(1 << 12), 1 << 14
_LEAST_EXPONENT = -133


class Arithmetic(IntEnum):
    FLOAT = 0
    WRAPPING = 1
    SATURATING = 2
    # An element is 32 bits, and the ones of the result are counted.
    AND = 3
    XOR = 4


class Format(Record):
    """An element type. An integer has only `sign`, its sign bit, which is zero if unsigned."""

    sign: int
    exponent_bits: int
    fraction_bits: int
    ignored_bits: int
    has_infinity: int


class Product(Record):
    m: int
    n: int
    k: int
    arithmetic: int
    a: Format
    b: Format
    c: Format
    # How many products are summed at once, and how many fraction bits their terms keep.
    group: int
    precision: int
    negates: int


@outlined
def multiply(scratch: int, product: Product) -> None:
    if product.arithmetic == Arithmetic.FLOAT:
        _unpack(scratch + A, product.m * product.k, product.a, _A_POINT, product.negates)
        _unpack(scratch + B, product.k * product.n, product.b, _B_POINT, 0)
    row_bytes = product.n * LANE_BYTES
    a = scratch + _TWO_ROWS
    for pair in range(product.m // 2):
        rows = scratch + A + 2 * pair * product.k * LANE_BYTES
        _spread(a, rows, product.k)
        _spread(a + _EXPONENTS, rows + _EXPONENTS, product.k)
        for strip in range(product.n // _COLUMNS):
            b = scratch + B + strip * _COLUMNS * LANE_BYTES
            c = scratch + C + 2 * pair * row_bytes + strip * _COLUMNS * LANE_BYTES
            total = load_halves(c, c + row_bytes)
            if product.arithmetic == Arithmetic.FLOAT:
                for index in range(product.k // product.group):
                    k = index * product.group
                    total = _add_floats(product, a + k * _VECTOR_BYTES, b + k * row_bytes, total)
            else:
                total = _add_integers(product, a, b, total)
            store_halves(c, c + row_bytes, total)


def _spread(target: int, rows: int, length: int) -> None:
    """Store a vector for each column of two rows of A, which every strip of B then uses."""
    for k in range(length):
        low = load32(rows + k * LANE_BYTES)
        high = load32(rows + (length + k) * LANE_BYTES)
        store_lanes(target + k * _VECTOR_BYTES, splat_halves(low, high))


def _of_a(a: int, k: int) -> Lanes:
    return load_lanes(a + k * _VECTOR_BYTES)


def _of_b(product: Product, b: int, k: int) -> Lanes:
    row = b + k * product.n * LANE_BYTES
    return load_halves(row, row)


def _add_integers(product: Product, a: int, b: int, addend: Lanes) -> Lanes:
    total = splat(0)
    for k in range(product.k):
        x = _of_a(a, k)
        y = _of_b(product, b, k)
        if product.arithmetic == Arithmetic.AND:
            total += count_ones(x & y)
        elif product.arithmetic == Arithmetic.XOR:
            total += count_ones(x ^ y)
        else:
            total += (x - 2 * (x & product.a.sign)) * (y - 2 * (y & product.b.sign))
    if product.arithmetic == Arithmetic.SATURATING:
        return 0x7FFFFFFF ^ (addend < 0) if _overflows(total, addend) else total + addend
    return total + addend


def _overflows(x: Lanes, y: Lanes) -> Lanes:
    return (x ^ x + y) & (y ^ x + y) < 0


def _unpack(matrix: int, count: int, format: Format, point: int, negates: int) -> None:
    """Replace each float by its signed significand, and store its exponent apart."""
    for index in range(count // LANES):
        at = matrix + index * _VECTOR_BYTES
        raw = load_lanes(at) ^ format.sign * negates
        store_lanes(at, _significand(raw, format, point))
        store_lanes(at + _EXPONENTS, _exponent(raw, format))


def _magnitude(raw: Lanes, format: Format) -> Lanes:
    return (raw & format.sign - 1) >> format.ignored_bits


def _infinity(format: Format) -> int:
    return (1 << format.exponent_bits) - 1 << format.fraction_bits


def _bias(format: Format) -> int:
    return (1 << format.exponent_bits - 1) - 1


def _is_nan(raw: Lanes, format: Format) -> Lanes:
    return _magnitude(raw, format) > (_infinity(format) if format.has_infinity else format.sign - 2)


def _significand(raw: Lanes, format: Format, point: int) -> Lanes:
    magnitude = _magnitude(raw, format)
    one = 1 << format.fraction_bits
    value = (magnitude & one - 1 | (magnitude >= one) & one) << point - format.fraction_bits
    return (-value if raw & format.sign else value) & ~_is_nan(raw, format)


def _exponent(raw: Lanes, format: Format) -> Lanes:
    magnitude = _magnitude(raw, format)
    least_special = _infinity(format) if format.has_infinity else format.sign - 1
    finite = max(magnitude >> format.fraction_bits, 1) - _bias(format) if magnitude else _ZERO
    return _SPECIAL if magnitude >= least_special else finite


def _add_floats(product: Product, a: int, b: int, addend: Lanes) -> Lanes:
    top = max(_exponent(addend, product.c), _LEAST_EXPONENT)
    for k in range(product.group):
        top = max(top, _exponent_sum(product, a, b, k))
    # The exponent of a term's lowest bit, if it had POINT fraction bits.
    scale = top + POINT - product.precision
    total = splat(0)
    for k in range(product.group):
        exponent = _exponent_sum(product, a, b, k)
        term = _of_a(a, k) * _of_b(product, b, k)
        total += _truncate(term, scale - exponent)
    last = _truncate(_significand(addend, product.c, POINT), scale - _exponent(addend, product.c))
    # The sum may need 33 bits, but its magnitude fits in 32.
    is_negative = (total + last < 0) ^ _overflows(total, last)
    result = _pack(product, (total + last ^ is_negative) - is_negative, top - product.precision)
    result |= is_negative & product.c.sign & (result != 0)
    is_special = top > _SPECIAL // 2
    if any_lane(is_special):
        return _special(product, a, b, addend) if is_special else result
    return result


def _exponent_sum(product: Product, a: int, b: int, k: int) -> Lanes:
    return _of_a(a + _EXPONENTS, k) + _of_b(product, b + _EXPONENTS, k)


def _truncate(term: Lanes, shift: Lanes) -> Lanes:
    """Shift right, towards zero."""
    is_negative = term < 0
    return ((term ^ is_negative) - is_negative >> min(shift, 31) ^ is_negative) - is_negative


def _pack(product: Product, magnitude: Lanes, exponent: Lanes) -> Lanes:
    """Return `magnitude * 2**exponent` in the format of C."""
    format = product.c
    zeros = leading_zeros(magnitude | 1)
    normal = magnitude << zeros
    biased = exponent + 31 - zeros + _bias(format)
    # Shifted by this, it has one bit more than the result.
    shift = 30 - format.fraction_bits + max(1 - biased, 0)
    longer = normal >> min(shift, 31) & (shift < 32)
    kept = longer >> 1
    if format.exponent_bits < 8:
        kept += longer & (kept | (longer << min(shift, 31) != normal)) & 1
    else:
        kept &= -1 << max(format.fraction_bits - product.precision, 0)
    overflows = biased >= (1 << format.exponent_bits) - 1
    finite = (max(biased - 1, 0) << format.fraction_bits) + kept
    return (_infinity(format) if overflows else finite) & (magnitude != 0)


def _special(product: Product, a: int, b: int, addend: Lanes) -> Lanes:
    """Return the sums that have an infinite or NaN term. A NaN counts as both infinities."""
    term = _significand(addend, product.c, POINT)
    is_special = _exponent(addend, product.c) > _SPECIAL // 2
    positive = is_special & (term >= 0)
    negative = is_special & (term <= 0)
    for k in range(product.group):
        term = _of_a(a, k) * _of_b(product, b, k)
        is_special = _exponent_sum(product, a, b, k) > _SPECIAL // 2
        positive |= is_special & (term >= 0)
        negative |= is_special & (term <= 0)
    infinity = _infinity(product.c) | negative & product.c.sign
    return product.c.sign - 1 if positive & negative else infinity
