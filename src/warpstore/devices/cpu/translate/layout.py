"""Places variables in their spaces, and works out their initial bytes."""

import math
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warpstore.devices.cpu.program import MAX_SHARED_BYTES, Placement, Relocation
from warpstore.devices.cpu.runtime.state import WINDOW_SHIFT, Space
from warpstore.ptx import tree
from warpstore.ptx.tokens import malformed

SPACES = {"global": Space.GLOBAL, "shared": Space.SHARED, "const": Space.CONST}

MAX_ALIGNMENT = 4096
# Unowned bytes around every variable, so that running off one does not land in the next.
_GAP = 256
_LIMITS = {Space.GLOBAL: 1 << 40, Space.SHARED: MAX_SHARED_BYTES, Space.CONST: 96 << 10}


class Symbol(NamedTuple):
    """A variable in memory, or a function, whose offset is its number."""

    space: Space
    offset: int
    nbytes: int = 0


def align_up(value: int, alignment: int) -> int:
    return value + -value % alignment


def literal_bits(literal: tree.Integer | tree.Float, type_name: str) -> int:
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


class Layout:
    def __init__(self, resolve: Callable[[str, int], Symbol]) -> None:
        self.placements: list[Placement] = []
        self.relocations: list[Relocation] = []
        self._resolve = resolve
        self._ends = dict.fromkeys(_LIMITS, 0)
        self._used = dict.fromkeys(_LIMITS, 0)
        self._uninitialized: list[tuple[int, tree.Variable]] = []

    def place(self, variable: tree.Variable, space: Space) -> Symbol:
        self._used[space] += variable.nbytes
        if self._used[space] > _LIMITS[space]:
            problem = f"{variable.name} takes {variable.space} memory past {_LIMITS[space]} bytes"
            raise malformed(variable.line, problem)
        if variable.alignment > MAX_ALIGNMENT:
            raise malformed(variable.line, f"the largest alignment is {MAX_ALIGNMENT}")
        offset = align_up(self._ends[space] + _GAP, max(variable.alignment, 16))
        self._ends[space] = offset + variable.nbytes
        if variable.initializer is not None:
            self._uninitialized.append((len(self.placements), variable))
        self.placements.append(Placement(variable.name, space, offset, variable.nbytes))
        return Symbol(space, offset, variable.nbytes)

    def dynamic_shared_offset(self) -> int:
        return align_up(self._ends[Space.SHARED] + _GAP, 1024)

    def initialize(self) -> None:
        """Evaluate the initialisers, which may bring in more variables and functions."""
        while self._uninitialized:
            index, variable = self._uninitialized.pop()
            placement = self.placements[index]
            self.placements[index] = placement._replace(initial=self._image(variable, placement))

    def _image(self, variable: tree.Variable, placement: Placement) -> str:
        assert variable.initializer is not None
        image = bytearray()
        size = variable.element_bytes
        extents = [*variable.shape, *[variable.vector] * (variable.vector > 1)]
        for index, value in _elements(variable.initializer, extents, variable.line):
            if isinstance(value, tree.Reference):
                bits = self._address(value, variable, placement, index * size)
            else:
                bits = literal_bits(value, variable.type)
            image += bytes(index * size - len(image)) + bits.to_bytes(size, "little")
        return image.hex()

    def _address(
        self, reference: tree.Reference, variable: tree.Variable, within: Placement, offset: int
    ) -> int:
        target = self._resolve(reference.name, variable.line)
        address = target.offset + reference.offset
        first_byte = max((reference.mask or 0).bit_length() - 1, 0) // 8
        nbytes = 1 if reference.mask else variable.element_bytes
        if target.space == Space.GLOBAL:
            at = within.offset + offset
            self.relocations.append(Relocation(within.space, at, address, first_byte, nbytes))
        elif reference.generic or target.space == Space.CODE:
            address += target.space << WINDOW_SHIFT
        return (address >> 8 * first_byte) % (1 << 8 * nbytes)


def _elements(
    value: tree.Initializer, extents: list[int | None], line: int
) -> Iterator[tuple[int, tree.Integer | tree.Float | tree.Reference]]:
    """Each value with its flat index."""
    if not isinstance(value, tuple) and not extents:
        yield 0, value
        return
    if not (isinstance(value, tuple) and extents) or len(value) > (extents[0] or len(value)):
        raise malformed(line, "the initialiser does not have the shape of its variable")
    stride = math.prod(extent or 1 for extent in extents[1:])
    for position, item in enumerate(value):
        for index, element in _elements(item, extents[1:], line):
            yield position * stride + index, element
