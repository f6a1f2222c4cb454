"""Finds what a kernel's verdict can depend on, by a backward slice from its effects.

An effect is an access, a synchronisation or a trap. The slice has whatever can decide if one runs,
or with which address, size or count. It ignores the order of instructions, and takes all local
memory for one variable, and all shared memory for another. So it can only be too large.
"""

import enum
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.control import Control
from warpstore.checker.analysis.dataflow import WITHOUT_RESULT
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Role, Shape, callee_of, type_of
from warpstore.checker.analysis.spins import is_plain_spin
from warpstore.ptx import tree

# Besides the instructions that have an address or a site.
_EFFECTS = {"bar", "barrier", "fence", "membar", "mbarrier", "cp", "wgmma", "trap", "brkpt"}
_ONLY_READ = {"ld", "ldu", "ldmatrix", "mbarrier", "prefetch", "fence"}
_ACCESSES = {"ld", "ldu", "st", "atom", "red", "prefetch", "wmma"}
_COLLECTIVES = {"shfl", "vote", "match", "redux", "bar", "barrier"}
_WITH_FRAGMENTS = {"stmatrix", "wmma", "wgmma"}
_HARMLESS_CALLS = {"vprintf", "__assertfail"}
_VARYING_REGISTER = re.compile(r"%(clock|globaltimer|smid|warpid|gridid|pm\d|envreg|current_graph)")
_BLOCK_INDEX = re.compile(r"%(ctaid|clusterid)")


class Bytes(NamedTuple):
    """A part of a kernel's parameter."""

    position: int
    start: int
    end: int


class Dependence(NamedTuple):
    """What decides the effects of a kernel, besides the shape of its launch.

    Attributes:
        parameters: The bytes of the parameters that can.
        through_shared: Whether a value can reach an effect through shared memory.
        may_hang: Whether anything else can decide how long a loop runs.
    """

    parameters: frozenset[Bytes]
    through_shared: bool
    may_hang: bool


class _Cell(enum.Enum):
    """The vertices of the graph that are no register, parameter or instruction."""

    DATA = enum.auto()  # can differ between two launches, as memory and clocks do
    PHASE = enum.auto()  # the result of an mbarrier operation, which depends on the schedule
    LOCAL = enum.auto()
    SHARED = enum.auto()
    BLOCK = enum.auto()  # the index of the block


def dependence_of(program: Program) -> Dependence | None:
    """Return what a kernel's verdict depends on, or None if data or the schedule can change it."""
    if _may_synchronize_by_atomics(program):
        return None
    graph = _Graph(program)
    if (found := graph.determinants([*graph.effects, *graph.global_effects])) is None:
        return None
    others = graph.slice(graph.loops) - found - {_Cell.BLOCK}
    return Dependence(
        frozenset(each for each in found if isinstance(each, Bytes)),
        _Cell.SHARED in found,
        any(isinstance(each, Bytes | _Cell) for each in others),
    )


def are_blocks_symmetric(program: Program) -> bool:
    """Return whether all blocks of a launch must synchronise and use shared memory alike."""
    if _may_synchronize_by_atomics(program):
        return False
    graph = _Graph(program)
    found = graph.determinants(graph.effects)
    return found is not None and _Cell.BLOCK not in found


def _may_synchronize_by_atomics(program: Program) -> bool:
    """Return whether an atomic or volatile read can observe such a write."""
    strong = [(program.nodes[n], site) for n, site in program.sites.items() if site.strength]
    return any(site.writes for _, site in strong) and any(
        site.reads and (not site.writes or site.acquires or program.provenance.is_read(node))
        for node, site in strong
    )


