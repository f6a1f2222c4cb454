"""Classifies PTX instructions as sites: the accesses, fences and barriers of the memory model."""

import enum
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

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
    queue: Queue = (
        Queue.NONE
    )  # of an asynchronous access, or of the group that it commits or awaits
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
_UNMODELLED = {"tcgen05"}
_CHUNK_BYTES, _TENSOR_MAP_BYTES = 16, 128
_MATRIX_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)")
_ELEMENT_BITS = {**tree.TYPE_BITS, "tf32": 32, "s4": 4, "u4": 4, "b1": 1}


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


def matrix_rows(site: Site) -> tuple[int, int, int]:
    """Return a `wmma` fragment's rows in memory, the elements of each, and the bits of those."""
    modifiers = site.instruction.modifiers
    sizes = dict(zip("mnk", _matrix_shape(site.instruction), strict=True))
    axes = "mk" if "a" in modifiers else "kn" if "b" in modifiers else "mn"
    outer, inner = (axes[0], axes[1]) if "row" in modifiers else (axes[1], axes[0])
    return sizes[outer], sizes[inner], next(filter(None, map(_ELEMENT_BITS.get, modifiers)))


def product_rows(site: Site) -> tuple[int, int]:
    """Return the rows of A and the columns of B that a `wgmma` reads from shared memory."""
    m, n, _ = _matrix_shape(site.instruction)
    return 0 if isinstance(site.instruction.operands[1], tree.Vector) else m, n


