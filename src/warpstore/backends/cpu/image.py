"""The memory of a loaded kernel's variables and parameters."""

import ctypes
from collections.abc import Sequence

from warpstore.backends.cpu.memory import Bytes, Region
from warpstore.backends.cpu.program import Program
from warpstore.backends.cpu.runtime.state import Space

_SEGMENT_ALIGNMENT = 4096


class Image:
    """The global and constant segments. Global variables keep their values between launches."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._placements = [*program.parameters, *program.variables]
        self.variables, self.constants = self._segment(Space.GLOBAL), self._segment(Space.CONST)
        bases: dict[int, int] = {
            Space.GLOBAL: self.variables.address,
            Space.CONST: self.constants.address,
        }
        for each in program.variables:
            if each.initial and each.space in bases:
                _write(bases[each.space] + each.offset, bytes.fromhex(each.initial))
        for space, offset, target, first_byte, nbytes in program.relocations:
            address = (self.variables.address + target) % 2**64
            if space in bases:
                _write(bases[space] + offset, address.to_bytes(8, "little")[first_byte:][:nbytes])

    def regions(self, space: Space) -> list[Region]:
        """Return the variables of a state space, with their addresses in that space."""
        base = self.variables.address if space == Space.GLOBAL else 0
        return [
            Region(base + each.offset, each.nbytes, self, name=each.name)
            for each in self._placements
            if each.space == space
        ]

    def find(self, name: str) -> Region | None:
        """Return a global or constant variable, with its host address, or None."""
        for each in self._program.variables:
            if each.name == name and each.space in (Space.GLOBAL, Space.CONST):
                is_global = each.space == Space.GLOBAL
                base = (self.variables if is_global else self.constants).address
                return Region(base + each.offset, each.nbytes, self, is_global, name=name)
        return None

    def set_parameters(self, values: Sequence[bytes]) -> None:
        wanted = [each.nbytes for each in self._program.parameters]
        if (given := [len(value) for value in values]) != wanted:
            raise ValueError(f"the kernel takes parameters of {wanted} bytes, and got {given}")
        for placement, value in zip(self._program.parameters, values, strict=True):
            _write(self.constants.address + placement.offset, value)

    def _segment(self, space: Space) -> Bytes:
        ends = (each.offset + each.nbytes for each in self._placements if each.space == space)
        return Bytes(max(ends, default=0), _SEGMENT_ALIGNMENT)


def _write(address: int, data: bytes) -> None:
    ctypes.memmove(address, bytes(data), len(data))
