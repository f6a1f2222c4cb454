"""Inserts hooks at a kernel's sites, and leaves every other instruction unchanged."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol, Self

from warpstore.checker import layout
from warpstore.checker.analysis.normalization import (
    Rewriter,
    rewritten,
    with_functions,
    with_register_limit,
)
from warpstore.checker.analysis.plan import Plan
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Role, Site, callee_of
from warpstore.checker.instrument import coarse
from warpstore.checker.instrument.accesses import Accesses
from warpstore.checker.instrument.barriers import Barriers
from warpstore.checker.instrument.collectives import with_outlined_collectives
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
from warpstore.checker.instrument.transfers import Transfers
from warpstore.checker.layout import Feature, Queue
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction


class Guards(Protocol):
    """Memory guards, which go outside the hooks."""

    has_failed: str  # a predicate: whether one has failed in this thread

    def around(self, inner: Rewriter) -> Rewriter:
        """Wrap the rewriting of one function. It is called for each, in order."""

    def without_shared(self) -> Self:
        """Return guards for another copy of the entry, which leave shared memory alone."""


def instrument(
    plan: Plan,
    features: Feature,
    registers: int,
    max_inlined: int,
    guards: Guards | None = None,
    symmetric: bool = False,
    *,
    for_gpu: bool,
) -> tree.Module:
    """Return the instrumented module.

    The kernel gains a last parameter, a `Config`, and uses at most `registers` per thread.
    Fast-path checks are inlined if there are at most `max_inlined` of them. With `symmetric`, the
    entry gets a second copy of its code, as device/symmetry.cuh explains.
    """
    program, nodes = plan.program, itertools.count()
    quick = len(plan.checked) + len(program.sites_with(Role.BARRIER, Role.WARP_SYNC)) <= max_inlined
    quick &= Feature.THREADS_IN_ARENA not in features
    changed = {}
    for function in program.flow.functions:
        context = Context(plan, function, quick, features)
        has_copy = symmetric and context.in_entry
        body = _Rewriter(context, nodes, guards, counts_exits=has_copy).body(function)
        if has_copy:
            reduced = Context(plan.without_shared(), function, quick, features)
            others = guards and guards.without_shared()
            body = _either(
                body, _Rewriter(reduced, itertools.count(), others).body(function), features
            )
        start = statements(_prologue(context, has_copy), features)
        changed[function.name] = replace(function, body=tree.Scope((*start, *body.statements)))
    entry = with_register_limit(changed[program.entry], registers)
    config = tree.Variable("param", "b8", CONFIG, shape=(layout.CONFIG.size,), align=8)
    changed[entry.name] = replace(entry, parameters=(*entry.parameters, config))
    module = with_functions(program.module, changed)
    return link(with_outlined_collectives(module) if for_gpu else module, features=features)


def _either(whole: tree.Scope, reduced: tree.Scope, features: Feature) -> tree.Scope:
    """Return code that runs one of two copies of a body. They share their outermost variables."""
    declared = [each for each in whole.statements if isinstance(each, tree.Variable)]
    first, second = (
        tree.Scope(tuple(each for each in body.statements if not isinstance(each, tree.Variable)))
        for body in (whole, reduced)
    )
    choice = hook("quick_skips_shared", result="%ws_word")
    choice += "setp.ne.u32 %ws_test, %ws_word, 0; @%ws_test bra.uni $ws_reduced;"
    start = statements(choice, features)
    return tree.Scope((*declared, *start, first, tree.Label("$ws_reduced"), second))


def _prologue(context: Context, symmetric: bool) -> str:
    text = REGISTERS
    text += (
        _begin(context.plan.program, symmetric) if context.in_entry else LOAD_COPY * context.quick
    )
    if coarse.is_inlined(context):
        text += coarse.REGISTERS + hook("quick_find_coarse") + hook("quick_coarse_times")
    return text


def _begin(program: Program, symmetric: bool) -> str:
    variables = program.shared_variables[: layout.SHARED_VARIABLES]
    lines = ["{ mov.u32 %ws_other, -1;"]
    for each in variables:
        lines.append(f"mov.u32 %ws_word, {each.name}; min.u32 %ws_other, %ws_other, %ws_word;")
    lines.append(hook("begin", "%ws_other", int(symmetric), result="%ws_word"))
    lines.append("setp.eq.u32 %ws_test, %ws_word, 0; @%ws_test bra $ws_begun;")
    for index, each in enumerate(variables):
        lines.append(f"mov.u32 %ws_word, {each.name};")
        lines.append(f"call __ws_place_variable, ({index}, %ws_word);")
    lines.append("$ws_begun: }")
    if program.array_atomics:
        lines.append(hook("no_element"))
    return "\n".join(lines)


class _Rewriter:
    def __init__(
        self,
        context: Context,
        nodes: Iterator[int],
        guards: Guards | None,
        *,
        counts_exits: bool = False,
    ) -> None:
        """Share `nodes`, the instruction counter, between the rewriters of all functions."""
        self._context, self._nodes, self._guards = context, nodes, guards
        self._counts_exits = counts_exits
        self._has_coarse_registers = coarse.is_inlined(context)
        transfers, barriers = Transfers(context), Barriers(context)
        accesses = Accesses(context, transfers)

        def signal(number: int, site: Site, inner: str) -> str:
            method = barriers.arrive_after_copies if site.queue is Queue.COPIES else transfers.copy
            return method(number, site, inner)

        self._roles: dict[Role, Callable[[int, Site, str], str]] = {
            Role.ACCESS: accesses.access,
            Role.GROUP: transfers.group,
            Role.SIGNAL: signal,
            Role.PROXY_FENCE: barriers.proxy_fence,
            Role.MBARRIER: barriers.mbarrier,
            Role.HEAP: barriers.heap,
            Role.HOLD: accesses.hold,
            Role.FENCE: barriers.fence,
            Role.BARRIER: barriers.barrier,
            Role.NAMED_SYNC: barriers.named,
            Role.NAMED_ARRIVE: barriers.named,
            Role.WARP_SYNC: barriers.warp_sync,
            Role.ARRIVE: barriers.arrive,
            Role.DEPART: barriers.depart,
            Role.UNMODELLED: lambda number, site, inner: inner,
        }

    def body(self, function: tree.Function) -> tree.Scope:
        context = self._context
        rewrite = self._guards.around(self._statement) if self._guards else self._statement
        body = rewritten(function.body or tree.Scope(()), rewrite)
        return with_copy_reloads(body, write_back=context.quick_barriers) if context.quick else body

    def _statement(self, statement: tree.Statement) -> list[tree.Statement]:
        if isinstance(statement, tree.Variable):
            self._context.declare(statement)
        if not isinstance(statement, tree.Instruction):
            return [statement]
        node, plan, program = next(self._nodes), self._context.plan, self._context.plan.program
        if statement.opcode == "setmaxnreg":  # it would wait for registers that no warp releases
            return []
        original = text = render_instruction(replace(statement, guard=None))
        if statement.opcode == "wgmma":  # it needs the whole warp, which a hook can leave diverged
            text = "bar.warp.sync 0xffffffff;" + text
        for number in program.sites_at.get(node, ()):
            site = program.sites[number]
            may_be_misused = plan.features or site.role is Role.BARRIER
            if plan.checked or (may_be_misused and plan.judges_barriers):
                text = self._roles[site.role](number, site, text)
            if site.role in (Role.BARRIER, Role.WARP_SYNC) and self._has_coarse_registers:
                text += hook("quick_coarse_times")
            if number in program.early_exit_sites:
                last = plan.tags[number] if program.barriers_before(number) else 0
                text += f"mov.u32 %ws_last, {last};"
        if self._context.features.has_arena and node in program.flow.exits:
            text = hook("leave_arena") + text
        if self._counts_exits and node in program.flow.exits:
            passed = f"@!{self._guards.has_failed} " if self._guards else ""
            text = passed + hook("clean_exit") + text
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
        return statements(f"{{ {text} }}", self._context.features)
