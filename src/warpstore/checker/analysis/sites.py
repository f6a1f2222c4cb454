"""Sites: the accesses, fences and barriers of the memory model, and their instructions' parts."""

import enum
import re
from dataclasses import dataclass

from warpstore.checker.layout import NoOp, Queue, Strength
from warpstore.ptx import tree
from warpstore.ptx.symbols import callee


class Role(enum.Enum):
    ACCESS = enum.auto()
    FENCE = enum.auto()
    BARRIER = enum.auto()  # of the whole block
    NAMED_SYNC = enum.auto()
    NAMED_ARRIVE = enum.auto()
    WARP_SYNC = enum.auto()
    # The two sides of an mbarrier, and with no address of the cluster's barrier.
    ARRIVE = enum.auto()
    DEPART = enum.auto()
    MBARRIER = enum.auto()  # initialises one, or changes the bytes that it expects
    SIGNAL = enum.auto()  # names the mbarrier at which asynchronous accesses complete
    GROUP = enum.auto()  # commits asynchronous accesses, or waits for them
    PROXY_FENCE = enum.auto()
    HEAP = enum.auto()  # `malloc` or `free`
    HOLD = enum.auto()  # gives the cache address of an array atomic's element
    UNMODELLED = enum.auto()


class Shape(enum.Enum):
    """The bytes that an access covers. With any but FIXED, its `nbytes` is only their alignment."""

    FIXED = enum.auto()
    BULK = enum.auto()  # as many as an operand says
    BOX = enum.auto()  # a box of a tensor, whose map is at its address, or the tile for one
    MATRIX = enum.auto()  # the rows of a `wmma` fragment
    OPERANDS = enum.auto()  # those of a `wgmma`, which has descriptors and no address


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
    shape: Shape = Shape.FIXED
    queue: Queue = Queue.NONE  # of an asynchronous access, or of a group's commit or wait
    remote: bool = False  # its shared address can be another block's
    noncoherent: bool = False  # it is `ld.global.nc`
    exchanges: bool = False  # a compare-and-swap or exchange, which can take a lock

    @property
    def is_async(self) -> bool:
        return self.role is Role.ACCESS and self.queue is not Queue.NONE

    @property
    def is_proxied(self) -> bool:
        """Whether it is an access of the async proxy."""
        return self.is_async and self.shape is not Shape.FIXED

    @property
    def only_touches_shared(self) -> bool:
        matrices = self.instruction.opcode in ("wgmma", "ldmatrix", "stmatrix")
        return matrices or (self.role is Role.ACCESS and self.space == "shared")


_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_NO_OP_RULES = {
    **{"cas": NoOp.IF_OTHER, "exch": NoOp.IF_SAME, "add": NoOp.IF_ZERO, "xor": NoOp.IF_ZERO},
    **{"or": NoOp.IF_SUBSET, "and": NoOp.IF_SUPERSET},
}


def callee_of(call: tree.Instruction) -> str:
    return name.name if (name := callee(call)) else ""


def type_of(instruction: tree.Instruction) -> str:
    """Return the instruction's first type modifier, which is the type of its result."""
    return next((each for each in instruction.modifiers if each in tree.TYPE_BITS), "")


def addresses_of(instruction: tree.Instruction) -> list[tree.Address]:
    return [each for each in instruction.operands if isinstance(each, tree.Address)]


def space_of(instruction: tree.Instruction) -> str:
    stated = {each.partition("::")[0] for each in instruction.modifiers}
    return next((space for space in ("global", "shared") if space in stated), "generic")


def width_of(instruction: tree.Instruction) -> int:
    count = next((_VECTORS[each] for each in instruction.modifiers if each in _VECTORS), 1)
    return tree.TYPE_BITS[type_of(instruction)] // 8 * count


def no_op_rule(site: Site) -> NoOp:
    """Return the condition under which an atomic leaves its word unchanged."""
    whole_word = re.fullmatch(r"[bsu](32|64)", type_of(site.instruction)) and site.nbytes <= 8
    if site.instruction.opcode != "atom" or not whole_word:
        return NoOp.NEVER
    rules = (_NO_OP_RULES[each] for each in site.instruction.modifiers if each in _NO_OP_RULES)
    return next(rules, NoOp.NEVER)
