"""Classifies PTX instructions as sites: the accesses, fences and barriers of the memory model."""

import enum
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warpstore.checker.layout import NoOp, Strength
from warpstore.ptx import tree
from warpstore.ptx.symbols import callee


class Role(enum.Enum):
    ACCESS = enum.auto()
    FENCE = enum.auto()
    BARRIER = enum.auto()  # of the whole block
    NAMED_SYNC = enum.auto()
    NAMED_ARRIVE = enum.auto()
    WARP_SYNC = enum.auto()
    # The two sides of an mbarrier. The heap is modelled as one: `free` arrives and `malloc`
    # departs.
    ARRIVE = enum.auto()
    DEPART = enum.auto()
    COPY_GROUP = enum.auto()  # commits asynchronous copies, or waits for them
    HOLD = enum.auto()  # gives the cache address of an array atomic's element
    UNMODELLED = enum.auto()


@dataclass(frozen=True)
class Site:
    """One memory or synchronisation operation. An instruction such as `cp.async` has several."""

    role: Role
    instruction: tree.Instruction
    address: tree.Address | None = None
    space: str = "generic"  # or "global", "shared" or "array"
    nbytes: int = 0
    reads: bool = False
    writes: bool = False
    strength: Strength = Strength.PLAIN
    acquires: bool = False
    releases: bool = False
    wide: bool = False  # its scope is wider than the cluster
    cluster: bool = False  # its scope is exactly the cluster
    shared_only: bool = False  # a `sync_restrict` fence, which orders only shared memory
    # By role: a sequentially consistent fence, an aligned barrier, or a sync of the whole warp.
    total: bool = False
    # Only lanes with an id below this make the access.
    lanes: int = 32
    is_async: bool = False  # the access is in flight until its thread waits for it
    exchanges: bool = False  # a compare-and-swap or exchange, which can take a lock

    @property
    def only_touches_shared(self) -> bool:
        matrices = self.instruction.opcode in ("wgmma", "ldmatrix", "stmatrix")
        return matrices or (self.role is Role.ACCESS and self.space == "shared")


_PRIVATE_SPACES = re.compile(r"local|const|param(::\w+)?")
_ORDERS = {"relaxed", "acquire", "release", "acq_rel"}
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_ARRAY_MARK = re.compile(r"__ws_(reads|writes|updates|exchanges)_(\d+)")
_HELD_MARK = "__ws_held"
_NO_OP_RULES = {
    **{"cas": NoOp.IF_OTHER, "exch": NoOp.IF_SAME, "add": NoOp.IF_ZERO, "xor": NoOp.IF_ZERO},
    **{"or": NoOp.IF_SUBSET, "and": NoOp.IF_SUPERSET},
}
_HINTS = {"prefetch", "prefetchu", "applypriority", "createpolicy"}
# These access memory without an address operand.
_UNMODELLED = {"wgmma", "tcgen05", "mapa"}
_HEAP_CALLS = {"malloc": Role.DEPART, "free": Role.ARRIVE}


def sites_of(instruction: tree.Instruction) -> Iterator[Site]:
    yield from _CLASSIFIERS.get(instruction.opcode, _other)(instruction)


def callee_of(call: tree.Instruction) -> str:
    return name.name if (name := callee(call)) else ""


def type_of(instruction: tree.Instruction) -> str:
    """Return the instruction's first type modifier, which is the type of its result."""
    return next((each for each in instruction.modifiers if each in tree.TYPE_BITS), "")


def no_op_rule(site: Site) -> NoOp:
    """Return the condition under which an atomic leaves its word unchanged."""
    whole_word = re.fullmatch(r"[bsu](32|64)", type_of(site.instruction)) and site.nbytes <= 8
    if site.instruction.opcode != "atom" or not whole_word:
        return NoOp.NEVER
    rules = (_NO_OP_RULES[each] for each in site.instruction.modifiers if each in _NO_OP_RULES)
    return next(rules, NoOp.NEVER)


def _addresses(instruction: tree.Instruction) -> list[tree.Address]:
    return [each for each in instruction.operands if isinstance(each, tree.Address)]


def _space(instruction: tree.Instruction) -> str:
    stated = {each.partition("::")[0] for each in instruction.modifiers}
    return next((space for space in ("global", "shared") if space in stated), "generic")


def _is_wide(instruction: tree.Instruction) -> bool:
    """Return whether the scope exceeds a cluster."""
    return {"cta", "cluster"}.isdisjoint(instruction.modifiers)


