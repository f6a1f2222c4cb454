"""What goes around loads, stores, atomics and copies."""

from dataclasses import replace

from warpstore.checker import layout
from warpstore.checker.analysis.sites import Role, Site, idle_rule
from warpstore.checker.instrument.snippets import CONFIG, Surroundings, hook, spell
from warpstore.checker.layout import Space
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction

# An attempt lies between these, and %ws_other counts those that have failed.
_ATTEMPT = "mov.u32 %ws_other, 0; $ws_again:"
_AGAIN = "setp.ne.u32 %ws_test, %ws_other, 0; @%ws_test bra $ws_again;"


class Accesses:
    """Each method takes a site, its number and its instruction as text, and gives text."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._at = surroundings

    def access(self, number: int, site: Site, inner: str) -> str:
        if number in self._at.plan.program.array_atomics:
            operands = map(spell, site.instruction.operands[1:])
            return hook("array_atomic", *operands, self._at.plan.tags[number])
        if number not in self._at.plan.tracked:
            return self._checked(number, site, inner)
        track = self._tracked_update if site.writes else self._tracked_read
        tracked = self._at.address(site, generic=True) + track(number, site)
        if self._at.plan.releases or not self._at.quick:
            return tracked
        # Only the first events of such a kernel are tracked.
        return f"""
            {hook("quick_is_untracked", result="%ws_word")}
            setp.ne.u32 %ws_test, %ws_word, 0; @%ws_test bra $ws_untracked;
            {{ {tracked} }} bra $ws_accessed;
            $ws_untracked: {self._checked(number, site, inner)}
            $ws_accessed:
        """

    def hold(self, number: int, site: Site, inner: str) -> str:
        if not self._at.plan.program.array_atomics:
            return inner
        return hook("hold_element", spell(site.instruction.operands[1]))

    def copy_group(self, number: int, site: Site, inner: str) -> str:
        """An mbarrier that is told of copies ends for no one before they do."""
        action = site.instruction.modifiers[1]
        unfinished = spell(site.instruction.operands[0]) if action == "wait_group" else 0
        commit = hook("commit_copies") * (action != "wait_group")
        wait = hook("check_copies", unfinished) * (action != "commit_group")
        return (commit + wait) * bool(self._at.plan.program.copies) + inner

    def _checked(self, number: int, site: Site, inner: str) -> str:
        tag = self._at.plan.tags[number]
        if number not in self._at.plan.checked:
            return inner
        if site.space == "array":
            return hook("array", *map(spell, site.instruction.operands[1:]), tag)
        check = self._at.address(site, generic=site.space == "generic")
        if site.space == "shared":
            check += "cvt.u32.u64 %ws_word, %ws_address;"
        where = "%ws_word" if site.space == "shared" else "%ws_address"
        if site.instruction.opcode == "cp":
            return check + self._copy(site, where, tag) + inner
        if quick := self._quick_check(number, site, where):
            return check + quick + inner
        if site.lanes < 32:
            check += f"mov.u32 %ws_other, %laneid; setp.lt.u32 %ws_test, %ws_other, {site.lanes};"
            check += "@%ws_test "
        return check + hook(site.space, where, site.nbytes, tag) + inner

    def _quick_check(self, number: int, site: Site, where: str) -> str:
        """Nothing if the site cannot have one."""
        shift = self._at.plan.granule_shifts[
            Space.SHARED if site.space == "shared" else Space.GLOBAL
        ]
        details = where, site.nbytes, self._at.plan.tags[number], shift, self._at.thread_shift
        if not self._at.quick or site.nbytes > 1 << shift or site.lanes < 32:
            return ""
        if site.space == "shared":
            return hook("quick_warp_read" if self._with_warp(number) else "quick_shared", *details)
        for index, window in enumerate(self._at.plan.windows):
            if (
                site.space == "global"
                and self._at.in_entry
                and window in self._at.plan.checked[number]
            ):
                fields = {f"%ws_window{n}": index * layout.WINDOW_BYTES + 8 * n for n in range(3)}
                loads = (f"ld.param.u64 {name}, [{CONFIG}+{at}];" for name, at in fields.items())
                return "".join(loads) + hook("quick_global", *details, *fields)
        return ""

    def _with_warp(self, number: int) -> bool:
        """Whether it is a read that only whole barriers and whole warps' meetings can order."""
        plan = self._at.plan
        site, tight = plan.program.sites[number], not plan.tags[number] & layout.LOOSE_NEAR
        plain_read = not site.writes and not site.strength
        meets = bool(plan.program.having(Role.WARP_SYNC))
        return plain_read and tight and meets and self._at.in_entry and not plan.keeps_sites

    def _copy(self, site: Site, where: str, tag: int) -> str:
        """A further operand counts the bytes to read, or is a predicate that says to read none."""
        if site.writes:
            return hook("copy", where, site.nbytes, tag)
        operands = site.instruction.operands[
            3 : -1 if "L2::cache_hint" in site.instruction.modifiers else None
        ]
        count = spell(operands[0]) if operands else str(site.nbytes)
        if (declared := self._at.declaration(count)) and declared.type == "pred":
            return f"@!{count} " + hook("global", where, site.nbytes, tag)
        return f"min.u32 %ws_word, {count}, {site.nbytes};" + hook("global", where, "%ws_word", tag)

    def _tracked_read(self, number: int, site: Site) -> str:
        """It may run twice, so it must not overwrite the register that holds its address."""
        kept = [m for m in site.instruction.modifiers if not m.startswith(("global", "shared"))]
        target, _, *rest = site.instruction.operands
        read = tree.Instruction("ld", tuple(kept), (target, tree.Address("%ws_address"), *rest))
        details = "%ws_address", site.nbytes, self._at.plan.tags[number]
        return f"""
            {_ATTEMPT} {hook("before_read", *details, "%ws_other", result="%ws_stripe")}
            {render_instruction(read)}
            {hook("after_read", *details, "%ws_stripe", "%ws_other", result="%ws_other")} {_AGAIN}
        """

    def _tracked_update(self, number: int, site: Site) -> str:
        instruction, observes = site.instruction, number in self._at.plan.observing
        details = "%ws_address", site.nbytes, self._at.plan.tags[number]
        rule = idle_rule(site) if observes else layout.Idle.NEVER
        operand, idle = "mov.b64 %ws_value, 0;", ""
        if rule:
            result, _, source = map(spell, instruction.operands[:3])
            operand, answer = f"mov.b64 %ws_value, {source};", "%ws_value"
            if site.nbytes == 4:
                operand = f"mov.b32 %ws_word, {source}; cvt.u64.u32 %ws_value, %ws_word;"
                answer = "%ws_word"
            kept = f"@%ws_test mov.b{8 * site.nbytes} {result}, {answer};" * (result != "_")
            idle = f"setp.eq.u32 %ws_test, %ws_outcome, 1; cvt.u32.u64 %ws_word, %ws_value; {kept}"
        attempt = *details, int(rule), "%ws_value", "%ws_other"
        ending = int(observes), "%ws_value", "%ws_stripe", "%ws_outcome", "%ws_other"
        return f"""
            .param .align 8 .b8 __ws_update[16]; .reg .b32 %ws_outcome;
            {_ATTEMPT} {operand} {hook("before_update", *attempt, result="__ws_update")}
            ld.param.b64 %ws_value, [__ws_update]; ld.param.b32 %ws_stripe, [__ws_update+8];
            ld.param.b32 %ws_outcome, [__ws_update+12];
            {idle} setp.eq.u32 %ws_test, %ws_outcome, 0;
            @%ws_test {render_instruction(replace(instruction, guard=None))}
            {hook("after_update", *details, *ending, result="%ws_other")} {_AGAIN}
        """
