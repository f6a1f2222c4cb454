"""The instrumentation of fences and barriers."""

from warpstore.checker.analysis.sites import Role, Site, callee_of
from warpstore.checker.instrument.snippets import Context, hook, render_operand
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction


class Barriers:
    """Each public method takes a site's number, the site and its PTX, and returns new PTX."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # Lanes can synchronise from different instructions, so all must use the same hook.
        program = context.plan.program
        self._whole_warps_only = all(
            program.sites[each].total and program.flow.owners[program.nodes[each]].kind == "entry"
            for each in program.sites_with(Role.WARP_SYNC)
        )

    def fence(self, number: int, site: Site, inner: str) -> str:
        return inner + hook("fence", self._context.plan.tags[number]) * self._context.plan.releases

    def barrier(self, number: int, site: Site, inner: str) -> str:
        details = (
            self._context.plan.tags[number],
            int(site.total and self._context.plan.program.may_diverge),
        )
        waiting = _unaligned(site.instruction)
        if self._context.quick_barriers:
            after = hook("quick_after_barrier", *details, self._context.thread_shift)
            return hook("quick_before_barrier", *details) + waiting + after
        return hook("before_barrier", *details) + waiting + hook("after_barrier", *details)

    def named_sync(self, number: int, site: Site, inner: str) -> str:
        start = int("red" in site.instruction.modifiers)
        name, count = map(render_operand, site.instruction.operands[start : start + 2])
        count = "0" if self._context.plan.program.sites_with(Role.NAMED_ARRIVE) else count
        details = "%ws_word", "%ws_other", self._context.plan.tags[number]
        return f"""
            mov.b32 %ws_word, {name}; mov.b32 %ws_other, {count};
            {hook("before_named", *details)} {_unaligned(site.instruction)}
            {hook("after_named", *details)}
        """

    def named_arrive(self, number: int, site: Site, inner: str) -> str:
        name = render_operand(site.instruction.operands[0])
        return hook("arrive_named", name, self._context.plan.tags[number]) + _unaligned(
            site.instruction
        )

    def warp_sync(self, number: int, site: Site, inner: str) -> str:
        if self._context.quick and self._whole_warps_only:
            return hook("quick_warp", self._context.plan.tags[number])
        return hook(
            "warp", render_operand(site.instruction.operands[0]), self._context.plan.tags[number]
        )

    def mbarrier(self, number: int, site: Site, inner: str) -> str:
        """Instrument an mbarrier's arrive or wait, or redirect `malloc` and `free` to hooks."""
        if not site.address:
            callee = callee_of(site.instruction)
            return inner.replace(f" {callee},", f" __ws_{callee},")
        address, departs = self._context.address(site, generic=True), site.role is Role.DEPART
        mbarrier = hook("mbarrier", "%ws_address", int(departs), self._context.plan.tags[number])
        if not departs:
            return address + mbarrier + inner
        return f"{address} {inner} @{render_operand(site.instruction.operands[0])} {mbarrier}"


def _unaligned(barrier: tree.Instruction) -> str:
    """Return the barrier's unaligned form. Hooks diverge a warp, which can hang an aligned one."""
    modifiers = tuple(each for each in barrier.modifiers if each != "aligned")
    return render_instruction(tree.Instruction("barrier", modifiers, barrier.operands))
