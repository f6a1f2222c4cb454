"""Which element of a matrix is in which register of which lane, and the element types.

A layout lists what each bit of an element's number in its lane selects, lowest first, and after the
bar what each bit of the lane's number does. "k1" is bit 1 of the coordinate along K. A shape drops
the bits that it is too small for.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llvmlite import ir

from warpstore.backends.cpu.runtime.matrices import Fragment
from warpstore.backends.cpu.runtime.state import WARP_SIZE
from warpstore.backends.cpu.runtime.tensor_core import Arithmetic, Format, Product
from warpstore.backends.cpu.translate.matrix_forms import ELEMENT_BITS, MatrixForm
from warpstore.backends.cpu.translate.unit import Unit

AXES = {"a": ("m", "k"), "b": ("k", "n"), "c": ("m", "n"), "d": ("m", "n")}

# By the bits of an element. Single bits count as words of 32.
_A = {
    **dict.fromkeys([64, 32], "m3 k2 k3 | k0 k1 m0 m1 m2"),
    16: "k0 m3 k3 m4 | k1 k2 m0 m1 m2",
    8: "k0 k1 m3 k4 m4 | k2 k3 m0 m1 m2",
    4: "k0 k1 k2 m3 k5 | k3 k4 m0 m1 m2",
}
_B = {
    **dict.fromkeys([64, 32], "k2 k3 n3 | k0 k1 n0 n1 n2"),
    16: "k0 k3 n3 | k1 k2 n0 n1 n2",
    8: "k0 k1 k4 n3 | k2 k3 n0 n1 n2",
    4: "k0 k1 k2 k5 | k3 k4 n0 n1 n2",
}
_C = "n0 m3 n3 n4 n5 n6 n7 m4 | n1 n2 m0 m1 m2"
_TRANSPOSED = str.maketrans("mnab", "nmba")

# `mma.m8n8k4` on f16 is four products, which are here the blocks on the diagonal of one larger.
_QUAD_PAIRS = {
    ("a", "row"): "k0 k1 | m0 m1 m3 m4 m2",
    ("a", "col"): "m0 m1 | k0 k1 m3 m4 m2",
    ("b", "row"): "n0 n1 | k0 k1 n3 n4 n2",
    ("b", "col"): "k0 k1 | n0 n1 n3 n4 n2",
    ("c", "f16"): "n0 n1 n2 | m0 m1 m3+n3 m4+n4 m2",
    ("c", "f32"): "n0 m1 n2 | m0 n1 m3+n3 m4+n4 m2",
}

# The exponent bits, the fraction bits, and the bits below those that are ignored.
_FLOATS = {
    **{"e4m3": (4, 3, 0), "e5m2": (5, 2, 0), "f16": (5, 10, 0)},
    **{"bf16": (8, 7, 0), "tf32": (8, 10, 13), "f32": (8, 23, 0)},
}
_ARITHMETIC = {"satfinite": Arithmetic.SATURATING, "and": Arithmetic.AND, "xor": Arithmetic.XOR}


class Shape(NamedTuple):
    """What one warp multiplies."""

    m: int
    n: int
    k: int

    @classmethod
    def of(cls, form: MatrixForm) -> "Shape":
        if has_quad_pairs(form):
            return cls(4 * form.m, 4 * form.n, form.k)
        k = form.k // 32 if form.type_of("a") == "b1" else form.k
        return cls(16 if form.opcode == "wgmma" else form.m, form.n, k)

    def row_major(self, matrix: str) -> dict[str, int]:
        rows, columns = AXES[matrix]
        return {rows: getattr(self, columns), columns: 1}


class Layout(NamedTuple):
    text: str
    bits: int  # of an element
    count: int  # type: ignore[assignment]  # the elements of a lane

    @property
    def registers(self) -> int:
        return self.count * self.bits // max(self.bits, 32)

    def offsets(self, strides: Mapping[str, int]) -> tuple[list[int], list[int]]:
        """Return what each element of a lane adds to an index in the matrix, and each lane."""
        elements, lanes = (
            [sum(strides[axis[0]] << int(axis[1]) for axis in bit.split("+")) for bit in part]
            for part in map(str.split, self.text.split("|"))
        )
        return _sums(tuple(elements))[: self.count], _sums(tuple(lanes))


@functools.cache
def _sums(steps: tuple[int, ...]) -> list[int]:
    sums = [0]
    for step in steps:
        sums += [each + step for each in sums]
    return sums


def has_quad_pairs(form: MatrixForm) -> bool:
    return form.k == 4 and form.type_of("a") == "f16"


def element_bits(type_name: str) -> int:
    return 32 if type_name == "b1" else ELEMENT_BITS[type_name]


def layout_of(form: MatrixForm, matrix: str) -> Layout:
    type_name, shape = form.type_of(matrix), Shape.of(form)
    bits, kind = element_bits(type_name), "c" if matrix == "d" else matrix
    if has_quad_pairs(form):
        key = type_name if kind == "c" else form.layouts["ab".index(kind)]
        return Layout(_QUAD_PAIRS[kind, key], bits, 8 if kind == "c" else 4)
    layouts = {"a": _A.get(bits, ""), "b": _B.get(bits, ""), "c": _C}
    text = layouts[kind]
    if (form.m, form.n) == (8, 32):
        text = layouts[kind.translate(_TRANSPOSED)].translate(_TRANSPOSED)
    kept = (e for e in text.split() if e == "|" or 1 << int(e[1]) < getattr(shape, e[0]))
    count = math.prod(getattr(shape, axis) for axis in AXES[matrix]) // WARP_SIZE
    return Layout(" ".join(kept), bits, count)


def fragment_table(
    unit: Unit, layout: Layout, strides: Mapping[str, int], cell_bits: int, places: Sequence[int]
) -> ir.Value:
    """Return a `Fragment`. `places` are the offsets of the registers in a frame."""
    elements, lanes = layout.offsets(strides)
    each_register = layout.count // layout.registers
    positions = [8 * at + e * layout.bits for at in places for e in range(each_register)]
    return unit.record(
        Fragment,
        bits=layout.bits,
        cell_bits=cell_bits,
        count=layout.count,
        positions=unit.table(positions[: layout.count]),
        elements=unit.table(elements),
        lanes=unit.table(lanes),
    )


def product_table(
    unit: Unit, form: MatrixForm, group: int, precision: int, negates: bool = False
) -> ir.Value:
    """Return the `Product` of a form whose C and D have one type."""
    is_float = form.type_of("a") in _FLOATS
    default = Arithmetic.FLOAT if is_float else Arithmetic.WRAPPING
    return unit.record(
        Product,
        **Shape.of(form)._asdict(),
        **{matrix: _format_table(unit, form.type_of(matrix)) for matrix in "abc"},
        arithmetic=next((_ARITHMETIC[e] for e in form.flags if e in _ARITHMETIC), default),
        group=group,
        precision=precision,
        negates=negates,
    )


def _format_table(unit: Unit, type_name: str) -> ir.Value:
    exponent_bits, fraction_bits, ignored_bits = _FLOATS.get(type_name, (0, 0, 0))
    return unit.record(
        Format,
        sign=(type_name[0] != "u") << ELEMENT_BITS[type_name] - 1,
        exponent_bits=exponent_bits,
        fraction_bits=fraction_bits,
        ignored_bits=ignored_bits,
        has_infinity=type_name != "e4m3",
    )