class _Graph:
    """A dependence graph. The vertex of an instruction, its node, stands for whether it runs.

    Attributes:
        effects: What the effects depend on directly, except for the next two.
        global_effects: The same, for accesses to global memory.
        waits: The same, for the waits at mbarriers.
        loops: The same, for backward jumps and for calls that may be recursive.
    """

    def __init__(self, program: Program) -> None:
        self._flow, self._control = program.flow, Control(program.flow)
        entry = self._flow.functions[0]
        self._parameters = {each.name: position for position, each in enumerate(entry.parameters)}
        self._callees: dict[int, list[tree.Function]] = defaultdict(list)
        self._writers: dict[Hashable, list[int]] = defaultdict(list)
        self._inputs: dict[Hashable, list[Hashable]] = defaultdict(list)
        self.effects: list[Hashable] = []
        self.global_effects: list[Hashable] = []
        self.waits: list[Hashable] = []
        self.loops: list[Hashable] = [*self._control.loops]
        self._only_spins = True
        for position, each in enumerate(entry.parameters):
            self._inputs[entry.name, each.name] = [Bytes(position, 0, each.nbytes)]
        for function in self._flow.functions[1:]:
            self._inputs[function.name] += self._flow.callers[function.name]
            for call in self._flow.callers[function.name]:
                self._callees[call].append(function)
        for node, instruction in enumerate(self._flow.code):
            for register in self._names(node, _split(instruction)[0]):
                self._writers[register].append(node)
        for node, instruction in enumerate(self._flow.code):
            self._add(node, instruction)

    def slice(self, starts: Iterable[Hashable]) -> set[Hashable]:
        """Return some vertices and all that they depend on."""
        found, worklist = set[Hashable](), list(starts)
        while worklist:
            if (vertex := worklist.pop()) not in found:
                found.add(vertex)
                worklist += self._inputs.get(vertex, ())
        return found

    def determinants(self, effects: Iterable[Hashable]) -> set[Hashable] | None:
        """Return the slice of some effects and the waits, or None if it has data or a schedule."""
        of_effects, of_waits = self.slice(effects), self.slice(self.waits)
        found = of_effects | of_waits
        is_spin = _Cell.PHASE not in of_effects and self._only_spins
        return found if is_spin and _Cell.DATA not in found else None

    def _names(self, node: int, operands: Iterable[tree.Operand]) -> list[Hashable]:
        """Return the vertices of the names in some operands. A vector register is one vertex."""
        owner = self._flow.owners[node].name
        return [
            _special_register(name) or (owner, name.partition(".")[0])
            for name in tree.names(operands)
            if name != "_"
        ]

    def _define(self, vertices: Iterable[Hashable], node: int, inputs: Iterable[Hashable]) -> None:
        self._inputs["value", node] += node, *inputs
        for vertex in vertices:
            self._inputs[vertex].append(("value", node))

    def _add(self, node: int, instruction: tree.Instruction) -> None:
        opcode, owner = instruction.opcode, self._flow.owners[node]
        deciders = self._control.deciders[self._control.blocks[node]]
        guard = self._names(node, filter(None, [instruction.guard]))
        self._inputs[node] += *deciders, *guard, owner.name
        written, operands = _split(instruction)
        results, inputs = self._names(node, written), self._names(node, operands)
        if opcode == "brx":
            self._inputs[node] += inputs
        elif opcode == "call":
            self._add_call(node, instruction)
        elif opcode in ("ld", "st") and _spaces(instruction) & {"param", "local"}:
            self._add_private(node, instruction, results)
        elif _addresses(operands) or opcode in _EFFECTS or any(sites_of(instruction)):
            self._add_effect(node, instruction, results, inputs)
        elif opcode == "exit" and owner.kind == "func":
            self.effects.append(node)  # it decides whether its callers go on
        else:
            self._add_arithmetic(node, instruction, results, inputs)

    def _add_arithmetic(
        self,
        node: int,
        instruction: tree.Instruction,
        results: list[Hashable],
        inputs: list[Hashable],
    ) -> None:
        opcode, owner = instruction.opcode, self._flow.owners[node]
        carry: list[Hashable] = [(owner.name, "carry flag")]
        results = results + carry * ("cc" in instruction.modifiers)
        inputs = inputs + carry * (opcode in ("addc", "subc", "madc"))
        is_conditional = owner.kind == "func" or self._inputs[node] != [owner.name]
        if opcode == "activemask":
            inputs = [_Cell.DATA]
        elif opcode in _COLLECTIVES and is_conditional:
            # Threads that have diverged can meet at different instructions of one kind.
            kind = "collective", opcode, instruction.modifiers
            self._inputs[kind] += node, *inputs
            inputs = [kind]
        self._define(results, node, inputs)

    def _add_private(
        self, node: int, instruction: tree.Instruction, results: list[Hashable]
    ) -> None:
        """Add a load or store of a parameter or of local memory, which cannot race."""
        address, values = _addresses(instruction.operands)[0], instruction.operands[1:]
        base = self._names(node, [address])
        if "local" in _spaces(instruction):
            self.effects += base  # a wild address is a kernel's error
            base = [_Cell.LOCAL]
        if instruction.opcode == "st":
            self._define(base, node, self._names(node, values))
        elif self._flow.owners[node].kind == "entry" and address.base in self._parameters:
            size, position = (
                tree.TYPE_BITS[type_of(instruction)] // 8,
                self._parameters[address.base],
            )
            first = instruction.operands[0]
            for index, item in enumerate(
                first.items if isinstance(first, tree.Vector) else [first]
            ):
                start = address.offset + index * size
                for register in self._names(node, [item]):
                    self._inputs[register] += node, Bytes(position, start, start + size)
        else:
            self._define(results, node, base)

    def _add_effect(
        self,
        node: int,
        instruction: tree.Instruction,
        results: list[Hashable],
        inputs: list[Hashable],
    ) -> None:
        opcode, spaces = instruction.opcode, _spaces(instruction)
        addresses = _addresses(instruction.operands)
        is_wait = opcode == "mbarrier" and instruction.modifiers[0].endswith("wait")
        sinks = self.waits if is_wait else self.effects
        if spaces & {"global", "const"}:
            self.global_effects += node, *self._names(node, _deciding_operands(instruction))
        if not (spaces & {"global", "const"} and opcode in _ACCESSES):
            sinks += node, *self._names(node, _without_global_side(instruction))
        if is_wait:
            self._only_spins &= is_plain_spin(self._flow, node)
        for tensor_map in (each for each in addresses if each.coordinates):
            if not self._is_in_parameter(node, tree.Name(tensor_map.base or ""), frozenset()):
                sinks.append(_Cell.DATA)

        if addresses and opcode not in _ONLY_READ and spaces != {"global"}:
            cells = [_Cell.SHARED] if spaces else [_Cell.SHARED, _Cell.LOCAL]
            is_plain = opcode == "st" and "async" not in instruction.modifiers
            for cell in cells:
                self._inputs[cell] += inputs if is_plain else [_Cell.DATA]
        if opcode == "mbarrier":
            self._define(results, node, [_Cell.PHASE])
        elif opcode == "ld" and spaces == {"shared"}:
            self._define(results, node, [_Cell.SHARED])
        elif addresses or opcode in _WITH_FRAGMENTS:
            self._define(results, node, [_Cell.DATA])
        else:
            self._add_arithmetic(node, instruction, results, inputs)

    def _add_call(self, node: int, call: tree.Instruction) -> None:
        lists = [each.items for each in call.operands if isinstance(each, tree.Arguments)]
        results = lists.pop(0) if isinstance(call.operands[0], tree.Arguments) else ()
        arguments, name = lists[0] if lists else (), callee_of(call)
        if name in _HARMLESS_CALLS:
            self.effects.append(node)
            self._define(self._names(node, results), node, [_Cell.DATA])
        elif [each.name for each in self._callees[node]] != [name]:
            self.effects.append(_Cell.DATA)  # through a pointer, or to code that is not here
        else:
            (callee,) = self._callees[node]
            for formal, actual in zip(callee.parameters, arguments, strict=False):
                self._inputs[callee.name, formal.name] += self._names(node, [actual])
            returned = [(callee.name, each.name) for each in callee.results]
            self._define(self._names(node, results), node, returned)
            self.loops += [node] * (self._flow.owners[node].kind == "func")

    def _is_in_parameter(self, node: int, operand: tree.Operand, path: frozenset[int]) -> bool:
        """Return whether an operand is certain to point into one of the kernel's parameters."""
        if not isinstance(operand, tree.Name) or self._flow.owners[node].kind != "entry":
            return False
        if operand.name in self._parameters:
            return True
        writers = self._writers.get((self._flow.owners[node].name, operand.name), [])
        return bool(writers) and all(
            writer not in path
            and self._flow.code[writer].opcode in ("mov", "cvta", "add")
            and any(
                self._is_in_parameter(writer, each, path | {writer})
                for each in self._flow.code[writer].operands[1:]
            )
            for writer in writers
        )


