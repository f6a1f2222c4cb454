"""Helpers that build PTX snippets, and the context of the function being instrumented."""

from dataclasses import replace
from functools import partial

from warpstore.checker import layout
from warpstore.checker.analysis.normalization import rewritten
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.sites import Shape, Site, callee_of
from warpstore.checker.instrument.library import inlined
from warpstore.checker.layout import Feature
from warpstore.ptx import tree
from warpstore.ptx.parser import parse
from warpstore.ptx.printer import render_instruction

CONFIG = "__ws_config"
# Every function begins with this. Only the first line's registers, %ws_operand, %ws_always and
# %ws_copying stay live between snippets.
REGISTERS = """
    .reg .b32 %ws_self, %ws_last, %ws_thread<4>;
    .reg .b32 %ws_word, %ws_stripe, %ws_other;
    .reg .b64 %ws_address, %ws_value, %ws_window<3>, %ws_operand<8>;
    .reg .pred %ws_test, %ws_always, %ws_copying;
    call (%ws_self), __ws_self, ();
    setp.ne.u32 %ws_always, %ws_self, 0;
    mov.u32 %ws_last, 0; mov.pred %ws_copying, 0;
"""

_INLINED = ("__ws_self", "__ws_begin", "__ws_exit", "__ws_quick_")


class Context:
    def __init__(self, plan: Plan, function: tree.Function, quick: bool, features: Feature) -> None:
        self.plan, self.features = plan, features
        self.quick = quick
        self.in_entry = function.kind == "entry"
        self.quick_barriers = quick and plan.only_barriers and self.in_entry
        self.thread_shift = layout.thread_shift_for(len(plan.program.sites))
        declared = (*plan.program.module.items, *function.parameters)
        self._variables = {each.name: each for each in declared if isinstance(each, tree.Variable)}

    def declare(self, variable: tree.Variable) -> None:
        self._variables[variable.name] = variable

    def declaration(self, name: str) -> tree.Variable | None:
        numbered = (each for each in self._variables.values() if each.count)
        matching = (
            each
            for each in numbered
            if name.removeprefix(each.name).isdigit() and name.startswith(each.name)
        )
        return self._variables.get(name) or next(matching, None)

    def address(self, site: Site, *, generic: bool) -> str:
        """Return PTX that puts the site's address, or that of its tensor map, in %ws_address."""
        base, offset = (site.address.base, site.address.offset) if site.address else (None, 0)
        variable = self.declaration(base or "")
        narrow = variable and variable.space == "reg" and variable.element_bytes < 8
        text = f"{'cvt.u64.u32' if narrow else 'mov.u64'} %ws_address, {base or 0};"
        text += f"add.s64 %ws_address, %ws_address, {offset};" * bool(offset)
        space = "generic" if site.shape is Shape.BOX and site.space == "global" else site.space
        space = variable.space if variable and variable.space != "reg" else space
        if space == "shared":
            text += "and.b64 %ws_address, %ws_address, 0xffffffff;"
        convert = generic and space != "generic"
        space += "::cluster" * site.remote
        return text + f"cvta.{space}.u64 %ws_address, %ws_address;" * convert


def parse_snippet(text: str) -> tree.Scope:
    return parse(f".version 9.0\n.func f() {{ {text} }}").definitions["f"].body or tree.Scope(())


def statements(text: str, features: int = 0) -> list[tree.Statement]:
    """Parse a snippet, and inline the fast-path hooks that it calls."""
    return list(rewritten(parse_snippet(text), partial(_inline, features)).statements)


def _inline(features: int, statement: tree.Statement) -> list[tree.Statement]:
    match statement:
        case tree.Instruction("call") if callee_of(statement).startswith(_INLINED):
            return [inlined(statement, features=features)]
        # A hook can leave a warp diverged. The assembler misses that if the call is in one basic
        # block with barriers or shuffles on both sides, and lets lanes pass those alone. An
        # always-true predicate splits the block.
        case tree.Instruction("call", guard=None) if callee_of(statement).startswith("__ws_"):
            return [replace(statement, guard=tree.Name("%ws_always"))]
    return [statement]


def render_operand(operand: tree.Operand) -> str:
    return render_instruction(tree.Instruction("", (), (operand,))).strip(" ;")


def hook(name: str, *arguments: object, result: str = "") -> str:
    """Return PTX that calls the hook `__ws_<name>`."""
    listed = ", ".join(["%ws_self", *map(str, arguments)])
    return f"call {f'({result}), ' * bool(result)}__ws_{name}, ({listed});"
