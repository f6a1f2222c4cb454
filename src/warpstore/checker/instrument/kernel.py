"""A kernel with hooks at its sites. Every other instruction passes through."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from warpstore.checker import layout
from warpstore.checker.analysis.normalization import rewritten
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Role, Site, callee_of
from warpstore.checker.instrument.accesses import Accesses
from warpstore.checker.instrument.barriers import Meetings
from warpstore.checker.instrument.library import link
from warpstore.checker.instrument.registers import LOAD_COPY, STORE_COPY, keeping_the_copy
from warpstore.checker.instrument.snippets import (
    CONFIG,
    REGISTERS,
    Surroundings,
    hook,
    spell,
    statements,
)
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction

_MEETINGS = Role.BARRIER, Role.NAMED_SYNC, Role.WARP_SYNC, Role.DEPART
# These would limit the hooks' registers too.
_REGISTER_LIMITS = ("maxnreg", "minnctapersm", "maxnctapersm")


def rewrite(plan: Plan, registers: int, most_quick: int, *, lone_lanes: bool) -> tree.Module:
    """The kernel takes one more parameter, a `Config`, and has up to `registers` a thread.

    Quick checks are copied into it if that takes no more than `most_quick` copies. With
    `lone_lanes`, `activemask` gives each lane only itself, as it is always free to.
    """
    program, nodes = plan.program, itertools.count()
    quick = len(plan.checked) + len(program.having(Role.BARRIER, Role.WARP_SYNC)) <= most_quick
    sites: dict[int, list[int]] = defaultdict(list)
    for number, node in program.nodes.items():
        sites[node].append(number)
    functions = program.flow.functions
    if lone_lanes:
        functions = [
            replace(e, body=rewritten(e.body or tree.Scope(()), _alone)) for e in functions
        ]
    changed = {
        each.name: _Rewriter(Surroundings(plan, each, quick), sites, nodes).function(each)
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


def _alone(statement: tree.Statement) -> list[tree.Statement]:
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
    def __init__(self, at: Surroundings, sites: dict[int, list[int]], nodes: Iterator[int]) -> None:
        """`nodes` numbers the instructions, and runs on from one function to the next."""
        self._at, self._sites, self._nodes = at, sites, nodes
        accesses, meetings = Accesses(at), Meetings(at)
        self._roles: dict[Role, Callable[[int, Site, str], str]] = {
            Role.ACCESS: accesses.access,
            Role.COPY_GROUP: accesses.copy_group,
            Role.HOLD: accesses.hold,
            Role.FENCE: meetings.fence,
            Role.BARRIER: meetings.barrier,
            Role.NAMED_SYNC: meetings.named_sync,
            Role.NAMED_ARRIVE: meetings.named_arrive,
            Role.WARP_SYNC: meetings.warp_sync,
            Role.ARRIVE: meetings.meet,
            Role.DEPART: meetings.meet,
            Role.UNMODELLED: lambda number, site, inner: inner,
        }

    def function(self, function: tree.Function) -> tree.Function:
        at = self._at
        opening = REGISTERS + (_prologue(at.plan.program) if at.in_entry else LOAD_COPY * at.quick)
        body = rewritten(function.body or tree.Scope(()), self._statement)
        if at.quick:
            body = keeping_the_copy(body, runs_ahead=at.quick_barriers)
        return replace(function, body=tree.Scope((*statements(opening), *body.statements)))

    def _statement(self, statement: tree.Statement) -> list[tree.Statement]:
        if isinstance(statement, tree.Variable):
            self._at.declare(statement)
        if not isinstance(statement, tree.Instruction):
            return [statement]
        node, plan, program = next(self._nodes), self._at.plan, self._at.plan.program
        if statement.opcode == "setmaxnreg":  # it would wait for registers that no one gives up
            return []
        original = text = render_instruction(replace(statement, guard=None))
        for number in self._sites.get(node, ()):
            site = program.sites[number]
            if plan.checked or site.role in (Role.BARRIER, Role.NAMED_SYNC):
                text = self._roles[site.role](number, site, text)
            if number in program.straggling:
                last = plan.tags[number] if program.barriers_before(number) else 0
                text += f"mov.u32 %ws_last, {last};"
            if site.role in _MEETINGS and program.copies and statement.opcode != "call":
                text += hook("check_copies", 2**32 - 1)
        if program.straggling and node in program.flow.exits:
            text = STORE_COPY * self._at.quick_barriers + hook("exit", "%ws_last") + text
        if statement.opcode == "trap" or callee_of(statement) == "__assertfail":
            text = "fence.acq_rel.sys;" + text
        if tree.Name("%dynamic_smem_size") in statement.operands:
            own = text.replace("%dynamic_smem_size", "%ws_word")
            text = "call (%ws_word), __ws_dynamic_bytes, ();" + own
        if text == original:
            return [statement]
        if guard := statement.guard:
            skipping = spell(replace(guard, negated=not guard.negated))
            text = f"@{skipping} bra $ws_skip; {text} $ws_skip:"
        return statements(f"{{ {text} }}")
