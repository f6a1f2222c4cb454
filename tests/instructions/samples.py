"""The operands that instructions are tried on: every combination of edge values, then random ones.

The recorded answers depend on every bit of this, so the randomness comes from SHAKE and not from a
generator that NumPy may change.
"""

import functools
import hashlib
import itertools
from typing import NamedTuple

import numpy as np

from warpstore.backends.cpu.operations import width

BLOCK = 128
RANDOM_CASES = 2048
# By number of operands. Lists of edges start with the most telling, so that they can be cut short.
EDGES_EACH = {0: None, 1: None, 2: 32, 3: 11, 4: 6}
FLOATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}


class Cases(NamedTuple):
    operands: np.ndarray  # uint64 [operand, case]
    edges: int  # how many of the cases, from the first, are edge cases


def integer_edges(bits):
    top = 1 << bits - 1
    noise = 0x9E3779B97F4A7C15 >> 64 - bits
    first = [0, 1, -1, top, 31, noise, 32, top - 1, 8, 2, 257, -2, 3, 7, 15, 16, 33, 63, 64, 65]
    more = [top + 1, ~noise, 127, 128, 255, 256, -128, -129, 0x7FFF, 0x8000, 0x7FFFFF, 0x800000]
    # Where a conversion to each float format has a tie or overflows.
    ties = [(1 << digits) + odd for digits in (8, 11, 24, 53) for odd in (1, 3)]
    limits = [65504, 65519, 65520, 65535, 65536, 2**31 - 1, 2**31, 2**32 - 1, 2**32]
    values = first + more + [sign * each for each in ties + limits for sign in (1, -1)]
    return list(dict.fromkeys(each % (1 << bits) for each in values))


def float_edges(exponent_bits, fraction_bits):
    bias = (1 << exponent_bits - 1) - 1
    normal, sign = 1 << fraction_bits, 1 << exponent_bits + fraction_bits
    infinity, one, half = sign - normal, bias * normal, normal // 2

    def power(exponent):
        return min(max(bias + exponent, 0) * normal, infinity)

    values = [0, sign, one + 1, sign | one, infinity, infinity | half | 5, 1, normal, one - 1]
    values += [sign | infinity - 1, sign | infinity | 3, one, sign | infinity, infinity - 1]
    values += [sign | 1, normal - 1, normal + 1, sign | normal, sign | half, one - 2, sign - 1]
    values += [power(-1), power(1), power(1) | half, sign | one | half, sign | one + 1]
    values += [power(-fraction_bits - 1), sign | power(-fraction_bits - 2), power(fraction_bits)]
    values += [power(bias), power(bias - 1), one | normal // 3]
    # Around the limits of every integer type and every narrower float format.
    exponents = [7, 8, 15, 16, 31, 32, 63, 64, 128, -1, -6, -10, -14, -17, -25, -126, -134, -150]
    near = [power(exponent) + step for exponent in exponents for step in (-1, 0, 1)]
    for digits in (2, 3, 7, 10, 23):
        tie = half >> digits
        near += [one + tie, one + 3 * tie, power(16) - tie, power(128) - tie, power(-126) - tie]
        near += [power(-126) - 2 * tie, power(-126) - 3 * tie, power(-14) - 2 * tie]
    near += [power(1) | half >> 1, one | half, power(8) | 3 * half >> 1, infinity + 1]
    values += [each | negative for each in near if each > 0 for negative in (0, sign)]
    return list(dict.fromkeys(values))


def edges(type_name):
    if type_name.endswith("x2"):
        bits = width(type_name) // 2
        scalar = type_name.removesuffix("x2")
        low = edges(scalar) if bits == 16 else list(range(256))
        return [each | low[(index + 3) % len(low)] << bits for index, each in enumerate(low)]
    if type_name in FLOATS:
        return float_edges(*FLOATS[type_name])
    return [0, 1] if width(type_name) == 1 else integer_edges(width(type_name))


def noise(seed, rows):
    stream = hashlib.shake_128(seed.encode()).digest(8 * rows * RANDOM_CASES)
    return np.frombuffer(stream, "<u8").reshape(rows, RANDOM_CASES)


def random_integers(bits, seed):
    raw, shift, kind = noise(seed, 3)
    short = raw >> 64 - bits >> shift % bits
    kinds = [raw, raw, short, -short, raw % 70]
    return np.choose((kind % len(kinds)).astype(int), kinds) & (1 << bits) - 1


def random_floats(exponent_bits, fraction_bits, seed):
    """Exponents cluster and fractions end in runs, which makes ties, carries and underflow."""
    raw, spread, run, exponent_kind, fraction_kind = noise(seed, 5)
    bias = (1 << exponent_bits - 1) - 1
    exponents = [spread, spread % 3, 2 * bias - spread % 3, bias + spread % 66]
    exponents += [bias - spread % 27, *[bias - 3 + spread % 7] * 3]
    exponent = np.choose((exponent_kind % len(exponents)).astype(int), exponents)
    tail = (1 << run % (fraction_bits + 1)) - 1
    fraction = np.choose((fraction_kind % 4).astype(int), [raw, raw, raw & ~tail, raw | tail])
    return (
        raw >> 63 << exponent_bits + fraction_bits
        | exponent % (1 << exponent_bits) << fraction_bits
        | fraction % (1 << fraction_bits)
    )


def random_values(type_name, seed):
    scalar = type_name.removesuffix("x2")
    if scalar != type_name and width(type_name) == 32:
        return random_values(scalar, seed) | random_values(scalar, f"{seed} upper") << 16
    if type_name in FLOATS:
        return random_floats(*FLOATS[type_name], seed)
    return random_integers(width(type_name), seed)


def cancel_products(operands, type_name):
    """Make some addends minus the rounded product, so that only a fused result is right."""
    unsigned, real = (f"{kind}{width(type_name) // 8}" for kind in "uf")
    a, b = operands[:2, ::8].astype(unsigned).view(real)
    with np.errstate(all="ignore"):
        product = a * b
    operands[2, ::8] = np.where(np.isfinite(product), -product, 0).view(unsigned)


@functools.cache
def cases(types):
    """Whole blocks of cases for operands of these types."""
    each = EDGES_EACH[sum(width(name) > 1 for name in types)]
    edge = np.array(list(itertools.product(*(edges(name)[:each] for name in types))), np.uint64).T
    if len(types) == 1 and width(types[0]) == 16:
        # Every value there is, shuffled so that any prefix is a fair sample.
        rest = np.arange(1 << 16, dtype=np.uint64)[None] * 40503 % (1 << 16)
    else:
        rest = np.array([random_values(name, f"{name} {at}") for at, name in enumerate(types)])
    if types in [(name,) * 3 for name in ("f16", "f32", "f64")]:
        cancel_products(rest, types[0])
    padding = -edge.shape[1] % BLOCK
    return Cases(np.hstack([edge, rest, rest[:, :padding]]), edge.shape[1])
