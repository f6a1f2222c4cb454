"""Finds which threads of a block can run each instruction, from the tests of their indices."""

import math
from functools import cached_property

import numpy as np

from warpstore.backends.protocol import Dim3
from warpstore.checker.analysis.formulas import Formulas, Grid, Ints
from warpstore.checker.analysis.program import Program


class Threads:
    """The threads of a block. A set of them is a bit mask."""

    def __init__(self, program: Program, shape: Dim3, grid: Grid | None = None) -> None:
        self._flow, self.formulas = program.flow, Formulas(program, shape, grid)
        self.size = math.prod(shape)
        self.everyone = (1 << self.size) - 1

    def running(self, node: int) -> int:
        """Return the threads that may reach an instruction and run it."""
        return self._reaching[node] & self.outcomes(node)[1]

    def outcomes(self, node: int) -> tuple[int, int]:
        """Return the threads that may skip an instruction, and those that may run it."""
        if not (guard := self._flow.code[node].guard):
            return 0, -1
        in_entry = self._flow.owners[node].kind == "entry"
        return self.formulas.outcomes(guard) if in_entry else (-1, -1)

    def taking(self, node: int, edge: int) -> int:
        """Return the threads that may take an edge. A predicated branch's edge 0 falls through."""
        return self._branches[node][edge > 0] if node in self._branches else -1

    @cached_property
    def _branches(self) -> dict[int, tuple[int, int]]:
        return {
            node: self.outcomes(node)
            for node, each in enumerate(self._flow.code)
            if each.guard and each.opcode in ("bra", "ret", "exit")
        }

    @cached_property
    def _reaching(self) -> list[int]:
        return self._flow.propagate(self.everyone, self.taking)


def ranks_of(threads: int) -> Ints:
    bits = np.frombuffer(threads.to_bytes(128, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(bits, bitorder="little"))
