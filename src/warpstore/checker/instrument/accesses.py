"""The instrumentation of loads, stores, atomics and `cp.async`."""

from dataclasses import replace

from warpstore.checker import layout
from warpstore.checker.analysis.sites import Role, Shape, Site, no_op_rule
from warpstore.checker.analysis.transfers import matrix_rows, source_size
from warpstore.checker.instrument.coarse import CoarseChecks
from warpstore.checker.instrument.snippets import CONFIG, Context, hook, render_operand
from warpstore.checker.instrument.transfers import Transfers
from warpstore.checker.layout import Feature, Queue, Space
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction

# The start and end of a retry loop. %ws_other counts the failed attempts.
_ATTEMPT = "mov.u32 %ws_other, 0; $ws_again:"
_AGAIN = "setp.ne.u32 %ws_test, %ws_other, 0; @%ws_test bra $ws_again;"


class Accesses:
    """Each public method takes a site's number, the site and its PTX, and returns new PTX."""

    def __init__(self, context: Context, transfers: Transfers) -> None:
        self._context, self._transfers, self._coarse = context, transfers, CoarseChecks(context)

    def access(self, number: int, site: Site, inner: str) -> str:
        if number in self._context.plan.program.array_atomics:
            operands = map(render_operand, site.instruction.operands[1:])
            return hook("array_atomic", *operands, self._context.plan.tags[number])
        if site.is_async and site.queue is not Queue.COPIES:
            return self._transfers.access(number, site, inner)
        if number not in self._context.plan.tracked:
            return self._checked(number, site, inner)
        track = self._tracked_update if site.writes else self._tracked_read
        tracked = self._context.address(site, generic=True) + track(number, site)
        if self._context.plan.releases or not self._context.quick:
            return tracked
        # In a kernel with no release, only the first events are logged.
        return f"""
            {hook("quick_is_untracked", result="%ws_word")}
            setp.ne.u32 %ws_test, %ws_word, 0; @%ws_test bra $ws_untracked;
            {{ {tracked} }} bra $ws_accessed;
            $ws_untracked: {self._checked(number, site, inner)}
            $ws_accessed:
        """

    def hold(self, number: int, site: Site, inner: str) -> str:
        if not self._context.plan.program.array_atomics:
            return inner
        return hook("hold_element", render_operand(site.instruction.operands[1]))

    def _checked(self, number: int, site: Site, inner: str) -> str:
        tag = self._context.plan.tags[number]
        if number not in self._context.plan.checked:
            return inner
        if site.space == "array":
            return hook("array", *map(render_operand, site.instruction.operands[1:]), tag)
        if site.shape is Shape.MATRIX:
            return self._matrix(site, tag) + inner
        check = self._context.address(site, generic=site.space == "generic")
        if site.space == "shared":
            check += "cvt.u32.u64 %ws_word, %ws_address;"
        where = "%ws_word" if site.space == "shared" else "%ws_address"
        if site.is_async:
            check += self._transfers.begin_copy()
            if site.reads:
                return check + self._copy_source(site, where, tag) + inner
        if site.lanes < 32:
            check += f"mov.u32 %ws_other, %laneid; setp.ge.u32 %ws_test, %ws_other, {site.lanes};"
            check += "@%ws_test bra $ws_checked;"
        check += (
            self._coarse.access(number)
            or self._quick_check(number, site, where)
            or hook("remote" if site.remote else site.space, where, site.nbytes, tag)
        )
        return f"{{ {check} $ws_checked: }} {inner}"

    def _quick_check(self, number: int, site: Site, where: str) -> str:
        """Return the inlined fast-path check, or "" if the site cannot have one."""
        shift = self._context.plan.granule_shifts[
            Space.SHARED if site.space == "shared" else Space.GLOBAL
        ]
        details = (
            where,
            site.nbytes,
            self._context.plan.tags[number],
            shift,
            self._context.thread_shift,
        )
        if not self._context.quick or site.nbytes > 1 << shift:
            return ""
        if site.space == "shared" and Feature.PHASES not in self._context.features:
            name = "quick_warp_read" if self._is_warp_read(number) else "quick_shared"
            return hook(name, *details) + self._coarse.mark(number)
        for index, window in enumerate(self._context.plan.windows):
            if (
                site.space == "global"
                and self._context.in_entry
                and window in self._context.plan.checked[number]
            ):
                fields = {f"%ws_window{n}": index * layout.WINDOW_BYTES + 8 * n for n in range(3)}
                loads = (f"ld.param.u64 {name}, [{CONFIG}+{at}];" for name, at in fields.items())
                return "".join(loads) + hook("quick_global", *details, *fields)
        return ""

    def _is_warp_read(self, number: int) -> bool:
        """Return whether it is a plain read that only full block or warp barriers can order."""
        plan = self._context.plan
        site, barrier_only = (
            plan.program.sites[number],
            not plan.tags[number] & layout.SYNC_IN_BLOCK,
        )
        plain_read = not site.writes and not site.strength
        has_warp_sync = bool(plan.program.sites_with(Role.WARP_SYNC))
        return (
            plain_read
            and barrier_only
            and has_warp_sync
            and self._context.in_entry
            and not plan.keeps_sites
            and not self._context.features
        )

    def _matrix(self, site: Site, tag: int) -> str:
        rows, elements, bits = matrix_rows(site)
        stride = next(map(render_operand, site.instruction.operands[2:]), elements)
        return f"""
            {self._context.address(site, generic=True)}
            mul.wide.s32 %ws_value, {stride}, {bits}; shr.s64 %ws_value, %ws_value, 3;
            {hook("matrix", "%ws_address", "%ws_value", rows, elements * bits // 8, tag)}
        """

    def _copy_source(self, site: Site, where: str, tag: int) -> str:
        """Instrument the read of a `cp.async`."""
        count = render_operand(source_size(site.instruction) or tree.Integer(site.nbytes))
        if (declared := self._context.declaration(count)) and declared.type == "pred":
            return f"@!{count} " + hook("global", where, site.nbytes, tag)
        return f"min.u32 %ws_word, {count}, {site.nbytes};" + hook("global", where, "%ws_word", tag)

    def _tracked_read(self, number: int, site: Site) -> str:
        """Instrument a logged read. It may be retried, so it must not clobber its address."""
        kept = [m for m in site.instruction.modifiers if not m.startswith(("global", "shared"))]
        target, _, *rest = site.instruction.operands
        read = tree.Instruction("ld", tuple(kept), (target, tree.Address("%ws_address"), *rest))
        details = "%ws_address", site.nbytes, self._context.plan.tags[number]
        return f"""
            {_ATTEMPT} {hook("before_read", *details, "%ws_other", result="%ws_stripe")}
            {render_instruction(read)}
            {hook("after_read", *details, "%ws_stripe", "%ws_other", result="%ws_other")} {_AGAIN}
        """

    def _tracked_update(self, number: int, site: Site) -> str:
        instruction, observes = site.instruction, number in self._context.plan.observing
        details = "%ws_address", site.nbytes, self._context.plan.tags[number]
        rule = no_op_rule(site) if observes else layout.NoOp.NEVER
        operand, on_no_op = "mov.b64 %ws_value, 0;", ""
        if rule:
            result, _, source = map(render_operand, instruction.operands[:3])
            operand, old_value = f"mov.b64 %ws_value, {source};", "%ws_value"
            if site.nbytes == 4:
                operand = f"mov.b32 %ws_word, {source}; cvt.u64.u32 %ws_value, %ws_word;"
                old_value = "%ws_word"
            kept = f"@%ws_test mov.b{8 * site.nbytes} {result}, {old_value};" * (result != "_")
            on_no_op = (
                f"setp.eq.u32 %ws_test, %ws_outcome, 1; cvt.u32.u64 %ws_word, %ws_value; {kept}"
            )
        attempt = *details, int(rule), "%ws_value", "%ws_other"
        ending = int(observes), "%ws_value", "%ws_stripe", "%ws_outcome", "%ws_other"
        return f"""
            .param .align 8 .b8 __ws_update[16]; .reg .b32 %ws_outcome;
            {_ATTEMPT} {operand} {hook("before_update", *attempt, result="__ws_update")}
            ld.param.b64 %ws_value, [__ws_update]; ld.param.b32 %ws_stripe, [__ws_update+8];
            ld.param.b32 %ws_outcome, [__ws_update+12];
            {on_no_op} setp.eq.u32 %ws_test, %ws_outcome, 0;
            @%ws_test {render_instruction(replace(instruction, guard=None))}
            {hook("after_update", *details, *ending, result="%ws_other")} {_AGAIN}
        """
