"""Inserts hooks at a kernel's sites, and leaves every other instruction unchanged."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from warpstore.checker import layout
from warpstore.checker.analysis.normalization import Rewriter, rewritten
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Role, Site, callee_of
from warpstore.checker.instrument.accesses import Accesses
from warpstore.checker.instrument.barriers import Barriers
from warpstore.checker.instrument.library import link
from warpstore.checker.instrument.registers import LOAD_COPY, STORE_COPY, with_copy_reloads
from warpstore.checker.instrument.snippets import (
    CONFIG,
    REGISTERS,
    Context,
    hook,
    render_operand,
    statements,
)
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction

_BARRIER_ROLES = Role.BARRIER, Role.NAMED_SYNC, Role.WARP_SYNC, Role.DEPART
# These would limit the hooks' registers too.
_REGISTER_LIMITS = ("maxnreg", "minnctapersm", "maxnctapersm")


def instrument(
    plan: Plan,
    registers: int,
    max_inlined: int,
    *,
    single_lane_masks: bool,
    around: Callable[[Rewriter], Rewriter] = lambda rewrite: rewrite,
) -> tree.Module:
    """Return the instrumented module.

    The kernel gains a last parameter, a `Config`, and uses at most `registers` per thread.
    Fast-path checks are inlined if there are at most `max_inlined` of them. With
    `single_lane_masks`, `activemask` returns only the calling lane, which PTX always allows.
    """
    program, nodes = plan.program, itertools.count()
    quick = len(plan.checked) + len(program.sites_with(Role.BARRIER, Role.WARP_SYNC)) <= max_inlined
    sites: dict[int, list[int]] = defaultdict(list)
    for number, node in program.nodes.items():
        sites[node].append(number)
    functions = program.flow.functions
    if single_lane_masks:
        functions = [
            replace(e, body=rewritten(e.body or tree.Scope(()), _single_lane_mask))
            for e in functions
        ]
    changed = {
        each.name: _Rewriter(Context(plan, each, quick), sites, nodes).function(each, around)
        for each in functions
    }
    entry = changed[program.entry]
    config = tree.Variable("param", "b8", CONFIG, shape=(layout.CONFIG.size,), align=8)
    directives = [each for each in entry.directives if each.name not in _REGISTER_LIMITS]
    changed[entry.name] = replace(
        entry,
        parameters=(*entry.parameters, config),
        directives=(*directives, tree.Directive("maxnreg", (str(registers),))),
    )
    items = (
        changed.get(each.name, each) if isinstance(each, tree.Function) and each.body else each
        for each in program.module.items
    )
    return link(tree.Module(tuple(items)))


def _single_lane_mask(statement: tree.Statement) -> list[tree.Statement]:
    match statement:
        case tree.Instruction("activemask", _, (target,)):
            operands = target, tree.Name("%lanemask_eq")
            return [replace(statement, opcode="mov", modifiers=("u32",), operands=operands)]
    return [statement]


def _prologue(program: Program) -> str:
    variables = program.shared_variables[: layout.SHARED_VARIABLES]
    lines = ["{ mov.u32 %ws_other, -1;"]
    for each in variables:
        lines.append(f"mov.u32 %ws_word, {each.name}; min.u32 %ws_other, %ws_other, %ws_word;")
    lines.append(hook("begin", "%ws_other", result="%ws_word"))
    lines.append("setp.eq.u32 %ws_test, %ws_word, 0; @%ws_test bra $ws_begun;")
    for index, each in enumerate(variables):
        lines.append(f"mov.u32 %ws_word, {each.name};")
        lines.append(f"call __ws_place_variable, ({index}, %ws_word);")
    lines.append("$ws_begun: }")
    if program.array_atomics:
        lines.append(hook("no_element"))
    if program.copies:
        lines.append(f".local .align 16 .b8 __ws_copies[{layout.COPIES_BYTES}];")
        lines.append("mov.u32 %ws_word, __ws_copies;" + hook("no_copies", "%ws_word"))
    return "\n".join(lines)


class _Rewriter:
    def __init__(self, context: Context, sites: dict[int, list[int]], nodes: Iterator[int]) -> None:
        """Share `nodes`, the instruction counter, between the rewriters of all functions."""
        self._context, self._sites, self._nodes = context, sites, nodes
        accesses, barriers = Accesses(context), Barriers(context)
        self._roles: dict[Role, Callable[[int, Site, str], str]] = {
            Role.ACCESS: accesses.access,
            Role.COPY_GROUP: accesses.copy_group,
            Role.HOLD: accesses.hold,
            Role.FENCE: barriers.fence,
            Role.BARRIER: barriers.barrier,
            Role.NAMED_SYNC: barriers.named_sync,
            Role.NAMED_ARRIVE: barriers.named_arrive,
            Role.WARP_SYNC: barriers.warp_sync,
            Role.ARRIVE: barriers.mbarrier,
            Role.DEPART: barriers.mbarrier,
            Role.UNMODELLED: lambda number, site, inner: inner,
        }

    def function(
        self, function: tree.Function, around: Callable[[Rewriter], Rewriter]
    ) -> tree.Function:
        context = self._context
        prologue = REGISTERS + (
            _prologue(context.plan.program) if context.in_entry else LOAD_COPY * context.quick
        )
        body = rewritten(function.body or tree.Scope(()), around(self._statement))
        if context.quick:
            body = with_copy_reloads(body, write_back=context.quick_barriers)
        return replace(function, body=tree.Scope((*statements(prologue), *body.statements)))

    def _statement(self, statement: tree.Statement) -> list[tree.Statement]:
        if isinstance(statement, tree.Variable):
            self._context.declare(statement)
        if not isinstance(statement, tree.Instruction):
            return [statement]
        node, plan, program = next(self._nodes), self._context.plan, self._context.plan.program
        if statement.opcode == "setmaxnreg":  # it would wait for registers that no warp releases
            return []
        original = text = render_instruction(replace(statement, guard=None))
        for number in self._sites.get(node, ()):
            site = program.sites[number]
            if plan.checked or site.role in (Role.BARRIER, Role.NAMED_SYNC):
                text = self._roles[site.role](number, site, text)
            if number in program.early_exit_sites:
                last = plan.tags[number] if program.barriers_before(number) else 0
                text += f"mov.u32 %ws_last, {last};"
            if site.role in _BARRIER_ROLES and program.copies and statement.opcode != "call":
                text += hook("check_copies", 2**32 - 1)
        if program.early_exit_sites and node in program.flow.exits:
            text = STORE_COPY * self._context.quick_barriers + hook("exit", "%ws_last") + text
        if statement.opcode == "trap" or callee_of(statement) == "__assertfail":
            text = "fence.acq_rel.sys;" + text
        if tree.Name("%dynamic_smem_size") in statement.operands:
            own = text.replace("%dynamic_smem_size", "%ws_word")
            text = "call (%ws_word), __ws_dynamic_bytes, ();" + own
        if text == original:
            return [statement]
        if guard := statement.guard:
            skipping = render_operand(replace(guard, negated=not guard.negated))
            text = f"@{skipping} bra $ws_skip; {text} $ws_skip:"
        return statements(f"{{ {text} }}")
