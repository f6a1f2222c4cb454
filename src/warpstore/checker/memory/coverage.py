"""Proves from a block's shape that shared memory is written before it is read.

A read needs no check if every thread's bytes are written, for certain, before a barrier that every
path to the read passes.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from warpstore.checker.analysis.formulas import Ints, Unknown
from warpstore.checker.analysis.sites import Role
from warpstore.checker.memory.accesses import Access, Accesses
from warpstore.checker.memory.extents import Block

_MOST_WRITES = 64  # that one proof follows


class Coverage:
    """What is certain to be written of one variable."""

    def __init__(
        self, accesses: Accesses, block: Block, writes: Sequence[Access], nbytes: int
    ) -> None:
        """`writes` are the stores that can be in no other variable."""
        self._accesses, self._program = accesses, accesses.program
        self._block, self._nbytes = block, nbytes
        self._writes = {each.node: each for each in writes[:_MOST_WRITES]}
        self._written: dict[int, NDArray[np.bool_]] = {}

    def covers(self, read: Access) -> bool:
        barriers = [each for each in self._barriers if self._accesses.dominates(each, read.node)]
        try:
            wanted: Ints | slice = self._bytes(read, None)
        except Unknown:
            wanted = slice(None)
        return any(self._before(each)[wanted].all() for each in barriers[:1] + barriers[-1:])

    @cached_property
    def _barriers(self) -> list[int]:
        nodes = self._program.nodes_of(self._program.sites_with(Role.BARRIER))
        return sorted(each for each in nodes if not self._program.flow.code[each].guard)

    def _bytes(self, access: Access, threads: int | None) -> Ints:
        if (self._block.address(access).base,) != access.variables:
            raise Unknown
        touched = self._block.offsets(access, threads)[:, None] + np.arange(access.site.nbytes)
        return touched[(touched >= 0) & (touched < self._nbytes)]

    def _before(self, barrier: int) -> NDArray[np.bool_]:
        """Return which bytes are written by the time that a block first passes a barrier."""
        if barrier not in self._written:
            written, block = np.zeros(self._nbytes, np.bool_), self._block
            avoiding = self._avoiding(barrier)
            for index, write in enumerate(self._writes.values()):
                with suppress(Unknown):
                    certain = ~(avoiding >> index * block.size) & block.everyone
                    written[self._bytes(write, certain)] = True
            self._written[barrier] = written
        return self._written[barrier]

    def _avoiding(self, barrier: int) -> int:
        """Return, for each write in turn, the threads that may get to the barrier or exit first."""
        flow, block = self._program.flow, self._block
        shifts = {node: index * block.size for index, node in enumerate(self._writes)}
        for_each_write = sum(1 << shift for shift in shifts.values())
        leading = flow.before([barrier]) | {barrier}

        def transfer(node: int, edge: int) -> int:
            guard = flow.code[node].guard
            if node == barrier:
                return 0
            if node in shifts:
                return ~((~block.outcomes(node)[0] & block.everyone) << shifts[node])
            if not guard:
                return -1
            # If a whole block turns away from the barrier, none of it makes the read.
            if node in leading and flow.successors[node][edge] not in leading and uniform(node):
                return 0
            return (block.taking(node, edge) & block.everyone) * for_each_write

        def uniform(node: int) -> bool:
            guard = flow.code[node].guard
            return guard is not None and self._accesses.dataflow.is_uniform(node, guard.name)

        arrived = flow.propagate(block.everyone * for_each_write, transfer)
        avoiding = arrived[barrier]
        for node in flow.exits:
            if not uniform(node):
                avoiding |= (
                    arrived[node] & (block.outcomes(node)[1] & block.everyone) * for_each_write
                )
        return avoiding
