"""Adds a `__syncwarp` to the shuffles that Triton relies on to order a load before a store.

Otherwise a row that is loaded, reduced within its warp and stored in place would race with itself.
"""

from dataclasses import replace

from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.flow import instructions
from warpstore.checker.analysis.normalization import rewritten
from warpstore.checker.analysis.sites import Role
from warpstore.ptx import tree


def with_warp_syncs(function: tree.Function) -> tree.Function:
    """Add syncs only between a load and a store with no barrier between, since each is slow."""
    chosen: set[int] = set()
    loaded, shuffle = False, None
    for instruction in instructions(function):
        if loaded and instruction.opcode in ("shfl", "redux"):
            loaded, shuffle = False, instruction
        for site in sites_of(instruction):
            if site.role is Role.BARRIER:
                loaded, shuffle = False, None
            elif site.role is Role.ACCESS and site.space == "global":
                loaded |= site.reads
                if site.writes and shuffle:
                    chosen.add(id(shuffle))

    def with_sync(each: tree.Statement) -> list[tree.Statement]:
        if isinstance(each, tree.Instruction) and id(each) in chosen:
            mask = each.operands[-1:]
            return [replace(each, opcode="bar", modifiers=("warp", "sync"), operands=mask), each]
        return [each]

    return replace(function, body=rewritten(function.body or tree.Scope(()), with_sync))
