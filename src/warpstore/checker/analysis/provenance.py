"""Points-to analysis: which allocations a register can point into.

Accesses that cannot alias then need no check. As in C, a pointer plus an integer stays within the
pointer's allocation.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from warpstore.checker.analysis.flow import Flow
from warpstore.checker.analysis.sites import Shape, Site, type_of
from warpstore.ptx import tree

# A parameter's position and an offset in it, or the name of a variable.
Root = tuple[int, int] | str

# An abstract value is a set of these constants and of allocation numbers.
INTEGER, ANYWHERE, SHARED, PRIVATE = -1, -2, -3, -4
# These qualify INTEGER: it may be a pointer loaded from memory, or the negation of one.
_LOADED, _NEGATED = -5, -6
Value = frozenset[int]

_NUMBER, _UNKNOWN = frozenset([INTEGER]), frozenset([ANYWHERE])
_OPAQUE, _INTEGERS = _NUMBER | {_LOADED}, _NUMBER | {_LOADED, _NEGATED}
_STATE_SPACES = {"shared": SHARED, "local": PRIVATE, "const": PRIVATE, "param": PRIVATE}
_WITHOUT_RESULT = {"st", "red", "bra", "brx", "nanosleep", "stmatrix"}
# By opcode, the operands that the result is one of, or is the sum of.
_CHOICES = {"mov": (1,), "cvta": (1,), "selp": (1, 2), "min": (1, 2), "max": (1, 2)}
_SUMS = {"add": (1, 2), "and": (1, 2), "or": (1, 2), "sub": (1,), "mad": (3,)}

Register = tuple[str, str]  # its function's name and its own


class Provenance:
    """The def-use index of a kernel's registers."""

    def __init__(self, module: tree.Module, flow: Flow) -> None:
        self.flow = flow
        self.spaces = {
            each.name: each.space
            for body in (module.items, *(tree.walk(f.body) for f in flow.functions if f.body))
            for each in body
            if isinstance(each, tree.Variable) and each.space != "reg"
        }
        self._results: dict[int, list[str]] = {}
        self._uses: dict[Register, list[int]] = defaultdict(list)
        self.parameter_loads: dict[tuple[int, str], Root] = {}
        for node, instruction in enumerate(flow.code):
            self._index(node, instruction)
        self.defined = {self.register_of(n, r) for n, rs in self._results.items() for r in rs}
        variables = {name for _, name in self._uses if self.spaces.get(name) == "global"}
        # A tensor map starts with its tensor's address, so one in a parameter is a root.
        self.tensor_maps = dict(self._maps_in_parameters())
        loaded = dict.fromkeys([*self.parameter_loads.values(), *self.tensor_maps.values()])
        self.roots: list[Root] = [*loaded, *sorted(variables)]

    def is_read(self, node: int) -> bool:
        """Return whether any instruction uses the node's result."""
        return any(
            self.register_of(node, name) in self._uses for name in self._results.get(node, ())
        )

    def decides(self, node: int) -> bool:
        """Return whether the node's result can reach a comparison, or escapes the analysis."""
        seen, worklist = {node}, [node]
        while worklist:
            instruction = self.flow.code[node := worklist.pop()]
            private = instruction.opcode == "st" and {"param", "local"} & set(instruction.modifiers)
            if instruction.opcode in ("setp", "set", "brx", "call") or private:
                return True
            for name in self._results.get(node, ()):
                users = set(self._uses.get(self.register_of(node, name), ())) - seen
                seen |= users
                worklist += users
        return False

    def definitions(self) -> dict[str, tree.Instruction]:
        """Return the entry's registers that have one definition, which dominates every use."""
        flow, entry = self.flow, self.flow.functions[0]
        writers, guarded = defaultdict(list), defaultdict(list)
        for node, instruction in enumerate(flow.code):
            if flow.owners[node] is entry:
                for name in self._results.get(node, ()):
                    writers[name.partition(".")[0]].append(node)  # or a part of it
                if instruction.guard:
                    guarded[instruction.guard.name].append(node)
        dominates = flow.dominance()
        return {
            name: flow.code[node]
            for name, (node, *others) in writers.items()
            if not others and not flow.code[node].guard
            if flow.code[node].operands[0] == tree.Name(name)
            if all(
                dominates(node, use)
                for use in (*self._uses.get((entry.name, name), ()), *guarded[name])
            )
        }

    def solve(self, allocations: Mapping[Root, int]) -> "Pointers":
        """Compute the points-to sets. `allocations` maps each pointer root to its allocation."""
        pointers = Pointers(self, allocations)
        worklist = list(self._results)[::-1]
        while worklist:
            node = worklist.pop()
            for name in self._results.get(node, ()):
                register = self.register_of(node, name)
                if not (value := pointers.result(node, name)) <= pointers.values[register]:
                    pointers.values[register] |= value
                    worklist += self._uses.get(register, ())
        return pointers

    def register_of(self, node: int, name: str) -> Register:
        return self.flow.owners[node].name, name

    def _maps_in_parameters(self) -> Iterator[tuple[int, tuple[int, int]]]:
        """Yield the tensor copies whose map is known to be in a parameter, and where it is."""
        flow = self.flow
        parameters = [each.name for each in flow.functions[0].parameters]
        maps = [
            (node, tree.Name(operand.base, operand.offset))
            for node, each in enumerate(flow.code)
            if "tensor" in each.modifiers and flow.owners[node].kind == "entry"
            for operand in each.operands
            if isinstance(operand, tree.Address) and operand.coordinates and operand.base
        ]
        definitions = self.definitions() if maps else {}
        for node, place in maps:
            while place.name not in parameters:
                match definitions.get(place.name):
                    case tree.Instruction("mov" | "cvta", _, (_, tree.Name(name, offset))):
                        place = tree.Name(name, place.offset + offset)
                    case tree.Instruction("add", _, (_, tree.Name(name, 0), tree.Integer(offset))):
                        place = tree.Name(name, place.offset + offset)
                    case _:
                        break
            else:
                yield node, (parameters.index(place.name), place.offset)

    def _index(self, node: int, instruction: tree.Instruction) -> None:
        operands = instruction.operands
        has_result = operands and not isinstance(operands[0], tree.Address)
        if has_result and instruction.opcode not in _WITHOUT_RESULT:
            self._results[node] = list(tree.names(operands[:1]))
            # A barrier or a call may only read its first operand.
            operands = (
                operands if instruction.opcode in ("bar", "barrier", "call") else operands[1:]
            )
        for name in tree.names(operands):
            self._uses[self.register_of(node, name)].append(node)
        parameters = [each.name for each in self.flow.functions[0].parameters]
        is_word = instruction.opcode == "ld" and type_of(instruction) in ("u64", "b64", "s64")
        if is_word and self.flow.owners[node].kind == "entry":
            source = operands[0]
            if isinstance(source, tree.Address) and source.base in parameters:
                position = parameters.index(source.base)
                for index, name in enumerate(self._results[node]):
                    self.parameter_loads[node, name] = position, source.offset + 8 * index


