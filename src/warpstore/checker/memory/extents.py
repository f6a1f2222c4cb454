"""Computes from a launch's shape which bytes an access can touch, so that it needs no guard."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from warpstore.backends.protocol import Dim3
from warpstore.checker.analysis.formulas import Formula, Formulas, Grid, Ints, Unknown
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Shape
from warpstore.checker.memory.accesses import Access

# By a pointer's place among the parameters, the first and the end offset that are accessed from it.
Extents = dict[tuple[int, int], tuple[int, int]]


class Block:
    """The threads of a block. A set of them is a bit mask."""

    def __init__(self, program: Program, shape: Dim3, grid: Grid | None = None) -> None:
        self._flow, self._formulas = program.flow, Formulas(program, shape, grid)
        self.size = math.prod(shape)
        self.everyone = (1 << self.size) - 1

    def address(self, access: Access) -> Formula:
        """Return each thread's address. Raise Unknown if it cannot be computed."""
        return self._formulas.address(access.node, access.address)

    def offsets(self, access: Access, threads: int | None = None) -> Ints:
        """Return the offsets that some threads access: by default, all that may make the access."""
        if threads is None:
            threads = self._reaching[access.node] & self.outcomes(access.node)[1]
        bits = np.frombuffer(threads.to_bytes(128, "little"), np.uint8)
        ranks = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        return self.address(access).offsets[ranks[ranks % 32 < access.site.lanes]]

    def outcomes(self, node: int) -> tuple[int, int]:
        """Return the threads that may skip an instruction, and those that may run it."""
        if not (guard := self._flow.code[node].guard):
            return 0, -1
        in_entry = self._flow.owners[node].kind == "entry"
        return self._formulas.outcomes(guard) if in_entry else (-1, -1)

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


def stays_in_variable(block: Block, access: Access, nbytes: int) -> bool:
    """Return whether an access is proven to stay in its one shared variable, of `nbytes`."""
    if access.site.shape is not Shape.FIXED:
        return False
    try:
        if (block.address(access).base,) != access.variables:
            return False
        offsets = block.offsets(access)
    except Unknown:
        return False
    return bool(((offsets >= 0) & (offsets <= nbytes - access.site.nbytes)).all())


def global_extents(
    program: Program, accesses: Sequence[Access], shape: Dim3, grid: Grid
) -> Extents | None:
    """Return the extents of global accesses, or None if one of their addresses is unknown.

    The first and last blocks are evaluated separately, since tests such as `0 < i` and `i < n` take
    effect there.
    """
    found: dict[tuple[int, int], list[int]] = {}
    try:
        for part in itertools.product(*map(_first_middle_and_last, grid.indices)):
            block = Block(program, shape, grid._replace(part=part))
            for access in accesses:
                root = block.address(access).base
                is_known = access.site.shape is Shape.FIXED and (root,) == access.roots
                if not (is_known and isinstance(root, tuple)):
                    return None
                found.setdefault(root, []).extend(_ends(block, access, part))
    except Unknown:
        return None
    return {root: (min(ends), max(ends)) for root, ends in found.items() if ends}


def _first_middle_and_last(indices: range) -> list[range]:
    return [each for each in dict.fromkeys((indices[:1], indices[1:-1], indices[-1:])) if each]


def _ends(block: Block, access: Access, part: tuple[range, ...]) -> list[int]:
    if not len(offsets := block.offsets(access)):
        return []
    strides = block.address(access).strides
    spreads = [each * (len(indices) - 1) for each, indices in zip(strides, part, strict=True)]
    return [
        int(offsets.min()) + sum(each for each in spreads if each < 0),
        int(offsets.max()) + sum(each for each in spreads if each > 0) + access.site.nbytes,
    ]
