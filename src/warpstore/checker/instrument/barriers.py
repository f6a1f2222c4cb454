"""What goes around fences and barriers."""

from warpstore.checker.analysis.sites import Role, Site, callee_of
from warpstore.checker.instrument.snippets import Surroundings, hook, spell
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction


class Meetings:
    """Each method takes a site, its number and its instruction as text, and gives text."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._at = surroundings
        # Lanes can meet from different instructions, so all must meet in the same way.
        program = surroundings.plan.program
        self._whole_warps_only = all(
            program.sites[each].total and program.flow.owners[program.nodes[each]].kind == "entry"
            for each in program.having(Role.WARP_SYNC)
        )

    def fence(self, number: int, site: Site, inner: str) -> str:
        return inner + hook("fence", self._at.plan.tags[number]) * self._at.plan.releases

    def barrier(self, number: int, site: Site, inner: str) -> str:
        details = self._at.plan.tags[number], int(site.total and self._at.plan.program.may_diverge)
        waiting = _unaligned(site.instruction)
        if self._at.quick_barriers:
            after = hook("quick_after_barrier", *details, self._at.thread_shift)
            return hook("quick_before_barrier", *details) + waiting + after
        return hook("before_barrier", *details) + waiting + hook("after_barrier", *details)

    def named_sync(self, number: int, site: Site, inner: str) -> str:
        start = int("red" in site.instruction.modifiers)
        name, count = map(spell, site.instruction.operands[start : start + 2])
        count = "0" if self._at.plan.program.having(Role.NAMED_ARRIVE) else count
        details = "%ws_word", "%ws_other", self._at.plan.tags[number]
        return f"""
            mov.b32 %ws_word, {name}; mov.b32 %ws_other, {count};
            {hook("before_named", *details)} {_unaligned(site.instruction)}
            {hook("after_named", *details)}
        """

    def named_arrive(self, number: int, site: Site, inner: str) -> str:
        name = spell(site.instruction.operands[0])
        return hook("arrive_named", name, self._at.plan.tags[number]) + _unaligned(site.instruction)

    def warp_sync(self, number: int, site: Site, inner: str) -> str:
        if self._at.quick and self._whole_warps_only:
            return hook("quick_warp", self._at.plan.tags[number])
        return hook("warp", spell(site.instruction.operands[0]), self._at.plan.tags[number])

    def meet(self, number: int, site: Site, inner: str) -> str:
        if not site.address:
            callee = callee_of(site.instruction)
            return inner.replace(f" {callee},", f" __ws_{callee},")
        address, departs = self._at.address(site, generic=True), site.role is Role.DEPART
        meet = hook("meet", "%ws_address", int(departs), self._at.plan.tags[number])
        if not departs:
            return address + meet + inner
        return f"{address} {inner} @{spell(site.instruction.operands[0])} {meet}"


def _unaligned(barrier: tree.Instruction) -> str:
    """Hooks can part a warp's lanes, and an aligned barrier that they reach apart may hang."""
    modifiers = tuple(each for each in barrier.modifiers if each != "aligned")
    return render_instruction(tree.Instruction("barrier", modifiers, barrier.operands))