def _access(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers, opcode = set(instruction.modifiers), instruction.opcode
    if any(map(_PRIVATE_SPACES.fullmatch, modifiers)):
        return
    if modifiers & {"async", "bulk"} or not type_of(instruction) or not _addresses(instruction):
        yield Site(Role.UNMODELLED, instruction)
        return
    wide = _is_wide(instruction)
    strength = Strength.PLAIN
    if "volatile" in modifiers:
        strength = Strength.VOLATILE
    elif modifiers & _ORDERS or opcode in ("atom", "red"):
        strength = Strength.WIDE_ATOMIC if wide else Strength.BLOCK_ATOMIC
    count = next((_VECTORS[each] for each in modifiers if each in _VECTORS), 1)
    yield Site(
        Role.ACCESS,
        instruction,
        _addresses(instruction)[0],
        _space(instruction),
        tree.TYPE_BITS[type_of(instruction)] // 8 * count,
        reads=opcode != "st",
        writes=opcode not in ("ld", "ldu"),
        strength=strength,
        acquires=bool(modifiers & {"acquire", "acq_rel"}),
        releases=bool(modifiers & {"release", "acq_rel"}),
        wide=wide,
        cluster="cluster" in modifiers,
        exchanges=bool(modifiers & {"cas", "exch"}),
    )


def _matrix_rows(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the site of `ldmatrix` or `stmatrix`. Each row belongs to the lane that names it."""
    count = next((int(each[1]) for each in instruction.modifiers if each in ("x1", "x2", "x4")), 0)
    if "m8n8" not in instruction.modifiers or not count:
        yield Site(Role.UNMODELLED, instruction)
        return
    writes = instruction.opcode == "stmatrix"
    address, space = _addresses(instruction)[0], _space(instruction)
    yield Site(Role.ACCESS, instruction, address, space, 16, not writes, writes, lanes=8 * count)


def _copy(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers, addresses = instruction.modifiers, _addresses(instruction)
    if modifiers[1] in ("commit_group", "wait_group", "wait_all"):
        yield Site(Role.COPY_GROUP, instruction)
    elif modifiers[1] == "mbarrier":
        yield Site(Role.ARRIVE, instruction, addresses[0], _space(instruction))
        yield Site(Role.COPY_GROUP, instruction)
    elif modifiers[1] in ("ca", "cg") and isinstance(size := instruction.operands[2], tree.Integer):
        target, source = addresses
        yield Site(
            Role.ACCESS, instruction, target, "shared", size.value, writes=True, is_async=True
        )
        yield Site(Role.ACCESS, instruction, source, "global", size.value, reads=True)
    elif addresses:
        yield Site(Role.UNMODELLED, instruction)


def _fence(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers = instruction.modifiers
    if not any(each.startswith(("proxy", "mbarrier_init")) for each in modifiers):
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
        yield Site(Role.UNMODELLED, instruction)
    elif "warp" in modifiers:
        whole = isinstance(operands[0], tree.Integer) and not ~operands[0].value % 2**32
        yield Site(Role.WARP_SYNC, instruction, total=whole)
    elif "arrive" in modifiers:
        yield Site(Role.NAMED_ARRIVE, instruction)
    elif len(operands) > (3 if "red" in modifiers else 1):
        yield Site(Role.NAMED_SYNC, instruction)
    else:
        aligned = instruction.opcode == "bar" or "aligned" in modifiers
        yield Site(Role.BARRIER, instruction, total=aligned)


def _mbarrier(instruction: tree.Instruction) -> Iterator[Site]:
    action = instruction.modifiers[0] if instruction.modifiers else ""
    if action.endswith(("arrive", "drop", "wait")):
        role = Role.DEPART if action.endswith("wait") else Role.ARRIVE
        yield Site(role, instruction, _addresses(instruction)[0], _space(instruction))


def _call(instruction: tree.Instruction) -> Iterator[Site]:
    if role := _HEAP_CALLS.get(callee_of(instruction)):
        yield Site(role, instruction)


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
    if opcode in _UNMODELLED or (_addresses(instruction) and opcode not in _HINTS):
        yield Site(Role.UNMODELLED, instruction)


_CLASSIFIERS: dict[str, Callable[[tree.Instruction], Iterator[Site]]] = {
    **dict.fromkeys(["ld", "ldu", "st", "atom", "red"], _access),
    **dict.fromkeys(["ldmatrix", "stmatrix"], _matrix_rows),
    **dict.fromkeys(["fence", "membar"], _fence),
    **dict.fromkeys(["bar", "barrier"], _barrier),
    "cp": _copy,
    "mbarrier": _mbarrier,
    "call": _call,
    "mad": _array_mark,
}
