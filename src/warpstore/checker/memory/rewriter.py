"""Puts guards around a kernel's instructions, outside whatever another rewriter makes of them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from warpstore.checker.analysis.normalization import (
    Rewriter,
    rewritten,
    with_functions,
    with_register_limit,
)
from warpstore.checker.analysis.sites import Shape, callee_of
from warpstore.checker.instrument.collectives import with_outlined_collectives
from warpstore.checker.instrument.library import inlined, link
from warpstore.checker.instrument.snippets import parse_snippet, render_operand
from warpstore.checker.memory import layout, operations
from warpstore.checker.memory.accesses import BY_ROWS, Access
from warpstore.checker.memory.layout import Event
from warpstore.checker.memory.plan import GuardPlan
from warpstore.checker.memory.snippets import (
    HAS_FAILED,
    PARAMETER,
    REGISTERS,
    SKIPPED,
    Snippets,
    deferred,
)
from warpstore.checker.memory.taint import Taint
from warpstore.ptx import tree

_SOURCE = Path(__file__).with_name("guards.cu")
# What a guard needs in any function: its register, its type and its offset in the header.
_PASSED = (("%wg_area", "b64", 0), ("%wg_table", "b64", 8), ("%wg_dynamic", "b32", 16))
# A call would serialise the first, and could need more registers than the second leaves.
_WITHOUT_CALLS = {"wgmma", "setmaxnreg"}
_DYNAMIC_SIZE = tree.Name("%dynamic_smem_size")


class GuardRewriter:
    """Rewrites one module: pass every function through `around`, in order, and then `finish`."""

    has_failed = HAS_FAILED

    def __init__(self, plan: GuardPlan, is_emulated: bool, *, in_shared: bool = True) -> None:
        def kept(accesses: Iterable[Access]) -> list[Access]:
            return [each for each in accesses if in_shared or each.site.space != "shared"]

        self._plan, self._program = plan, plan.accesses.program
        self._snippets, self._taint = Snippets(plan, is_emulated), Taint(plan)
        self._is_emulated = is_emulated
        self._nodes = itertools.count()
        self._bounded: dict[int, list[Access]] = defaultdict(list)
        for each in kept(plan.bounded):
            self._bounded[each.node].append(each)
        self._reads = {each.node: each for each in kept(plan.reads)}
        self._marks = {each.node: each for each in kept(plan.marks)}
        flow = self._program.flow
        self._inlines = self._needs_inlining()
        # The functions that get the header as further parameters.
        is_passed = plan.accesses.has_only_direct_calls
        self._callees = {each.name for each in flow.functions[1:] if is_passed}

    def alone(self, registers: int | None) -> tree.Module:
        """Return the module with only these guards, and at most so many registers a thread."""
        changed = {}
        for function in self._program.flow.functions:
            body = rewritten(function.body or tree.Scope(()), self.around(self._unchanged))
            changed[function.name] = replace(function, body=body)
        if registers:
            entry = self._program.entry
            changed[entry] = with_register_limit(changed[entry], registers)
        module = with_functions(self._program.module, changed)
        # Only these guards call a hook in a correct kernel, which can leave a warp diverged.
        diverges = (self._plan.looks_up or self._plan.reads) and not self._inlines
        is_outlined = diverges and not self._is_emulated
        return self.finish(with_outlined_collectives(module) if is_outlined else module)

    def around(self, inner: Rewriter) -> Rewriter:
        """Return a rewriter that guards what `inner` makes, so a skipped access skips that too."""

        def rewrite(statement: tree.Statement) -> Iterable[tree.Statement]:
            if not isinstance(statement, tree.Instruction):
                return inner(statement)
            before, after = self._guards(node := next(self._nodes), statement)
            name = self._program.flow.owners[node].name
            if _DYNAMIC_SIZE in statement.operands and name in {
                self._program.entry,
                *self._callees,
            }:
                own = tree.Name("%wg_dynamic")
                operands = tuple(own if e == _DYNAMIC_SIZE else e for e in statement.operands)
                statement = replace(statement, operands=operands)
            if not before and not after:
                return inner(statement)
            made = tree.Scope(tuple(inner(statement)))
            if self._is_skipped_within(node):
                made = rewritten(
                    made, functools.partial(self._unless_failed, self._bounded[node][0])
                )
            return [tree.Scope((*self._parse(before), *made.statements, *self._parse(after)))]

        return rewrite

    def without_shared(self) -> "GuardRewriter":
        return GuardRewriter(self._plan, self._is_emulated, in_shared=False)

    def finish(self, module: tree.Module) -> tree.Module:
        """Give the kernel its last parameter and its prologue, and link the slow paths."""
        items = (self._function(e) if isinstance(e, tree.Function) else e for e in module.items)
        return link(tree.Module(tuple(items)), _SOURCE)

    def _unchanged(self, statement: tree.Statement) -> list[tree.Statement]:
        """Keep a statement, unless it would leave too few registers for the hooks of boxes."""
        is_limit = isinstance(statement, tree.Instruction) and statement.opcode == "setmaxnreg"
        is_dropped = is_limit and any(each.site.shape is Shape.BOX for each in self._plan.bounded)
        return [] if is_dropped else [statement]

    def _needs_inlining(self) -> bool:
        code = self._program.flow.code
        return not self._is_emulated and any(each.opcode in _WITHOUT_CALLS for each in code)

    def _guards(self, node: int, instruction: tree.Instruction) -> tuple[str, str]:
        """Return the PTX that goes before an instruction, and after it."""
        snippets, guard = self._snippets, instruction.guard
        used = self._plan.uses.sinks.get(node, [])
        deciding = [name for name in used if guard and name == guard.name]
        before = self._report_use(node, [name for name in used if name not in deciding])
        before, after = before + self._taint.update(node), ""
        checks = "".join(
            snippets.locate(e) + snippets.bounds(e) for e in self._bounded.get(node, ())
        )
        before += deferred(checks) if self._is_skipped_within(node) else checks
        read, mark = self._reads.get(node), self._marks.get(node)
        if shadowed := read or mark:
            before += snippets.locate(shadowed)
        if read and read.site.writes:
            before += snippets.test(read, ["%wg_other"])
        elif read:
            target = instruction.operands[0]
            lanes = target.items if isinstance(target, tree.Vector) else [target]
            after += snippets.test(read, [self._taint.bit(node, each) for each in lanes])
        if mark:
            before += snippets.mark(mark)
        if checks and not self._is_skipped_within(node):
            after += f"bra $wg_done; {SKIPPED}: {operations.stand_in(instruction)}"
        if guard and (before or after):
            skipping = render_operand(replace(guard, negated=not guard.negated))
            before = f"@{skipping} bra $wg_done; {before}"
        return self._report_use(node, deciding) + before, after + "$wg_done:" * bool(
            before or after
        )

    def _is_skipped_within(self, node: int) -> bool:
        """Return whether a failed guard changes only the instruction, and leaves the race hooks.

        Those count an mbarrier's bytes, and a warp's rows are accessed by all its lanes together.
        """
        instruction = self._program.flow.code[node]
        is_needed = instruction.opcode in BY_ROWS or operations.mbarrier_of(instruction)
        return node in self._bounded and bool(is_needed)

    def _unless_failed(self, access: Access, statement: tree.Statement) -> Iterable[tree.Statement]:
        instruction = access.site.instruction
        if (
            not isinstance(statement, tree.Instruction)
            or statement.mnemonic != instruction.mnemonic
        ):
            return [statement]
        if instruction.opcode in BY_ROWS:
            return self._parse(self._snippets.redirected(access))
        stand_in = operations.stand_in(instruction)
        before = self._parse(f"@!%wg_fails bra $wg_made; {stand_in} bra $wg_over; $wg_made:")
        return [tree.Scope((*before, statement, tree.Label("$wg_over")))]

    def _report_use(self, node: int, names: list[str]) -> str:
        if not names:
            return ""
        return f"""{{
            {self._taint.is_used(node, names)} @!%wg_test bra $wg_unused;
            mov.u64 %wg_wide, 0; {self._snippets.report(node, Event.USED, "%wg_wide")} $wg_unused:
        }}"""

    def _function(self, function: tree.Function) -> tree.Function:
        if function.name == self._program.entry:
            nbytes = layout.HEADER.size + layout.BOUNDS.size * len(self._plan.pointers)
            added = [tree.Variable("param", "b8", PARAMETER, shape=(nbytes,), align=8)]
            prologue = "".join(f"ld.param.{t} {r}, [{PARAMETER}+{at}];" for r, t, at in _PASSED)
            prologue += self._taint.declarations() + self._clear_shadows()
        elif function.name in self._callees:
            added = [tree.Variable("param", t, f"{PARAMETER}_{at}") for _, t, at in _PASSED]
            prologue = "".join(f"ld.param.{t} {r}, [{PARAMETER}_{at}];" for r, t, at in _PASSED)
        else:
            return function
        function = replace(function, parameters=(*function.parameters, *added))
        if not function.body:
            return function
        body = rewritten(function.body, self._pass_header).statements
        return replace(function, body=tree.Scope((*self._parse(REGISTERS + prologue), *body)))

    def _pass_header(self, statement: tree.Statement) -> list[tree.Statement]:
        if not isinstance(statement, tree.Instruction) or statement.opcode != "call":
            return [statement]
        if callee_of(statement) not in self._callees:
            return [statement]
        *operands, last = statement.operands
        if not isinstance(last, tree.Arguments):
            operands, last = [*operands, last], tree.Arguments(())
        passed = tree.Arguments((*last.items, *(tree.Name(name) for name, _, _ in _PASSED)))
        return [replace(statement, operands=(*operands, passed))]

    def _clear_shadows(self) -> str:
        """Return the prologue that zeroes the shadow of shared memory, if the block has room."""
        if not self._plan.shadowed:
            return ""
        return f"""
            ld.param.u32 %wg_offset, [{PARAMETER}+20]; ld.param.u32 %wg_bytes, [{PARAMETER}+24];
            setp.ne.u32 %wg_has_shadows, %wg_bytes, 0;
            mov.u32 %wg_shadows, __ws_shared_shadow; add.u32 %wg_shadows, %wg_shadows, %wg_offset;
            call __ws_guard_clear, (%wg_offset, %wg_bytes);
            barrier.sync 0;
        """

    def _parse(self, text: str) -> tuple[tree.Statement, ...]:
        return rewritten(parse_snippet(text), self._inline).statements

    def _inline(self, statement: tree.Statement) -> list[tree.Statement]:
        match statement:
            case tree.Instruction("call"):
                hook = callee_of(statement).removeprefix("__ws_guard_")
                if hook == "clear" or (self._inlines and not hook.startswith("box")):
                    return [inlined(statement, _SOURCE)]
        return [statement]
