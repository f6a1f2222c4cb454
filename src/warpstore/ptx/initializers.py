"""Evaluation of variable initialisers to bytes."""

import math
import struct
from collections.abc import Callable, Iterator

from warpstore.ptx import tree
from warpstore.ptx.tokens import malformed


def image(variable: tree.Variable, address_of: Callable[[tree.Reference, int], int]) -> bytes:
    """Return a variable's initial bytes. Any bytes past the end of the result are zero.

    `address_of` resolves a reference, and also receives the reference's offset in the image.
    """
    if variable.initializer is None:
        return b""
    data = bytearray()
    size = variable.element_bytes
    extents = [*variable.shape, *[variable.vector] * (variable.vector > 1)]
    for index, value in _elements(variable.initializer, extents, variable.line):
        if isinstance(value, tree.Reference):
            first_byte, nbytes = part(value, variable)
            bits = (address_of(value, index * size) >> 8 * first_byte) % (1 << 8 * nbytes)
        else:
            bits = literal_bits(value, variable.type)
        data += bytes(index * size - len(data)) + bits.to_bytes(size, "little")
    return bytes(data)


def part(reference: tree.Reference, variable: tree.Variable) -> tuple[int, int]:
    """Return which bytes of an address a reference selects: the first, and their count."""
    if reference.mask:
        return (reference.mask.bit_length() - 1) // 8, 1
    return 0, variable.element_bytes


def references(value: tree.Initializer | None) -> Iterator[str]:
    """Yield the names of the symbols that an initialiser refers to."""
    if isinstance(value, tree.Reference):
        yield value.name
    elif isinstance(value, tuple):
        for item in value:
            yield from references(item)


def literal_bits(literal: tree.Integer | tree.Float, type_name: str) -> int:
    """Return the bit pattern of a literal, converted to the given PTX type."""
    width = tree.TYPE_BITS.get(type_name, 32)
    code = {"f32": "<f", "f64": "<d"}.get(type_name)
    if isinstance(literal, tree.Integer):
        return literal.value % (1 << width)
    if literal.width == width or code is None:
        return literal.bits % (1 << width)
    raw = literal.bits.to_bytes(literal.width // 8, "little")
    (number,) = struct.unpack("<f" if literal.width == 32 else "<d", raw)
    try:
        return int.from_bytes(struct.pack(code, number), "little")
    except OverflowError:
        return int.from_bytes(struct.pack(code, math.copysign(math.inf, number)), "little")


def _elements(
    value: tree.Initializer, extents: list[int | None], line: int
) -> Iterator[tuple[int, tree.Integer | tree.Float | tree.Reference]]:
    """Yield each scalar of a nested initialiser with its flat index."""
    if not isinstance(value, tuple) and not extents:
        yield 0, value
        return
    if not (isinstance(value, tuple) and extents) or len(value) > (extents[0] or len(value)):
        raise malformed(line, "the initialiser does not have the shape of its variable")
    stride = math.prod(extent or 1 for extent in extents[1:])
    for position, item in enumerate(value):
        for index, element in _elements(item, extents[1:], line):
            yield position * stride + index, element
