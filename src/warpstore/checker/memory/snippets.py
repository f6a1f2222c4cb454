"""The PTX of the guards. Each function returns text that uses the registers declared here."""

from warpstore.checker.analysis.provenance import Root
from warpstore.checker.analysis.sites import Shape
from warpstore.checker.memory import layout, operations
from warpstore.checker.memory.accesses import Access
from warpstore.checker.memory.layout import Event
from warpstore.checker.memory.plan import GuardPlan
from warpstore.ptx import tree
from warpstore.ptx.printer import render_instruction

PARAMETER = "__ws_guards"
# Only the first two lines' registers stay live between guards.
REGISTERS = """
    .reg .b64 %wg_area, %wg_table; .reg .b32 %wg_dynamic;
    .reg .b32 %wg_shadows; .reg .pred %wg_has_shadows, %wg_has_failed;
    .reg .b64 %wg_address, %wg_start, %wg_end, %wg_wide, %wg_marks, %wg_place;
    .reg .b32 %wg_shared, %wg_variable, %wg_offset, %wg_word, %wg_bytes;
    .reg .pred %wg_is_shared, %wg_inside, %wg_fails, %wg_test, %wg_other;
    mov.pred %wg_has_failed, 0;
"""
HAS_FAILED = "%wg_has_failed"
SKIPPED = "$wg_skipped"  # the label to which a guard branches if its access is not to be made

_WARP_SIZE = 32
_OFFSET_MASK = (1 << layout.SHARED_OFFSET_BITS) - 1


