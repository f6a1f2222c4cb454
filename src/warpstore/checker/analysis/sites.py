"""What each instruction means to the memory model."""

import enum
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from warpstore.checker.layout import Idle, Strength
from warpstore.ptx import tree
from warpstore.ptx.symbols import callee


class Role(enum.Enum):
    ACCESS = enum.auto()
    FENCE = enum.auto()
    BARRIER = enum.auto()  # of the whole block
    NAMED_SYNC = enum.auto()
    NAMED_ARRIVE = enum.auto()
    WARP_SYNC = enum.auto()
    # At an mbarrier, or at the heap: `free` arrives and `malloc` departs.
    ARRIVE = enum.auto()
    DEPART = enum.auto()
    COPY_GROUP = enum.auto()  # commits asynchronous copies, or waits for them
    HOLD = enum.auto()  # says where the element of an array's atomic is
    UNMODELLED = enum.auto()


@dataclass(frozen=True)
class Site:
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
    wide: bool = False  # its scope is more than the block
    # A sequentially consistent fence, a barrier that must be reached as one, or a whole warp.
    total: bool = False
    # Only lanes below this make the access.
    lanes: int = 32
    lasts: bool = False  # until its thread waits for it
    exchanges: bool = False  # so it can take a lock

    @property
    def only_touches_shared(self) -> bool:
        matrices = self.instruction.opcode in ("wgmma", "ldmatrix", "stmatrix")
        return matrices or (self.role is Role.ACCESS and self.space == "shared")


_PRIVATE_SPACES = re.compile(r"local|const|param(::\w+)?")
_ORDERS = {"relaxed", "acquire", "release", "acq_rel"}
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_ARRAY_MARK = re.compile(r"__ws_(reads|writes|updates|exchanges)_(\d+)")
_HELD_MARK = "__ws_held"
_IDLE_RULES = {
    **{"cas": Idle.IF_OTHER, "exch": Idle.IF_SAME, "add": Idle.IF_ZERO, "xor": Idle.IF_ZERO},
    **{"or": Idle.IF_SUBSET, "and": Idle.IF_SUPERSET},
}
_HINTS = {"prefetch", "prefetchu", "applypriority", "createpolicy"}
# They reach memory with no address in brackets.
_UNMODELLED = {"wgmma", "tcgen05", "mapa"}
_HEAP_CALLS = {"malloc": Role.DEPART, "free": Role.ARRIVE}


def sites_of(instruction: tree.Instruction) -> Iterator[Site]:
    yield from _READERS.get(instruction.opcode, _other)(instruction)


def callee_of(call: tree.Instruction) -> str:
    return name.name if (name := callee(call)) else ""


def type_of(instruction: tree.Instruction) -> str:
    """The first type that it names, which is that of its result."""
    return next((each for each in instruction.modifiers if each in tree.TYPE_BITS), "")


def idle_rule(site: Site) -> Idle:
    whole_word = re.fullmatch(r"[bsu](32|64)", type_of(site.instruction)) and site.nbytes <= 8
    if site.instruction.opcode != "atom" or not whole_word:
        return Idle.NEVER
    rules = (_IDLE_RULES[each] for each in site.instruction.modifiers if each in _IDLE_RULES)
    return next(rules, Idle.NEVER)


def _addresses(instruction: tree.Instruction) -> list[tree.Address]:
    return [each for each in instruction.operands if isinstance(each, tree.Address)]


def _space(instruction: tree.Instruction) -> str:
    stated = {each.partition("::")[0] for each in instruction.modifiers}
    return next((space for space in ("global", "shared") if space in stated), "generic")


def _is_wide(instruction: tree.Instruction) -> bool:
    """Without clusters, which are not modelled, a cluster is one block."""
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
    if modifiers & {"volatile", "mmio"}:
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
        exchanges=bool(modifiers & {"cas", "exch"}),
    )


def _matrix_rows(instruction: tree.Instruction) -> Iterator[Site]:
    """Each of the first lanes names a row, and counts as the thread that moves it."""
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
        yield Site(Role.ACCESS, instruction, target, "shared", size.value, writes=True, lasts=True)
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
    if "relaxed" not in instruction.modifiers and action.endswith(("arrive", "drop", "wait")):
        role = Role.DEPART if action.endswith("wait") else Role.ARRIVE
        yield Site(role, instruction, _addresses(instruction)[0], _space(instruction))


def _call(instruction: tree.Instruction) -> Iterator[Site]:
    if role := _HEAP_CALLS.get(callee_of(instruction)):
        yield Site(role, instruction)


def _array_mark(instruction: tree.Instruction) -> Iterator[Site]:
    """See include/warpstore/marks.cuh."""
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


_READERS: dict[str, Callable[[tree.Instruction], Iterator[Site]]] = {
    **dict.fromkeys(["ld", "ldu", "st", "atom", "red"], _access),
    **dict.fromkeys(["ldmatrix", "stmatrix"], _matrix_rows),
    **dict.fromkeys(["fence", "membar"], _fence),
    **dict.fromkeys(["bar", "barrier"], _barrier),
    "cp": _copy,
    "mbarrier": _mbarrier,
    "call": _call,
    "mad": _array_mark,
}
