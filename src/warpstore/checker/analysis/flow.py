"""The interprocedural control-flow graph of a kernel and the functions that it calls."""

import heapq
import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator

from warpstore.checker.analysis.sites import callee_of
from warpstore.ptx import tree
from warpstore.ptx.symbols import mentioned


def instructions(function: tree.Function) -> Iterator[tree.Instruction]:
    statements = tree.walk(function.body or tree.Scope(()))
    return (each for each in statements if isinstance(each, tree.Instruction))


def reachable(module: tree.Module, roots: Iterable[str]) -> set[str]:
    """Return the roots and every symbol that they reference, transitively."""
    mentions: dict[str, list[tree.Function | tree.Variable | tree.Directive]] = {}
    for item in module.items:
        if isinstance(item, tree.Function | tree.Variable):
            mentions.setdefault(item.name, []).append(item)
        elif isinstance(item, tree.Directive) and item.name == "alias":
            mentions.setdefault(item.arguments[0], []).append(item)
    found, worklist = set[str](), list(roots)
    while worklist:
        if (name := worklist.pop()) in found:
            continue
        found.add(name)
        for item in mentions.get(name, ()):
            worklist += item.arguments if isinstance(item, tree.Directive) else mentioned(item)
    return found


def functions_of(module: tree.Module, entry: str) -> list[tree.Function]:
    """Return the entry, then the functions that it can call.

    An indirect call can reach any function, since another kernel may have made the pointer.
    """
    definitions = module.definitions
    names = reachable(module, [entry])
    declared = {item.name for item in module.items if isinstance(item, tree.Function)}
    used = (each for name in names & definitions.keys() for each in instructions(definitions[name]))
    if any(each.opcode == "call" and callee_of(each) not in declared for each in used):
        names |= definitions.keys()
    others = [each for name, each in definitions.items() if name in names and each.kind == "func"]
    return [definitions[entry], *others]


class Flow:
    """A control-flow graph whose nodes index `code`. A return has an edge to every call site."""

    def __init__(self, module: tree.Module, entry: str) -> None:
        self.functions = functions_of(module, entry)
        self.code: list[tree.Instruction] = []
        self.owners: list[tree.Function] = []
        self.successors: list[list[int]] = []
        self.exits: list[int] = []
        self.callers: dict[str, list[int]] = {each.name: [] for each in self.functions[1:]}
        self._declared = {item.name for item in module.items if isinstance(item, tree.Function)}
        self._aliases = {
            item.arguments[0]: item.arguments[-1]
            for item in module.items
            if isinstance(item, tree.Directive) and item.name == "alias"
        }
        self._jumps: list[tuple[int, str, ChainMap[str, int | tree.Targets]]] = []
        starts = {}
        for function in self.functions:
            starts[function.name] = len(self.code)
            self._add(function, function.body or tree.Scope(()), ChainMap())
        self._link(starts)
        self.predecessors: list[list[int]] = [[] for _ in self.code]
        for node, successors in enumerate(self.successors):
            for successor in successors:
                self.predecessors[successor].append(node)

    def after(self, starts: Iterable[int], stops: Collection[int] = ()) -> set[int]:
        """Return the nodes reachable from `starts` without passing through any of `stops`."""
        return _traverse(self.successors, starts, stops)

    def before(self, ends: Iterable[int], stops: Collection[int] = ()) -> set[int]:
        """Return the nodes that reach `ends` without passing through any of `stops`."""
        return _traverse(self.predecessors, ends, stops)

    def propagate(self, bits: int, transfer: Callable[[int, int], int]) -> list[int]:
        """Run a forward dataflow analysis, and return which of `bits` reach each node.

        `transfer(node, edge)` returns the bits that can flow on to `successors[node][edge]`.
        """
        arrived, worklist = [bits] + [0] * (len(self.code) - 1), [0]
        while worklist:
            node = heapq.heappop(worklist)
            for edge, successor in enumerate(self.successors[node]):
                union = arrived[successor] | arrived[node] & transfer(node, edge)
                if union != arrived[successor]:
                    # The bit sets can be large, so straight-line code shares one object.
                    arrived[successor] = arrived[node] if union == arrived[node] else union
                    heapq.heappush(worklist, successor)
        return arrived

    def dominance(self) -> Callable[[int, int], bool]:
        """Return a function that tests whether its first node dominates its second."""
        # One bit for each basic block: one for each node would take gigabytes.
        ends = [
            following != [node + 1] or self.predecessors[node + 1] != [node]
            for node, following in enumerate(self.successors)
        ]
        blocks = [0, *itertools.accumulate(map(int, ends))]
        avoidable = self.propagate(
            (1 << blocks[-1]) - 1, lambda node, edge: ~(ends[node] << blocks[node])
        )

        def dominates(first: int, second: int) -> bool:
            if blocks[first] == blocks[second]:
                return first < second
            return not avoidable[second] >> blocks[first] & 1

        return dominates

    def _add(
        self, function: tree.Function, scope: tree.Scope, outer: ChainMap[str, int | tree.Targets]
    ) -> None:
        labels = outer.new_child()
        for statement in scope.statements:
            if isinstance(statement, tree.Scope):
                self._add(function, statement, labels)
            elif isinstance(statement, tree.Label):
                labels[statement.name] = len(self.code)
            elif isinstance(statement, tree.Targets):
                labels[statement.name] = statement
            elif isinstance(statement, tree.Instruction):
                if statement.opcode in ("bra", "brx"):
                    label = list(tree.names(statement.operands))[-1]
                    self._jumps.append((len(self.code), label, labels))
                self.code.append(statement)
                self.owners.append(function)

    def _link(self, starts: dict[str, int]) -> None:
        """Add the edges. No function's last instruction falls through to the next function."""
        for node, instruction in enumerate(self.code):
            ends = instruction.opcode in ("bra", "brx", "ret", "exit", "trap")
            self.successors.append([node + 1] if instruction.guard or not ends else [])
        for node, label, labels in self._jumps:
            target = labels[label]
            found = [target] if isinstance(target, int) else [labels[t] for t in target.targets]
            self.successors[node] += [each for each in found if isinstance(each, int)]
        for node, instruction in enumerate(self.code):
            if instruction.opcode == "call":
                name = self._aliases.get(callee_of(instruction), callee_of(instruction))
                callees = [name] if name in self._declared else list(self.callers)
                for callee in self.callers.keys() & callees:
                    self.callers[callee].append(node)
                    self.successors[node].append(starts[callee])
                if name in self.callers and not instruction.guard:
                    self.successors[node].remove(node + 1)
        for node, (instruction, owner) in enumerate(zip(self.code, self.owners, strict=True)):
            if instruction.opcode == "ret" and owner.kind == "func":
                self.successors[node] += [call + 1 for call in self.callers[owner.name]]
            elif instruction.opcode in ("ret", "exit"):
                self.exits.append(node)


def _traverse(edges: list[list[int]], starts: Iterable[int], stops: Collection[int]) -> set[int]:
    found: set[int] = set()
    frontier = [node for start in starts for node in edges[start]]
    while frontier:
        if (node := frontier.pop()) not in found:
            found.add(node)
            if node not in stops:
                frontier += edges[node]
    return found