class Snippets:
    def __init__(self, plan: GuardPlan, is_emulated: bool) -> None:
        self._plan, self._is_emulated = plan, is_emulated
        self._program, self._sizes = plan.accesses.program, plan.accesses.sizes

    def report(self, node: int, event: Event, place: str) -> str:
        slot = self._plan.slot(node, event)
        return f"mov.pred {HAS_FAILED}, 1; call __ws_guard_report, (%wg_area, {slot}, {place});"

    def locate(self, access: Access) -> str:
        """Put a global or generic address in %wg_address, and a shared one in %wg_shared."""
        base, offset, space = access.address.base, access.address.offset, access.site.space
        declared = self._program.provenance.spaces.get(base or "")
        if space == "shared":
            move = "cvt.u32.u32" if base and not declared else "mov.u32"
            return f"{move} %wg_shared, {base or 0}; add.s32 %wg_shared, %wg_shared, {offset};"
        move = f"cvta.{declared}.u64" if declared else "mov.u64"
        text = f"{move} %wg_address, {base or 0}; add.s64 %wg_address, %wg_address, {offset};"
        if space == "generic":
            text += """
                isspacep.shared %wg_is_shared, %wg_address;
                cvta.to.shared.u64 %wg_wide, %wg_address; cvt.u32.u64 %wg_shared, %wg_wide;
            """
        return text

    # Bounds

    def bounds(self, access: Access) -> str:
        """Check a located access, and branch to SKIPPED if it is not to be made."""
        size = operations.measure(access, self._plan.accesses, "$wg_checked")
        text = "".join(
            f"{{ {size} {check(access)} $wg_checked: }}"
            for check, applies in (
                (self._in_shared, access.variables),
                (self._in_global, access.roots or access.is_anywhere),
            )
            if applies
        )
        if access.site.lanes == _WARP_SIZE:
            return text
        return f"""{{
            mov.u32 %wg_word, %laneid; setp.ge.u32 %wg_test, %wg_word, {access.site.lanes};
            @%wg_test bra $wg_ignored; {text} $wg_ignored:
        }}"""

    def redirected(self, access: Access) -> str:
        """Return `ldmatrix` or `stmatrix`, with a valid row in each lane that %wg_fails.

        No lane can skip it, and a vote on skipping would be slow beside the race hooks.
        """
        text = f"""
            mov.u32 %wg_word, {access.variables[0]}; add.u32 %wg_word, %wg_word, 15;
            @%wg_fails and.b32 %wg_shared, %wg_word, -16;
        """
        instruction, row = access.site.instruction, tree.Address("%wg_shared")
        *modifiers, kind = instruction.modifiers
        modifiers += ["shared"] * (access.site.space == "generic")
        operands = tuple(row if each == access.address else each for each in instruction.operands)
        changed = tree.Instruction(instruction.opcode, (*modifiers, kind), operands)
        return text + render_instruction(changed)

    def _in_shared(self, access: Access) -> str:
        text = "@!%wg_is_shared bra $wg_checked;" * (access.site.space == "generic")
        for name in access.variables:
            text += self._is_in_variable(name) + "@%wg_inside bra $wg_checked;"
        text += "mov.b64 %wg_place, -1;"
        for name in access.variables:  # the one that it follows most closely
            text += self._is_in_variable(name) + self._place(name)
            text += "min.u64 %wg_place, %wg_place, %wg_wide;"
        report = self.report(access.node, Event.OUTSIDE_SHARED, "%wg_place")
        return f"{text} {report} bra {SKIPPED};"

    def _in_global(self, access: Access) -> str:
        site, text = access.site, ""
        for root in access.roots:
            text += self._is_in_root(root) + "@%wg_inside bra $wg_checked;"
        if site.space == "generic":
            text += "isspacep.global %wg_test, %wg_address; @!%wg_test bra $wg_checked;"
        # An aligned load that starts in valid memory cannot fault on a GPU, and its first bytes
        # may be all that the kernel uses.
        is_harmless = site.shape is Shape.FIXED and not site.writes and not self._is_emulated
        needed = 1 if is_harmless else "%wg_bytes"
        hook, slot = (
            "stray" if access.roots else "look_up",
            self._plan.slot(access.node, Event.OUTSIDE),
        )
        text += f"""
            call (%wg_word), __ws_guard_{hook},
                (%wg_area, %wg_table, {slot}, %wg_address, %wg_bytes, {needed});
        """
        if access.node in self._plan.trusted:
            return text
        return f"""{text}
            setp.eq.u32 %wg_test, %wg_word, 0; or.pred {HAS_FAILED}, {HAS_FAILED}, %wg_test;
            @%wg_test bra {SKIPPED};
        """

    def _field(self, root: Root, index: int) -> str:
        offset = layout.HEADER.size + layout.BOUNDS.size * self._plan.pointers.index(root)
        return f"[{PARAMETER}+{offset + 8 * index}]"

    def _is_in_root(self, root: Root) -> str:
        """Set %wg_inside to whether the %wg_bytes at %wg_address are within a pointer's bounds."""
        return f"""
            ld.param.u64 %wg_start, {self._field(root, 0)};
            ld.param.u64 %wg_end, {self._field(root, 1)};
            cvt.u64.u32 %wg_wide, %wg_bytes; sub.s64 %wg_end, %wg_end, %wg_wide;
            setp.ge.s64 %wg_inside, %wg_address, %wg_start;
            setp.le.and.s64 %wg_inside, %wg_address, %wg_end, %wg_inside;
        """

    def _is_in_variable(self, name: str) -> str:
        """Set %wg_offset to the offset in a variable, and %wg_inside to whether %wg_bytes fit."""
        size = self._sizes[name]
        return f"""
            mov.u32 %wg_variable, {name}; sub.s32 %wg_offset, %wg_shared, %wg_variable;
            and.b32 %wg_offset, %wg_offset, {_OFFSET_MASK};
            sub.s32 %wg_word, {"%wg_dynamic" if size is None else size}, %wg_bytes;
            setp.le.s32 %wg_inside, %wg_offset, %wg_word;
        """

    def _place(self, name: str) -> str:
        """Put %wg_offset and the variable's number in %wg_wide."""
        return f"""
            cvt.u64.u32 %wg_wide, %wg_offset; shl.b64 %wg_wide, %wg_wide, 32;
            or.b64 %wg_wide, %wg_wide, {list(self._sizes).index(name)};
        """

    # Shadows

    def mark(self, access: Access) -> str:
        """Record that a located access writes its words."""
        text, bits = "", _shadow_bits(access)
        for target in (*access.roots, *access.variables):
            find, place = self._find_shadow(access, target)
            text += f"{find} @%wg_inside st{place.format(f'b{bits}')}, {(1 << bits) - 1};"
        return text

    def test(self, access: Access, lanes: list[str | None]) -> str:
        """Report a located read of what nothing has written, and set its lanes' taint bits.

        `lanes` has the bit for each element of the access, or None if that is never used.
        """
        text, width = "", access.site.nbytes // len(lanes)
        mask = (1 << 8 * max(width >> layout.WORD_SHIFT, 1)) - 1
        for target in (*access.roots, *access.variables):
            find, place = self._find_shadow(access, target)
            load = place.format(f"u{_shadow_bits(access)} %wg_marks,")
            is_shared = target in access.variables
            text += f"{{ {find} @!%wg_inside bra $wg_tested; ld{load}; mov.u32 %wg_word, -1;"
            for index, lane in reversed(list(enumerate(lanes))):
                if lane:
                    shift = 8 * (index * width >> layout.WORD_SHIFT)
                    text += f"""
                        and.b64 %wg_wide, %wg_marks, {mask << shift};
                        setp.eq.u64 {lane}, %wg_wide, 0; @{lane} mov.u32 %wg_word, {index * width};
                    """
            text += "setp.lt.s32 %wg_test, %wg_word, 0; @%wg_test bra $wg_tested;"
            if is_shared:
                text += "add.u32 %wg_offset, %wg_offset, %wg_word;" + self._place(str(target))
            else:
                text += "cvt.u64.u32 %wg_wide, %wg_word; add.u64 %wg_wide, %wg_wide, %wg_address;"
            event = Event.UNWRITTEN_SHARED if is_shared else Event.UNWRITTEN
            text += f"{self.report(access.node, event, '%wg_wide')} $wg_tested: }}"
        return text

    def _find_shadow(self, access: Access, target: Root) -> tuple[str, str]:
        """Return PTX that finds an access's shadow if %wg_inside, and a template to access that.

        Whatever orders the program's access also orders that of its shadow.
        """
        order = ".volatile" * bool(access.site.strength)
        if target not in access.variables:
            find = f"""
                mov.u32 %wg_bytes, {access.site.nbytes}; {self._is_in_root(target)}
                ld.param.u64 %wg_place, {self._field(target, 2)};
                shr.u64 %wg_wide, %wg_address, {layout.WORD_SHIFT};
                add.s64 %wg_place, %wg_place, %wg_wide;
            """
            return find, f"{order}.global.{{}} [%wg_place]"
        find = f"mov.u32 %wg_bytes, {access.site.nbytes}; {self._is_in_variable(str(target))}"
        find += "and.pred %wg_inside, %wg_inside, %wg_is_shared;" * (access.site.space == "generic")
        find += f"""
            and.pred %wg_inside, %wg_inside, %wg_has_shadows;
            and.b32 %wg_variable, %wg_variable, {layout.WIDEST_ACCESS - 1};
            add.u32 %wg_variable, %wg_variable, %wg_offset;
            shr.u32 %wg_variable, %wg_variable, {layout.WORD_SHIFT};
            add.u32 %wg_variable, %wg_variable, %wg_shadows;
        """
        return find, f"{order}.shared.{{}} [%wg_variable+{self._plan.shadowed[str(target)]}]"


def deferred(checks: str) -> str:
    """Return checks that set %wg_fails, where they would branch to SKIPPED."""
    return f"""{{
        setp.ne.u32 %wg_fails, 0, 0; {checks} bra $wg_passed;
        {SKIPPED}: setp.eq.u32 %wg_fails, 0, 0; $wg_passed:
    }}"""


def _shadow_bits(access: Access) -> int:
    return 8 * max(access.site.nbytes >> layout.WORD_SHIFT, 1)
