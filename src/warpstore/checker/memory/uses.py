"""Finds where the value of a read is used, since loading uninitialised memory is harmless.

Each register that the value can reach gets a taint bit, which the kernel keeps up as it runs. A
tainted value is used if it decides a branch, is an address, or is stored after arithmetic. A plain
copy counts only if it takes a lone scalar to global memory: anything else may be padding. Taint is
dropped wherever part of a value may be discarded unseen, as in a shuffle or a matrix product.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from warpstore.checker.analysis.dataflow import results, sources
from warpstore.checker.analysis.provenance import Register
from warpstore.checker.analysis.sites import type_of
from warpstore.checker.memory.accesses import Access, Accesses
from warpstore.ptx import tree

_COPIES = {"mov", "selp"}
_ARITHMETIC = re.compile(
    r"addc?|subc?|mul(24)?|mad(c|24)?|fma|div|rem|abs|neg|min|max|r?sqrt|rcp|sin|cos|lg2|ex2|tanh"
    r"|cvta?|setp?|sh[lr]|not|and|xor|popc|clz|bfe|bfind|brev|copysign|testp"
)
_PRIVATE = ("local", "param")


class Uses:
    """The uses of some reads.

    Attributes:
        tainted: The registers that need a taint bit.
        sinks: For each instruction that uses such registers, their names.
    """

    def __init__(self, accesses: Accesses, reads: Sequence[Access]) -> None:
        self._code, self._dataflow = accesses.program.flow.code, accesses.dataflow
        reached = self._dataflow.spread(self._loaded(reads), self.carries)
        computed = self._dataflow.spread(self._computed_from(reached), self.carries)
        scalars = self._loaded(each for each in reads if not _is_part(each, accesses.loads))
        copied = self._dataflow.spread(scalars, self.carries)
        readers = {node for each in reached for node in self._dataflow.readers.get(each, ())}
        used = {node: self._used(node, reached, computed, copied) for node in sorted(readers)}
        self.sinks = {node: names for node, names in used.items() if names}
        self.tainted = self._leading_to_sinks(reached)

    def carries(self, node: int, name: str) -> bool:
        """Return whether the taint of a source passes to an instruction's results."""
        instruction = self._code[node]
        opcode, inputs = instruction.opcode, instruction.operands[1:]
        # Packing two values into one register makes it only partly uninitialised.
        if opcode == "cvt" and len(inputs) > 1:
            return False
        is_logic = opcode == "or" and "pred" in instruction.modifiers
        return bool(is_logic or opcode in _COPIES or _ARITHMETIC.fullmatch(opcode)) and any(
            isinstance(each, tree.Name) and each.name == name for each in inputs
        )

    def sinks_of(self, read: Access) -> set[int]:
        reached = self._dataflow.spread(self._loaded([read]), self.carries)
        return {
            node
            for node, names in self.sinks.items()
            if any(self._dataflow.register(node, name) in reached for name in names)
        }

    def needs(self, read: Access) -> bool:
        """Return whether a read's value can be used at all."""
        return not self.tainted.isdisjoint(self._loaded([read]))

    def _loaded(self, reads: Iterable[Access]) -> list[Register]:
        return [each for read in reads for each in self._results(read.node)]

    def _results(self, node: int) -> list[Register]:
        return [self._dataflow.register(node, name) for name in results(self._code[node])]

    def _computed_from(self, registers: Iterable[Register]) -> list[Register]:
        return [
            result
            for register in registers
            for node in self._dataflow.readers.get(register, ())
            if not _is_copy(self._code[node]) and self.carries(node, register[1])
            for result in self._results(node)
        ]

    def _used(
        self, node: int, reached: set[Register], computed: set[Register], copied: set[Register]
    ) -> list[str]:
        instruction = self._code[node]
        addresses = [each for each in instruction.operands if isinstance(each, tree.Address)]
        deciding = list(tree.names([*addresses, *filter(None, [instruction.guard])]))
        if instruction.opcode in ("atom", "red", "brx"):
            deciding = sources(instruction)
        used = [name for name in deciding if self._dataflow.register(node, name) in reached]
        spaces = [each.partition("::")[0] for each in instruction.modifiers]
        if instruction.opcode == "st" and not set(spaces).intersection(_PRIVATE):
            for name in tree.names(instruction.operands[1:2]):
                register = self._dataflow.register(node, name)
                if register in computed or (register in copied and "shared" not in spaces):
                    used.append(name)
        return list(dict.fromkeys(used))

    def _leading_to_sinks(self, reached: set[Register]) -> set[Register]:
        register = self._dataflow.register
        worklist = [register(node, name) for node, names in self.sinks.items() for name in names]
        found = set[Register]()
        while worklist:
            if (each := worklist.pop()) in reached and each not in found:
                found.add(each)
                for node in self._dataflow.writers[each]:
                    inputs = sources(self._code[node])
                    worklist += (register(node, n) for n in inputs if self.carries(node, n))
        return found


def _is_copy(instruction: tree.Instruction) -> bool:
    """Return whether it only moves a value, or changes the width of an integer."""
    types = [each for each in instruction.modifiers if each in tree.TYPE_BITS]
    is_resize = instruction.opcode == "cvt" and all(each[0] in "su" for each in types)
    return instruction.opcode in _COPIES or is_resize


def _is_part(read: Access, loads: Collection[tuple[object, str | None, int]]) -> bool:
    """Return whether a read may be part of the copy of a structure."""
    instruction, (base, offset) = read.site.instruction, (read.address.base, read.address.offset)
    width = tree.TYPE_BITS[type_of(instruction)] // 8
    neighbours = [(instruction.location, base, offset + step) for step in (-width, width)]
    return width < read.site.nbytes or any(each in loads for each in neighbours)