def _special_register(name: str) -> _Cell | None:
    if _VARYING_REGISTER.match(name):
        return _Cell.DATA
    return _Cell.BLOCK if _BLOCK_INDEX.match(name) else None


def _split(
    instruction: tree.Instruction,
) -> tuple[tuple[tree.Operand, ...], tuple[tree.Operand, ...]]:
    """Return the operands that an instruction writes, and those that it reads."""
    operands = instruction.operands
    only_reads = instruction.opcode in ("bar", "barrier") and "red" not in instruction.modifiers
    if only_reads or instruction.opcode in WITHOUT_RESULT or _addresses(operands[:1]):
        return (), operands
    return operands[:1], operands[1:]


def _deciding_operands(effect: tree.Instruction) -> Iterable[tree.Operand]:
    """Return the operands of an effect, without the values that it only stores or combines."""
    opcode, operands = effect.opcode, _split(effect)[1]
    if opcode in ("st", "atom", "red") and "bulk" not in effect.modifiers:
        return _addresses(operands)
    if opcode in _WITH_FRAGMENTS:
        return (each for each in operands if not isinstance(each, tree.Vector))
    return operands[:-1] if opcode in ("bar", "barrier") and "red" in effect.modifiers else operands


def _without_global_side(effect: tree.Instruction) -> list[tree.Operand]:
    """Return the deciding operands, but for those that place a copy in global memory."""
    operands = list(_deciding_operands(effect))
    for site in sites_of(effect):
        if site.role is Role.ACCESS and site.space == "global" and site.is_async and site.address:
            if site.shape is Shape.FIXED:  # the operands that follow say how much of it is read
                return operands[:1]
            # A tensor's map gives the size of the tile.
            kept = [tree.Name(site.address.base or "")] * (site.shape is Shape.BOX)
            return [*kept, *(each for each in operands if each is not site.address)]
    return operands


def _addresses(operands: Iterable[tree.Operand]) -> list[tree.Address]:
    return [each for each in operands if isinstance(each, tree.Address)]


def _spaces(instruction: tree.Instruction) -> set[str]:
    stated = {each.partition("::")[0] for each in instruction.modifiers}
    return stated & {"global", "shared", "local", "param", "const"}
