"""The hooks' device code, compiled to PTX that can be linked into any module."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

from warpstore.checker.analysis.flow import instructions, reachable
from warpstore.checker.analysis.normalization import rewritten
from warpstore.checker.analysis.sites import callee_of, type_of
from warpstore.compiler.cuda_cpp import compile_source
from warpstore.ptx import tree
from warpstore.ptx.parser import parse

_HOOKS = Path(__file__).parents[1] / "device" / "hooks.cu"
_ARCHITECTURE = 75  # the oldest that warpstore runs on


@functools.cache
def _library(path: Path, features: int) -> tree.Module:
    source, macros = path.read_text(), {"WS_FEATURES": int(features)}
    compiled = compile_source(source, "hooks", _ARCHITECTURE, [path.parent], macros, ["-rdc=true"])
    return parse(compiled.ptx)


def link(module: tree.Module, source: Path = _HOOKS, features: int = 0) -> tree.Module:
    """Return the module with the hooks that it calls added."""
    library = _library(source, features)
    code = (each for function in module.definitions.values() for each in instructions(function))
    wanted = reachable(library, {name for each in code for name in tree.names(each.operands)})
    functions = [
        replace(each, linkage=None, body=rewritten(each.body, _without_lines))
        for each in library.definitions.values()
        if each.name in wanted and each.body
    ]
    variables = [e for e in library.items if isinstance(e, tree.Variable) and e.name in wanted]
    # Each dynamic array starts at its own alignment, and the hooks' must not start before another.
    alignment = max((each.alignment for each in module.items if _is_dynamic(each)), default=1)
    variables = [
        replace(each, align=max(each.alignment, alignment)) if _is_dynamic(each) else each
        for each in variables
    ]
    items = [_at_least(each, library) for each in module.items]
    start = next(i for i, each in enumerate(items) if not isinstance(each, tree.Directive))
    items[start:start] = [*variables, *(replace(each, body=None) for each in functions)]
    return tree.Module((*items, *functions))


def inlined(call: tree.Instruction, source: Path = _HOOKS, features: int = 0) -> tree.Scope:
    """Return a hook's body to replace a call, since the assembler does not inline linked code.

    The arguments must be scalars: constants, or registers whose names the hook does not use.
    """
    hook = _library(source, features).definitions[callee_of(call)]
    *results, passed = (each.items for each in call.operands if isinstance(each, tree.Arguments))
    arguments = {each.name: value for each, value in zip(hook.parameters, passed, strict=True)}
    end = tree.Name("$ws_return")

    def translate(statement: tree.Statement) -> list[tree.Statement]:
        match statement:
            case tree.Instruction("ret"):
                return [tree.Instruction("bra", (), (end,), statement.guard)]
            case tree.Instruction("st", _, (tree.Address(base), value)) if any(
                base == each.name for each in hook.results
            ):
                return [tree.Instruction("mov", ("b32",), (results[0][0], value))]
            case tree.Instruction("ld", _, (target, tree.Address(base, 0))) if base in arguments:
                return [_as_loaded(statement, target, arguments[base])]
        return _without_lines(statement)

    body = rewritten(hook.body or tree.Scope(()), translate)
    return tree.Scope((*body.statements, tree.Label(end.name)))


def _as_loaded(load: tree.Instruction, target: tree.Operand, value: tree.Operand) -> tree.Statement:
    """Replace a parameter load with a `cvt` of the argument, since the load may widen it."""
    widens = isinstance(target, tree.Name) and target.name.startswith("%rd")
    return tree.Instruction("cvt", ("u64" if widens else "u32", type_of(load)), (target, value))


def _is_dynamic(item: tree.Item) -> TypeGuard[tree.Variable]:
    return isinstance(item, tree.Variable) and (item.space, item.linkage) == ("shared", "extern")


def _without_lines(statement: tree.Statement) -> list[tree.Statement]:
    return [] if isinstance(statement, tree.Location) else [statement]


def _at_least(item: tree.Item, library: tree.Module) -> tree.Item:
    """Raise a version or target directive to at least the library's."""
    if not isinstance(item, tree.Directive) or item.name not in ("version", "target"):
        return item
    needed = next(e for e in library.items if isinstance(e, tree.Directive) and e.name == item.name)
    return max(item, needed, key=lambda each: float(each.arguments[0].strip("sm_af")))
