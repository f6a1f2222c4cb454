"""Reduces a module to one kernel, in the form that the later passes expect."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.flow import functions_of, instructions, reachable
from warpstore.checker.analysis.origins import is_user_file
from warpstore.checker.analysis.sites import callee_of
from warpstore.ptx import tree
from warpstore.ptx.paths import unescape

# Limits on cloning, in instructions. An unoptimised build calls even atomicAdd as a function.
_MAX_CLONE_SIZE = 600
_CLONE_BUDGET = 40_000

# Cooperative groups propagate one lane's acquire by a shuffle, which users cannot fix. So such a
# shuffle is treated as a __syncwarp.
_GROUP_SYNC = "cooperative_groups/details/sync.h"

_REGISTER_LIMITS = ("maxnreg", "minnctapersm", "maxnctapersm")

Rewriter = Callable[[tree.Statement], Iterable[tree.Statement]]


def prepare(module: tree.Module, entry: str) -> tree.Module:
    """Return the module with only what `entry` needs.

    Every function then ends in `ret`, and shared variables are hoisted to module scope.
    """
    functions = {each.name: each for each in functions_of(module, entry)}
    clones = _Cloner(module, functions).clone_per_call()
    wanted = reachable(module, functions) | _named_by_initializers(module)
    declared = Counter(each.name for f in functions.values() for each in _shared_variables(f))
    hoisted = {
        each.name: each
        for function in functions.values()
        for each in _shared_variables(function)
        if declared[each.name] == 1
    }

    group_sync = {index for index, path in module.files.items() if path.endswith(_GROUP_SYNC)}

    def with_warp_sync(statement: tree.Statement) -> list[tree.Statement]:
        match statement:
            case tree.Instruction("shfl", _, (*_, mask), location=tree.Location() as location):
                if any(each.file in group_sync for each in location.chain()):
                    return [
                        replace(
                            statement, opcode="bar", modifiers=("warp", "sync"), operands=(mask,)
                        ),
                        statement,
                    ]
        return [statement]

    def finish(function: tree.Function) -> tree.Function:
        statements = function.body.statements if function.body else ()
        kept = [s for s in statements if not (isinstance(s, tree.Variable) and s.name in hoisted)]
        body = tree.Scope((*kept, tree.Instruction("ret")))
        return replace(function, body=rewritten(body, with_warp_sync))

    items: list[tree.Item] = []
    for item in module.items:
        if not isinstance(item, tree.Function):
            items += _without_debugging(item, wanted)
        elif item.name in wanted and (item.kind == "func" or item.name == entry):
            items.append(finish(functions.get(item.name, item)) if item.body else item)
    start = next(i for i, each in enumerate(items) if not isinstance(each, tree.Directive))
    items[start:start] = [*hoisted.values(), *(replace(each, body=None) for each in clones)]
    return tree.Module((*items, *map(finish, clones)))


def rewritten(scope: tree.Scope, rewrite: Rewriter) -> tree.Scope:
    """Return the scope with `rewrite` applied to each statement, in the order of `tree.walk`."""
    statements: list[tree.Statement] = []
    for each in scope.statements:
        statements += [rewritten(each, rewrite)] if isinstance(each, tree.Scope) else rewrite(each)
    return tree.Scope(tuple(statements))


def with_register_limit(entry: tree.Function, registers: int) -> tree.Function:
    """Return a kernel with this limit on a thread's registers, in place of any that it had."""
    kept = [each for each in entry.directives if each.name not in _REGISTER_LIMITS]
    return replace(entry, directives=(*kept, tree.Directive("maxnreg", (str(registers),))))


def with_functions(module: tree.Module, changed: Mapping[str, tree.Function]) -> tree.Module:
    """Return the module with these definitions in place of those of the same names."""
    items = (
        changed.get(each.name, each) if isinstance(each, tree.Function) and each.body else each
        for each in module.items
    )
    return tree.Module(tuple(items))


def _named_by_initializers(module: tree.Module) -> set[str]:
    variables = (each for each in module.items if isinstance(each, tree.Variable))
    return reachable(module, (each.name for each in variables if each.initializer))


def _shared_variables(function: tree.Function) -> list[tree.Variable]:
    statements = function.body.statements if function.body else ()
    return [
        each for each in statements if isinstance(each, tree.Variable) and each.space == "shared"
    ]


def _without_debugging(item: tree.Item, wanted: set[str]) -> list[tree.Item]:
    """Drop a -G build's debug tables and unused aliases, which describe removed functions."""
    if isinstance(item, tree.Section) and item.name != ".debug_str":
        return []
    if isinstance(item, tree.Directive) and item.name == "alias":
        return [item] if item.arguments[0] in wanted else []
    if isinstance(item, tree.Directive) and item.name == "target":
        return [replace(item, arguments=tuple(each for each in item.arguments if each != "debug"))]
    return [item]


class _Cloner:
    """Clones small library functions for each call, so that each site maps to one user line."""

    def __init__(self, module: tree.Module, functions: dict[str, tree.Function]) -> None:
        self._functions = functions
        self._users = {
            index for index, path in module.files.items() if is_user_file(unescape(path))
        }
        self._clones: list[tree.Function] = []
        self._numbers = itertools.count()
        self._measures: dict[str, tuple[int, bool]] = {}
        self._budget = _CLONE_BUDGET

    def clone_per_call(self) -> list[tree.Function]:
        for name, function in list(self._functions.items()):
            if self._is_users(function):
                self._functions[name] = self._with_own_callees(function)
        return self._clones

    def _is_users(self, function: tree.Function) -> bool:
        locations = (each.location for each in instructions(function))
        files = {frame.file for each in locations if each for frame in each.chain()}
        return not files or not files.isdisjoint(self._users)

    def _measure(self, name: str) -> tuple[int, bool]:
        """Return a function's size including its callees, and whether any of them has a site."""
        if name not in self._functions:
            return 0, False
        if name not in self._measures:
            function = self._functions[name]
            self._measures[name] = _MAX_CLONE_SIZE + 1, True  # final if the function is recursive
            if not self._is_users(function) and not _shared_variables(function):
                code = list(instructions(function))
                inner = [self._measure(callee_of(each)) for each in code if each.opcode == "call"]
                has_sites = any(site for each in code for site in sites_of(each))
                size = len(code) + sum(size for size, _ in inner)
                self._measures[name] = size, has_sites or any(has_sites for _, has_sites in inner)
        return self._measures[name]

    def _with_own_callees(self, function: tree.Function) -> tree.Function:
        return replace(function, body=rewritten(function.body or tree.Scope(()), self._redirect))

    def _redirect(self, statement: tree.Statement) -> list[tree.Statement]:
        if not isinstance(statement, tree.Instruction) or statement.opcode != "call":
            return [statement]
        callee = tree.Name(callee_of(statement))
        size, has_sites = self._measure(callee.name)
        if not has_sites or size > min(_MAX_CLONE_SIZE, self._budget):
            return [statement]
        original = self._functions[callee.name]
        self._budget -= sum(1 for _ in instructions(original))
        name = f"__ws_copy_{next(self._numbers)}"
        self._clones.append(replace(self._with_own_callees(original), name=name, linkage=None))
        operands = tuple(tree.Name(name) if e == callee else e for e in statement.operands)
        return [replace(statement, operands=operands)]
