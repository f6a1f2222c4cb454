"""Computes from a launch's shape which bytes an access can touch, so that it needs no guard."""

import itertools
from collections.abc import Sequence

from warpstore.backends.protocol import Dim3
from warpstore.checker.analysis.formulas import Formula, Grid, Ints, Unknown
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Shape
from warpstore.checker.analysis.threads import Threads, ranks_of
from warpstore.checker.memory.accesses import Access

# By a pointer's place among the parameters, the first and the end offset that are accessed from it.
Extents = dict[tuple[int, int], tuple[int, int]]


class Block(Threads):
    """The addresses that a block's threads access."""

    def address(self, access: Access) -> Formula:
        """Return each thread's address. Raise Unknown if it cannot be computed."""
        return self.formulas.address(access.node, access.address)

    def offsets(self, access: Access, threads: int | None = None) -> Ints:
        """Return the offsets that some threads access: by default, all that may make the access."""
        ranks = ranks_of(self.running(access.node) if threads is None else threads)
        return self.address(access).offsets[ranks[ranks % 32 < access.site.lanes]]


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
