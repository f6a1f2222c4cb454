"""Classifies PTX instructions as sites."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from warpstore.checker.analysis import transfers
from warpstore.checker.analysis.sites import (
    Role,
    Site,
    addresses_of,
    callee_of,
    space_of,
    type_of,
    width_of,
)
from warpstore.checker.layout import Strength
from warpstore.ptx import tree

_PRIVATE_SPACES = re.compile(r"local|const|param(::\w+)?")
_ORDERS = {"relaxed", "acquire", "release", "acq_rel"}
_ARRAY_MARK = re.compile(r"__ws_(reads|writes|updates|exchanges)_(\d+)")
_HELD_MARK = "__ws_held"
_HINTS = {"prefetch", "prefetchu", "applypriority", "createpolicy"}
# These access memory without an address operand.
_UNMODELLED = {"tcgen05"}


def sites_of(instruction: tree.Instruction) -> Iterator[Site]:
    yield from _CLASSIFIERS.get(instruction.opcode, _other)(instruction)


def _is_wide(instruction: tree.Instruction) -> bool:
    """Return whether the scope exceeds a cluster."""
    return {"cta", "cluster"}.isdisjoint(instruction.modifiers)


def _access(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers, opcode = set(instruction.modifiers), instruction.opcode
    if any(map(_PRIVATE_SPACES.fullmatch, modifiers)):
        return
    if "async" in modifiers and len(addresses_of(instruction)) == 2:
        yield from transfers.remote_store_sites(instruction)
        return
    if modifiers & {"async", "bulk"} or not type_of(instruction) or not addresses_of(instruction):
        yield Site(Role.UNMODELLED, instruction)
        return
    wide = _is_wide(instruction)
    strength = Strength.PLAIN
    if "volatile" in modifiers:
        strength = Strength.VOLATILE
    elif modifiers & _ORDERS or opcode in ("atom", "red"):
        strength = Strength.WIDE_ATOMIC if wide else Strength.BLOCK_ATOMIC
    yield Site(
        Role.ACCESS,
        instruction,
        addresses_of(instruction)[0],
        space_of(instruction),
        width_of(instruction),
        reads=opcode != "st",
        writes=opcode not in ("ld", "ldu"),
        strength=strength,
        acquires=bool(modifiers & {"acquire", "acq_rel"}),
        releases=bool(modifiers & {"release", "acq_rel"}),
        wide=wide,
        cluster="cluster" in modifiers,
        exchanges=bool(modifiers & {"cas", "exch"}),
        remote="shared::cluster" in modifiers,
        noncoherent="nc" in modifiers,
    )


def _fence(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers = instruction.modifiers
    if "proxy" in modifiers and any(each.startswith("async") for each in modifiers):
        restricted = any(each.startswith("sync_restrict") for each in modifiers)
        yield Site(
            Role.PROXY_FENCE, instruction, space="shared" if restricted else space_of(instruction)
        )
    elif not any(each.startswith(("proxy", "mbarrier_init")) for each in modifiers):
        yield Site(
            Role.FENCE,
            instruction,
            acquires="release" not in modifiers,
            releases="acquire" not in modifiers,
            wide=_is_wide(instruction),
            cluster="cluster" in modifiers,
            shared_only=any(each.startswith("sync_restrict") for each in modifiers),
            total=instruction.opcode == "membar" or "sc" in modifiers,
        )


def _barrier(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers, operands = instruction.modifiers, instruction.operands
    if "cluster" in modifiers:
        yield replace(_phase_side(instruction, "wait" in modifiers), cluster=True)
    elif "warp" in modifiers:
        whole = isinstance(operands[0], tree.Integer) and not ~operands[0].value % 2**32
        yield Site(Role.WARP_SYNC, instruction, total=whole)
    elif "arrive" in modifiers:
        yield Site(Role.NAMED_ARRIVE, instruction, releases=True)
    elif len(operands) > (3 if "red" in modifiers else 1):
        yield Site(Role.NAMED_SYNC, instruction, acquires=True, releases=True)
    else:
        aligned = instruction.opcode == "bar" or "aligned" in modifiers
        yield Site(Role.BARRIER, instruction, total=aligned)


def _phase_side(instruction: tree.Instruction, waits: bool) -> Site:
    orders = "relaxed" not in instruction.modifiers
    role = Role.DEPART if waits else Role.ARRIVE
    return Site(role, instruction, acquires=orders and waits, releases=orders and not waits)


def _mbarrier(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers = set(instruction.modifiers)
    if modifiers & {"inval", "pending_count"}:
        return
    waits = bool(modifiers & {"test_wait", "try_wait"})
    is_side = waits or modifiers & {"arrive", "arrive_drop"}
    yield replace(
        _phase_side(instruction, waits) if is_side else Site(Role.MBARRIER, instruction),
        address=addresses_of(instruction)[0],
        space=space_of(instruction),
        cluster="cluster" in modifiers,
        remote="shared::cluster" in modifiers,
    )


def _call(instruction: tree.Instruction) -> Iterator[Site]:
    if callee_of(instruction) in ("malloc", "free"):
        yield Site(Role.HEAP, instruction)


def _array_mark(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the site of an array access marker, if this is one. See include/warpstore/marks.cuh."""
    target = instruction.operands[0] if instruction.operands else None
    name = target.name if isinstance(target, tree.Name) else ""
    if name == _HELD_MARK:
        yield Site(Role.HOLD, instruction)
    elif mark := _ARRAY_MARK.fullmatch(name):
        verb, size = mark[1], int(mark[2])
        atomic = verb in ("updates", "exchanges")
        yield Site(
            Role.ACCESS,
            instruction,
            space="array",
            nbytes=size & -size,
            reads=verb != "writes",
            writes=verb != "reads",
            strength=Strength.WIDE_ATOMIC if atomic else Strength.PLAIN,
            wide=atomic,
            exchanges=verb == "exchanges",
        )


def _other(instruction: tree.Instruction) -> Iterator[Site]:
    opcode = instruction.opcode
    if opcode in _UNMODELLED or (addresses_of(instruction) and opcode not in _HINTS):
        yield Site(Role.UNMODELLED, instruction)


_CLASSIFIERS: dict[str, Callable[[tree.Instruction], Iterator[Site]]] = {
    **dict.fromkeys(["ld", "ldu", "st", "atom", "red"], _access),
    **dict.fromkeys(["ldmatrix", "stmatrix"], transfers.lane_row_sites),
    **dict.fromkeys(["fence", "membar"], _fence),
    **dict.fromkeys(["bar", "barrier"], _barrier),
    "cp": transfers.copy_sites,
    "wmma": transfers.fragment_sites,
    "wgmma": transfers.product_sites,
    "tensormap": transfers.tensor_map_sites,
    "mbarrier": _mbarrier,
    "call": _call,
    "mad": _array_mark,
}
