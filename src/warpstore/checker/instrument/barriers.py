"""The instrumentation of fences and barriers."""

from warpstore.checker import layout
from warpstore.checker.analysis.sites import Role, Site, callee_of
from warpstore.checker.instrument.snippets import Context, hook, render_operand
from warpstore.checker.layout import Feature, Queue
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction

_PROXY_SPACES = {"global": 1, "shared": 2, "generic": 3}  # a bit for each Space


class Barriers:
    """Each public method takes a site's number, the site and its PTX, and returns new PTX."""

    def __init__(self, context: Context) -> None:
        self._context, self._has_phases = context, Feature.PHASES in context.features
        # Lanes can synchronise from different instructions, so all must use the same hook.
        program = context.plan.program
        self._whole_warps_only = all(
            program.sites[each].total and program.flow.owners[program.nodes[each]].kind == "entry"
            for each in program.sites_with(Role.WARP_SYNC)
        )

    def fence(self, number: int, site: Site, inner: str) -> str:
        plan = self._context.plan
        matters = plan.releases or (self._has_phases and plan.program.has_fenced_barriers)
        return inner + hook("fence", plan.tags[number]) * matters

    def proxy_fence(self, number: int, site: Site, inner: str) -> str:
        plan = self._context.plan
        spaces = _PROXY_SPACES[site.space]
        return inner + hook("proxy_fence", spaces, plan.tags[number]) * bool(
            plan.queues - {Queue.COPIES}
        )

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

    def named(self, number: int, site: Site, inner: str) -> str:
        start, tag = int("red" in site.instruction.modifiers), self._context.plan.tags[number]
        name, count = map(render_operand, site.instruction.operands[start : start + 2])
        # If some threads only arrive, the count does not say how many wait.
        waiting = "1" if self._context.plan.program.sites_with(Role.NAMED_ARRIVE) else "%ws_other"
        waiting = waiting if site.acquires else "0"
        return f"""
            mov.b32 %ws_word, {name}; mov.b32 %ws_other, {count};
            {hook("before_named", "%ws_word", "%ws_other", waiting, tag, result="%ws_stripe")}
            {_unaligned(site.instruction)}
            {hook("after_named", "%ws_word", "%ws_stripe", waiting, tag) * site.acquires}
        """

    def warp_sync(self, number: int, site: Site, inner: str) -> str:
        if self._context.quick and self._whole_warps_only and not self._has_phases:
            return hook("quick_warp", self._context.plan.tags[number])
        return hook(
            "warp", render_operand(site.instruction.operands[0]), self._context.plan.tags[number]
        )

    def heap(self, number: int, site: Site, inner: str) -> str:
        callee = callee_of(site.instruction)
        return inner.replace(f" {callee},", f" __ws_{callee},")

    def arrive(self, number: int, site: Site, inner: str) -> str:
        tag, modifiers = self._context.plan.tags[number], site.instruction.modifiers
        if not site.address:
            return hook("arrive_at_cluster", _form(site), tag) + _unaligned(site.instruction)
        count = next(map(render_operand, site.instruction.operands[2:]), "1")
        counts = ("1", count) if "expect_tx" in modifiers else (count, "0")
        form = _form(site) | layout.DROPS * ("arrive_drop" in modifiers)
        return self._at_mbarrier(site, "update_mbarrier", *counts, form, tag) + inner

    def depart(self, number: int, site: Site, inner: str) -> str:
        tag, operands = self._context.plan.tags[number], site.instruction.operands
        if not site.address:
            return _unaligned(site.instruction) + hook("pass_cluster", tag)
        parity = f"mov.b32 %ws_other, {layout.OWN_PHASE};"
        if "parity" in site.instruction.modifiers:
            parity = f"and.b32 %ws_other, {render_operand(operands[2])}, 1;"
        return f"""
            {inner} @!{render_operand(operands[0])} bra $ws_waiting;
            {parity} {self._at_mbarrier(site, "pass_mbarrier", "%ws_other", _form(site), tag)}
            $ws_waiting:
        """

    def mbarrier(self, number: int, site: Site, inner: str) -> str:
        tag, modifiers = self._context.plan.tags[number], site.instruction.modifiers
        count = render_operand(site.instruction.operands[1])
        if "init" in modifiers:
            return inner + self._at_mbarrier(site, "initialize_mbarrier", count, tag)
        nbytes = f"mul.lo.s32 %ws_other, {count}, {1 if 'expect_tx' in modifiers else -1};"
        update = self._at_mbarrier(site, "update_mbarrier", 0, "%ws_other", _form(site), tag)
        return nbytes + update + inner

    def arrive_after_copies(self, number: int, site: Site, inner: str) -> str:
        """Instrument `cp.async.mbarrier.arrive`. Only with `.noinc` does its arrival count."""
        counts, tag = int("noinc" in site.instruction.modifiers), self._context.plan.tags[number]
        return (
            self._at_mbarrier(site, "update_mbarrier", counts, 0, layout.AFTER_COPIES, tag) + inner
        )

    def _at_mbarrier(self, site: Site, name: str, *arguments: object) -> str:
        # The low half of a generic address of shared memory is its address in the cluster.
        address = self._context.address(site, generic=False) + "cvt.u32.u64 %ws_word, %ws_address;"
        return address + hook(name, "%ws_word", *arguments)


def _form(site: Site) -> int:
    return layout.ORDERS * (site.acquires or site.releases) | layout.MAY_BE_REMOTE * (
        site.remote or site.space == "generic"
    )


def _unaligned(barrier: tree.Instruction) -> str:
    """Return the barrier's unaligned form. Hooks diverge a warp, which can hang an aligned one."""
    modifiers = tuple(each for each in barrier.modifiers if each != "aligned")
    return render_instruction(tree.Instruction("barrier", modifiers, barrier.operands))
