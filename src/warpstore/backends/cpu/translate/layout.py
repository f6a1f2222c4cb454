"""Assigns offsets to variables in their state spaces, and computes their initial bytes."""

from collections.abc import Callable
from typing import NamedTuple

from warpstore.backends.cpu.program import MAX_SHARED_BYTES, Placement, Relocation
from warpstore.backends.cpu.runtime.state import WINDOW_SHIFT, Space
from warpstore.ptx import initializers, tree
from warpstore.ptx.tokens import malformed

SPACES = {"global": Space.GLOBAL, "shared": Space.SHARED, "const": Space.CONST}

MAX_ALIGNMENT = 4096
# A red zone around every variable, so that an overrun does not land in the next one.
_RED_ZONE = 256
# On a GPU, shared variables start here and lie back to back. Kernels that swizzle tiles of whole
# KiB rely on the alignment that this gives them.
_KIB = 1024
_LIMITS = {Space.GLOBAL: 1 << 40, Space.SHARED: MAX_SHARED_BYTES, Space.CONST: 96 << 10}


class Symbol(NamedTuple):
    """A variable in memory, or a function, whose offset is its number."""

    space: Space
    offset: int
    nbytes: int = 0


def align_up(value: int, alignment: int) -> int:
    return value + -value % alignment


class Layout:
    def __init__(self, resolve: Callable[[str, int], Symbol]) -> None:
        self.placements: list[Placement] = []
        self.relocations: list[Relocation] = []
        self._resolve = resolve
        self._ends = dict.fromkeys(_LIMITS, 0) | {Space.SHARED: _KIB - _RED_ZONE}
        self._used = dict.fromkeys(_LIMITS, 0)
        self._uninitialized: list[tuple[int, tree.Variable]] = []

    def place(self, variable: tree.Variable, space: Space) -> Symbol:
        self._used[space] += variable.nbytes
        if self._used[space] > _LIMITS[space]:
            problem = f"{variable.name} takes {variable.space} memory past {_LIMITS[space]} bytes"
            raise malformed(variable.line, problem)
        if variable.alignment > MAX_ALIGNMENT:
            raise malformed(variable.line, f"the largest alignment is {MAX_ALIGNMENT}")
        least = _KIB if space == Space.SHARED and variable.nbytes % _KIB == 0 else 16
        offset = align_up(self._ends[space] + _RED_ZONE, max(variable.alignment, least))
        self._ends[space] = offset + variable.nbytes
        if variable.initializer is not None:
            self._uninitialized.append((len(self.placements), variable))
        self.placements.append(Placement(variable.name, space, offset, variable.nbytes))
        return Symbol(space, offset, variable.nbytes)

    def dynamic_shared_offset(self) -> int:
        return align_up(self._ends[Space.SHARED] + _RED_ZONE, _KIB)

    def initialize(self) -> None:
        """Evaluate the initialisers, which may bring in more variables and functions."""
        while self._uninitialized:
            index, variable = self._uninitialized.pop()
            placement = self.placements[index]
            self.placements[index] = placement._replace(initial=self._image(variable, placement))

    def _image(self, variable: tree.Variable, within: Placement) -> str:
        def address_of(reference: tree.Reference, offset: int) -> int:
            target = self._resolve(reference.name, variable.line)
            address = target.offset + reference.offset
            if target.space == Space.GLOBAL:
                at, part = within.offset + offset, initializers.part(reference, variable)
                self.relocations.append(Relocation(within.space, at, address, *part))
            elif reference.generic or target.space == Space.CODE:
                address += target.space << WINDOW_SHIFT
            return address

        return initializers.image(variable, address_of).hex()
