"""The fast paths of coarse cells. See device/coarse.cuh.

A warp that is alone on its scheduler takes several cycles for each instruction, so these are
written by hand, and what changes only at a barrier stays in registers.
"""

from functools import reduce
from operator import or_

from warpstore.checker import layout
from warpstore.checker.analysis.sites import Role
from warpstore.checker.instrument.snippets import Context, hook
from warpstore.checker.layout import Feature, Space

# The cells, their marks, and the last index. The thread's key. As the high words of entries: the
# times below which it follows a write of its block, a write of its warp, and a copy.
REGISTERS = """
    .reg .b64 %ws_cells, %ws_marks;
    .reg .b32 %ws_last_cell, %ws_key, %ws_block_time, %ws_warp_time, %ws_copy_time;
"""
_TEMPORARIES = """
    .reg .b64 %ws_cell, %ws_write; .reg .b32 %ws_index, %ws_low, %ws_high, %ws_limit;
    .reg .pred %ws_slow;
"""
_KEY_RANKS, _KEY_FLOOR_SHIFT, _LAST_SITE_SHIFT = 1023 << 11, 21, 15


def is_inlined(context: Context) -> bool:
    """Return whether a function has the registers, which must be refreshed at every barrier."""
    program = context.plan.program
    is_used = Feature.COARSE_CELLS in context.features and bool(context.plan.coarse.sites)
    is_possible = is_used and context.quick and context.in_entry
    return is_possible and program.are_in_entry(program.sites_with(Role.BARRIER))


class CoarseChecks:
    """Each method returns PTX for the shared address in %ws_word."""

    def __init__(self, context: Context) -> None:
        self._context, self._plan = context, context.plan
        self._is_inlined, program = is_inlined(context), context.plan.program
        self._in_arena = Feature.COARSE_IN_ARENA in context.features
        self._space = "global" if self._in_arena else "shared"
        self._load = "ld.relaxed.cta.global" if self._in_arena else "ld.volatile.shared"
        self._fence = "fence.sc.cta;" * self._in_arena
        self._has_warp_syncs = bool(program.sites_with(Role.WARP_SYNC))
        fine = self._plan.checked_in(Space.SHARED) - self._plan.coarse.sites.keys()
        self._marked_phases = reduce(or_, (program.phases[each] for each in fine), 0)

    def access(self, number: int) -> str:
        """Check a coarse access. Return "" if the site is not one."""
        records, tag = self._plan.coarse.sites.get(number), self._plan.tags[number]
        if records is None or Feature.COARSE_CELLS not in self._context.features:
            return ""
        if not self._is_inlined:
            return hook("coarse", "%ws_word", tag, int(records))
        text, writes = self._locate(), self._plan.program.sites[number].writes
        if writes:
            text += f"""
                or.b32 %ws_low, %ws_thread0, {tag & ~layout.SPARE};
                mov.b64 %ws_write, {{%ws_low, %ws_thread1}};
                atom.{self._space}.exch.b64 %ws_write, [%ws_cell], %ws_write; {self._fence}
            """
        else:
            text += (
                records
                * f"""
                or.b32 %ws_low, %ws_key, {number}; red.{self._space}.max.u32 [%ws_cell+8], %ws_low;
                xor.b32 %ws_low, %ws_key, {_KEY_RANKS | number};
                red.{self._space}.max.u32 [%ws_cell+12], %ws_low; {self._fence}
            """
            )
            text += f"{self._load}.b64 %ws_write, [%ws_cell];"
        text += self._test(writes)
        if self._marked_phases & self._plan.program.phases[number]:
            text += f"""
                {self._locate_mark()} {self._load}.u8 %ws_high, [%ws_cell];
                setp.eq.or.u32 %ws_slow, %ws_high, %ws_low, %ws_slow;
            """
        if self._plan.tracked:
            text += f"setp.ge.or.u32 %ws_slow, %ws_thread3, {1 << _LAST_SITE_SHIFT}, %ws_slow;"
        return _with_slow_path(text, hook("finish_coarse", "%ws_word", tag, "%ws_write"))

    def mark(self, number: int) -> str:
        """Follow the fast path of a fine access."""
        site, tag = self._plan.program.sites[number], self._plan.tags[number]
        if Feature.COARSE_CELLS not in self._context.features:
            return ""
        slow = hook("mark_coarse", "%ws_word", site.nbytes, tag)
        # The CPU device would take a loop that keeps storing a mark for one that makes progress.
        if not self._is_inlined or site.nbytes > 1 << self._plan.coarse.shift or site.strength:
            return slow
        text = f"""
            {self._locate()} mov.b64 %ws_value, %ws_cell;
            {self._locate_mark()} st.volatile.{self._space}.u8 [%ws_cell], %ws_low; {self._fence}
            mov.b64 %ws_cell, %ws_value; {self._load}.b64 %ws_write, [%ws_cell];
        """
        return _with_slow_path(text + self._test(site.writes), slow)

    def _locate(self) -> str:
        shift = self._plan.coarse.shift
        return f"""
            bfe.u32 %ws_index, %ws_word, {shift}, {layout.BLOCK_PLACE_SHIFT - shift};
            min.u32 %ws_index, %ws_index, %ws_last_cell;
            mad.wide.u32 %ws_cell, %ws_index, {self._context.features.coarse_bytes}, %ws_cells;
        """

    def _locate_mark(self) -> str:
        """Put the mark's address in %ws_cell, and its value for this phase in %ws_low."""
        return f"""
            mad.wide.u32 %ws_cell, %ws_index, 1, %ws_marks;
            bfe.u32 %ws_low, %ws_key, {_KEY_FLOOR_SHIFT}, 8;
        """

    def _test(self, writes: bool) -> str:
        """Set %ws_slow unless %ws_write is sure to be ordered, and for a write the readers too."""
        text = "mov.b64 {%ws_low, %ws_high}, %ws_write; mov.b32 %ws_limit, %ws_block_time;"
        if self._has_warp_syncs:
            warp_bits = 31 << self._context.thread_shift + 5
            # This may take in the low bits of a block or a time, which only costs the slow path.
            text += f"""
                mov.b64 %ws_value, {{%ws_thread0, %ws_thread1}};
                xor.b64 %ws_value, %ws_value, %ws_write; and.b64 %ws_value, %ws_value, {warp_bits};
                setp.eq.u64 %ws_slow, %ws_value, 0; @%ws_slow mov.b32 %ws_limit, %ws_warp_time;
            """
        if Feature.ASYNC in self._context.features:
            text += f"""
                and.b32 %ws_low, %ws_low, {3 << layout.QUEUE_SHIFT};
                setp.ne.u32 %ws_slow, %ws_low, 0; @%ws_slow mov.b32 %ws_limit, %ws_copy_time;
            """
        text += "setp.ge.u32 %ws_slow, %ws_high, %ws_limit;"
        return (
            text
            + (writes and self._plan.coarse.has_readers)
            * f"""
            {self._load}.u32 %ws_high, [%ws_cell+8]; or.b32 %ws_high, %ws_high, {_KEY_RANKS};
            setp.ge.or.u32 %ws_slow, %ws_high, %ws_key, %ws_slow;
        """
        )


def _with_slow_path(fast: str, slow: str) -> str:
    return f"{{ {_TEMPORARIES} {fast} @!%ws_slow bra $ws_clear; {slow} $ws_clear: }}"