def _matrix_shape(instruction: tree.Instruction) -> list[int]:
    shape = next(filter(None, map(_MATRIX_SHAPE.fullmatch, instruction.modifiers)))
    return list(map(int, shape.groups()))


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
    if "async" in modifiers and len(_addresses(instruction)) == 2:
        yield from _remote_store(instruction)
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
    yield Site(
        Role.ACCESS,
        instruction,
        _addresses(instruction)[0],
        _space(instruction),
        _width(instruction),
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


def _width(instruction: tree.Instruction) -> int:
    count = next((_VECTORS[each] for each in instruction.modifiers if each in _VECTORS), 1)
    return tree.TYPE_BITS[type_of(instruction)] // 8 * count


def _lane_rows(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the site of `ldmatrix` or `stmatrix`. Each row belongs to the lane that names it."""
    count = next((int(each[1]) for each in instruction.modifiers if each in ("x1", "x2", "x4")), 0)
    if "m8n8" not in instruction.modifiers or not count:
        yield Site(Role.UNMODELLED, instruction)
        return
    writes = instruction.opcode == "stmatrix"
    address, space = _addresses(instruction)[0], _space(instruction)
    yield Site(Role.ACCESS, instruction, address, space, 16, not writes, writes, lanes=8 * count)


def _fragment(instruction: tree.Instruction) -> Iterator[Site]:
    if addresses := _addresses(instruction):
        writes = "store" in instruction.modifiers
        site = Site(Role.ACCESS, instruction, addresses[0], _space(instruction), shape=Shape.MATRIX)
        _, elements, bits = matrix_rows(site)
        nbytes = min(elements * bits // 8, _CHUNK_BYTES)
        yield replace(site, nbytes=nbytes, reads=not writes, writes=writes)


def _product(instruction: tree.Instruction) -> Iterator[Site]:
    if "sp" in instruction.modifiers:
        yield Site(Role.UNMODELLED, instruction)
    elif "mma_async" in instruction.modifiers:
        site = Site(Role.ACCESS, instruction, None, "shared", _CHUNK_BYTES, reads=True)
        yield replace(site, shape=Shape.OPERANDS, queue=Queue.PRODUCTS)
    elif "fence" not in instruction.modifiers:
        yield Site(Role.GROUP, instruction, queue=Queue.PRODUCTS)


def _copy(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers, addresses = instruction.modifiers, _addresses(instruction)
    if {"commit_group", "wait_group", "wait_all"}.intersection(modifiers):
        yield Site(
            Role.GROUP, instruction, queue=Queue.BULK if "bulk" in modifiers else Queue.COPIES
        )
    elif "bulk" in modifiers:
        yield from _bulk_copy(instruction)
    elif modifiers[1] == "mbarrier":
        yield Site(Role.SIGNAL, instruction, addresses[0], _space(instruction), queue=Queue.COPIES)
    elif modifiers[1] in ("ca", "cg") and isinstance(size := instruction.operands[2], tree.Integer):
        site = Site(Role.ACCESS, instruction, nbytes=size.value, queue=Queue.COPIES)
        yield replace(site, address=addresses[0], space="shared", writes=True)
        yield replace(site, address=addresses[1], space="global", reads=True)
    elif addresses:
        yield Site(Role.UNMODELLED, instruction)


def _bulk_copy(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the target, the source and any mbarrier of a bulk or tensor copy or reduction."""
    modifiers, addresses = instruction.modifiers, _addresses(instruction)
    if "prefetch" in modifiers:
        return
    if any(each.startswith(("tile::", "im2col::", "cta_group", "cp_mask")) for each in modifiers):
        yield Site(Role.UNMODELLED, instruction)
        return
    to, origin = (each for each in modifiers if each.startswith(("shared", "global")))
    queue = Queue.BULK if to == "global" else Queue.SIGNALLED
    shape, reduces = Shape.BOX if "tensor" in modifiers else Shape.BULK, "reduce" in modifiers
    site = Site(Role.ACCESS, instruction, nbytes=_CHUNK_BYTES, shape=shape, queue=queue)
    yield replace(
        site,
        address=addresses[0],
        space=to.partition("::")[0],
        writes=True,
        strength=Strength.WIDE_ATOMIC if reduces else Strength.PLAIN,
        wide=reduces,
        remote=to == "shared::cluster",
    )
    yield replace(site, address=addresses[1], space=origin.partition("::")[0], reads=True)
    if queue is Queue.SIGNALLED:
        remote = to == "shared::cluster"
        yield Site(Role.SIGNAL, instruction, addresses[2], "shared", queue=queue, remote=remote)


def _remote_store(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the sites of `st.async` or `red.async`."""
    target, barrier = _addresses(instruction)
    strength = Strength.WIDE_ATOMIC if instruction.opcode == "red" else Strength.PLAIN
    site = Site(Role.SIGNAL, instruction, barrier, "shared", queue=Queue.SIGNALLED, remote=True)
    access = replace(site, role=Role.ACCESS, address=target, nbytes=_width(instruction))
    yield replace(access, writes=True, strength=strength)
    yield site


def _tensor_map(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the write of a map, and its source if a warp copies it. That belongs to lane 0."""
    target, *sources = _addresses(instruction)
    site = Site(Role.ACCESS, instruction, nbytes=_TENSOR_MAP_BYTES, lanes=1 if sources else 32)
    yield replace(site, address=target, space=_space(instruction), writes=True)
    yield from (replace(site, address=each, space="shared", reads=True) for each in sources)


def _fence(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers = instruction.modifiers
    if "proxy" in modifiers and any(each.startswith("async") for each in modifiers):
        restricted = any(each.startswith("sync_restrict") for each in modifiers)
        yield Site(
            Role.PROXY_FENCE, instruction, space="shared" if restricted else _space(instruction)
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
        address=_addresses(instruction)[0],
        space=_space(instruction),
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
    if opcode in _UNMODELLED or (_addresses(instruction) and opcode not in _HINTS):
        yield Site(Role.UNMODELLED, instruction)


_CLASSIFIERS: dict[str, Callable[[tree.Instruction], Iterator[Site]]] = {
    **dict.fromkeys(["ld", "ldu", "st", "atom", "red"], _access),
    **dict.fromkeys(["ldmatrix", "stmatrix"], _lane_rows),
    **dict.fromkeys(["fence", "membar"], _fence),
    **dict.fromkeys(["bar", "barrier"], _barrier),
    "cp": _copy,
    "wmma": _fragment,
    "wgmma": _product,
    "tensormap": _tensor_map,
    "mbarrier": _mbarrier,
    "call": _call,
    "mad": _array_mark,
}