class Pointers:
    """The points-to set of each register."""

    def __init__(self, provenance: Provenance, allocations: Mapping[Root, int]) -> None:
        self._provenance = provenance
        self._allocations = allocations
        self.values: dict[Register, Value] = defaultdict(frozenset)

    def targets(self, node: int, site: Site) -> Value:
        """Return what a site may access: allocations, SHARED, or ANYWHERE in global memory.

        The set is empty for thread-private memory.
        """
        if site.space == "shared":
            return frozenset([SHARED])
        if site.shape is Shape.BOX:
            root = self._provenance.tensor_maps.get(node, "")
            return frozenset([self._allocations.get(root, ANYWHERE)])
        base = site.address.base if site.address else None
        value = (self._value(node, tree.Name(base)) if base else None) or _NUMBER
        if value & (_INTEGERS | _UNKNOWN):
            value = frozenset([ANYWHERE, SHARED])
        return (
            (value - {SHARED, PRIVATE} or _UNKNOWN) if site.space == "global" else value - {PRIVATE}
        )

    def result(self, node: int, name: str) -> Value:
        instruction = self._provenance.flow.code[node]
        opcode, operands = instruction.opcode, instruction.operands
        if root := self._provenance.parameter_loads.get((node, name)):
            return frozenset([self._allocations[root]]) if root in self._allocations else _OPAQUE
        if opcode == "mapa":
            return frozenset([SHARED])
        if opcode == "cvta":
            for space in instruction.modifiers:
                if fixed := _STATE_SPACES.get(space.partition("::")[0]):
                    return frozenset([fixed])
        narrow = tree.TYPE_BITS.get(type_of(instruction), 64) < 64
        if narrow and "wide" not in instruction.modifiers:
            return _NUMBER
        if opcode in ("ld", "ldu", "atom"):
            return _OPAQUE
        mask = operands[-1] if opcode == "and" else None
        if isinstance(mask, tree.Integer) and 0 <= mask.value < 2**32:
            return _NUMBER  # such as a pointer's misalignment, which may be added to another
        values = [self._value(node, each) for each in operands]
        carried = _CHOICES.get(opcode) or _SUMS.get(opcode) or ()
        # A pointer that is scaled or subtracted can later become part of any address.
        if any(each - _INTEGERS for i, each in enumerate(values) if i and i not in carried):
            return _UNKNOWN
        negated = {_NEGATED} if opcode in ("sub", "neg", "not") and _LOADED in values[-1] else set()
        if not carried or not isinstance(operands[0], tree.Name):
            return _NUMBER | negated
        merged = frozenset[int]().union(negated, *(values[index] for index in carried))
        if opcode in _SUMS and not all(INTEGER in values[index] for index in carried):
            return merged - _OPAQUE
        return merged

    def _value(self, node: int, operand: tree.Operand) -> Value:
        if not isinstance(operand, tree.Name):
            return _NUMBER
        register, space = (
            self._provenance.register_of(node, operand.name),
            self._provenance.spaces.get(operand.name),
        )
        if register in self._provenance.defined:
            return self.values[register]
        if space == "global":
            return frozenset([self._allocations.get(operand.name, ANYWHERE)])
        return frozenset([_STATE_SPACES.get(space or "", INTEGER)])
