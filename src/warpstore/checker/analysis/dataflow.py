"""Follows values through a kernel's registers, without regard to the order of instructions."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from warpstore.checker.analysis.flow import Flow
from warpstore.checker.analysis.provenance import Register
from warpstore.ptx import tree

WITHOUT_RESULT = {"st", "red", "bra", "brx", "nanosleep", "stmatrix"}
_PER_THREAD = re.compile(r"%(tid|laneid|warpid|lanemask|clock|globaltimer)")
_PER_THREAD_OPCODES = {"ld", "ldu", "atom", "shfl", "vote", "elect", "call", "mbarrier", "match"}

# In the set of variables that a register can point into: no pointer, and any pointer.
_NUMBER, _UNKNOWN = "", "?"
# By opcode, the operands that the result is one of, or is the sum of.
_CHOICES = {"mov": (1,), "cvta": (1,), "cvt": (1,), "mapa": (1,), "selp": (1, 2)}
_SUMS = {"add": (1, 2), "or": (1, 2), "xor": (1, 2), "and": (1, 2), "sub": (1,), "mad": (3,)}
_ADDRESS_BITS = 0xFFF000  # a mask that lacks one of these does not keep an address


def results(instruction: tree.Instruction) -> list[str]:
    """Return the registers that an instruction writes."""
    first = instruction.operands[:1]
    only_reads = instruction.opcode in ("bar", "barrier") and "red" not in instruction.modifiers
    if only_reads or instruction.opcode in WITHOUT_RESULT or not first:
        return []
    return [] if isinstance(first[0], tree.Address) else [n for n in tree.names(first) if n != "_"]


def sources(instruction: tree.Instruction) -> list[str]:
    """Return the names that an instruction reads, with its guard."""
    operands = instruction.operands[bool(results(instruction)) :]
    return list(tree.names([*operands, *filter(None, [instruction.guard])]))


class Dataflow:
    def __init__(self, flow: Flow, shared_variables: Collection[str]) -> None:
        self._flow, self._shared = flow, shared_variables
        self.readers: dict[Register, list[int]] = defaultdict(list)
        self.writers: dict[Register, list[int]] = defaultdict(list)
        for node, instruction in enumerate(flow.code):
            for name in sources(instruction):
                self.readers[self.register(node, name)].append(node)
            for name in results(instruction):
                self.writers[self.register(node, name)].append(node)

    def register(self, node: int, name: str) -> Register:
        return self._flow.owners[node].name, name

    def spread(
        self, starts: Iterable[Register], carries: Callable[[int, str], bool]
    ) -> set[Register]:
        """Return `starts` and the registers that their values flow into.

        `carries(node, name)` says whether the node's results depend on its source `name`.
        """
        found, worklist = set[Register](), list(starts)
        while worklist:
            if (register := worklist.pop()) not in found:
                found.add(register)
                for node in self.readers.get(register, ()):
                    if carries(node, register[1]):
                        worklist += (self.register(node, n) for n in results(self._flow.code[node]))
        return found

    def is_uniform(self, node: int, name: str) -> bool:
        """Return whether a register is computed only from what a block's threads have in common."""
        return self.register(node, name) not in self._per_thread

    def variables(self, node: int, name: str) -> frozenset[str]:
        """Return the shared variables that a name can point into, or none if that is unknown."""
        found = self._value(self._pointees, node, tree.Name(name))
        return frozenset() if found & {_NUMBER, _UNKNOWN} else found

    @cached_property
    def _per_thread(self) -> set[Register]:
        starts = [each for each in self.readers if _PER_THREAD.match(each[1])]
        for node, each in enumerate(self._flow.code):
            is_argument = "param" in each.modifiers and self._flow.owners[node].kind == "entry"
            if each.opcode in _PER_THREAD_OPCODES and not is_argument:
                starts += (self.register(node, name) for name in results(each))
        return self.spread(starts, lambda node, name: True)

    @cached_property
    def _pointees(self) -> dict[Register, frozenset[str]]:
        values = dict.fromkeys(self.writers, frozenset[str]())
        worklist = list(range(len(self._flow.code)))[::-1]
        while worklist:
            node = worklist.pop()
            for name in results(self._flow.code[node]):
                register = self.register(node, name)
                if not (value := self._result(values, node)) <= values[register]:
                    values[register] |= value
                    worklist += self.readers.get(register, ())
        return values

    def _result(self, known: dict[Register, frozenset[str]], node: int) -> frozenset[str]:
        opcode, operands = self._flow.code[node].opcode, self._flow.code[node].operands
        if opcode == "setp":
            return frozenset([_NUMBER])
        values = [self._value(known, node, each) for each in operands]
        carried = _CHOICES.get(opcode) or _SUMS.get(opcode) or ()
        mask = operands[-1] if opcode == "and" else None
        if isinstance(mask, tree.Integer) and ~mask.value & _ADDRESS_BITS:
            carried = ()
        # An address that is scaled, subtracted or cut short can later become part of any other.
        if any(each - {_NUMBER} for i, each in enumerate(values) if i and i not in carried):
            return frozenset([_UNKNOWN])
        merged = frozenset[str]().union(*(values[index] for index in carried))
        if opcode in _SUMS and not all(_NUMBER in values[index] for index in carried):
            return merged - {_NUMBER}
        return merged if carried else frozenset([_NUMBER])

    def _value(
        self, known: dict[Register, frozenset[str]], node: int, operand: tree.Operand
    ) -> frozenset[str]:
        name = operand.name if isinstance(operand, tree.Name) else _NUMBER
        constant = frozenset([name if name in self._shared else _NUMBER])
        return known.get(self.register(node, name), constant)
