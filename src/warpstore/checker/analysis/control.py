"""Control dependence: which branches decide whether an instruction of a function runs."""

import itertools
from collections.abc import Iterator

from warpstore.checker.analysis.flow import Flow


class Control:
    """The basic blocks of a kernel's functions, and the branches on which each directly depends.

    Attributes:
        blocks: The block of each node.
        deciders: For each block, the nodes of those branches.
        loops: The nodes that jump backwards. Every loop has one.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self.blocks: list[int] = []
        self.deciders: list[list[int]] = []
        self.loops: list[int] = []
        for _, nodes in itertools.groupby(range(len(flow.code)), lambda n: flow.owners[n].name):
            self._add_function(list(nodes))

    def _add_function(self, nodes: list[int]) -> None:
        end = nodes[-1] + 1  # stands for leaving the function
        jumps = {node: to for node in nodes if (to := self._successors(node, end)) != [node + 1]}
        self.loops += (node for node, targets in jumps.items() if min(targets) <= node)
        targets = itertools.chain.from_iterable(jumps.values())
        starts = sorted({nodes[0], end, *targets, *(node + 1 for node in jumps)})
        numbers = {start: number for number, start in enumerate(starts)}
        successors = [[numbers[to] for to in jumps.get(stop - 1, [stop])] for stop in starts[1:]]
        after = _postdominators(successors)
        deciders: list[list[int]] = [[] for _ in starts]
        for block, (start, stop) in enumerate(itertools.pairwise(starts)):
            self.blocks += [len(self.deciders) + block] * (stop - start)
            certain = after[block] & ~(1 << block)
            for successor in successors[block] if len(successors[block]) > 1 else ():
                for dependent in _bits(after[successor] & ~certain):
                    deciders[dependent].append(stop - 1)
        self.deciders += deciders

    def _successors(self, node: int, end: int) -> list[int]:
        """Return a node's successors within its function."""
        instruction = self._flow.code[node]
        if instruction.opcode in ("ret", "exit", "trap"):
            return [end, node + 1] if instruction.guard else [end]
        return self._flow.successors[node] if instruction.opcode in ("bra", "brx") else [node + 1]


def _postdominators(successors: list[list[int]]) -> list[int]:
    """Return each block's postdominators as a bit mask. One more block is the function's end."""
    end = len(successors)
    found = [(2 << end) - 1] * end + [1 << end]
    changed = True
    while changed:
        changed = False
        for block in reversed(range(end)):
            common = found[block]
            for successor in successors[block]:
                common &= found[successor] | 1 << block
            changed |= common != found[block]
            found[block] = common
    return found


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1
