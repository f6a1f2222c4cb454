"""Translation of PTX addresses to checked host pointers, and conversion between state spaces."""

from typing import NamedTuple

from llvmlite import ir

from warpstore.backends.cpu.runtime import addressing, services
from warpstore.backends.cpu.runtime.records import WORD
from warpstore.backends.cpu.runtime.state import RANK_SHIFT, WINDOW_SHIFT, Hint, Space
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.layout import Symbol
from warpstore.backends.cpu.translate.scopes import Local, Parameter
from warpstore.backends.cpu.translate.unit import I32, I64
from warpstore.ptx import tree

SPACES = {
    "global": Space.GLOBAL,
    "local": Space.LOCAL,
    **dict.fromkeys(["shared", "shared::cta"], Space.SHARED),
    "shared::cluster": Space.CLUSTER,
    # As on a GPU, a kernel's parameters are in constant memory.
    **dict.fromkeys(["const", "param", "param::entry", "param::func"], Space.CONST),
}
SHARED = (Space.SHARED, Space.CLUSTER)
_BASES = {
    **dict.fromkeys(SHARED, "block.shared"),
    Space.LOCAL: "stack",
    Space.CONST: "machine.constants",
}
_KINDS = {"load": 0, "store": addressing.WRITES, "atomic": addressing.WRITES | addressing.ATOMIC}


class Access(NamedTuple):
    space: Space
    size: int
    # "load", "store" or "atomic".
    kind: str
    # Whether the access synchronises with other threads, which makes it a preemption point.
    synchronizes: bool = False

    @property
    def word(self) -> int:
        """The description that the runtime takes."""
        return addressing.describe(self.space, self.size, _KINDS[self.kind])


def stated_space(e: Emitter) -> Space:
    modifiers = e.instruction.modifiers
    if "param::func" in modifiers or ("param" in modifiers and e.source.kind == "func"):
        # The address of a function's parameter is that of a copy in local memory.
        return Space.LOCAL
    return e.choice(SPACES, Space.GENERIC)


def locate(e: Emitter, operand: tree.Operand, access: Access) -> ir.Value:
    """Return a host pointer to `access.size` bytes. The thread faults if the access is invalid."""
    if not isinstance(operand, tree.Address) or operand.coordinates:
        raise e.malformed("expected an address")
    builder = e.builder
    binding = e.find(operand.base) if operand.base else None
    if isinstance(binding, Parameter):
        if not 0 <= operand.offset <= binding.nbytes - access.size:
            raise e.malformed(f"the access lies outside {operand.base}")
        if access.synchronizes:
            raise e.malformed(f"{operand.base} is a parameter, which no other thread can see")
        return e.offset_pointer(binding.pointer, operand.offset)

    space, inside = access.space, False
    if isinstance(binding, Symbol | Local):
        space = binding.space if isinstance(binding, Symbol) else Space.LOCAL
        inside = 0 <= operand.offset <= binding.nbytes - access.size
        inside &= (binding.offset + operand.offset) % access.size == 0
    address = address_in(e, operand, space)
    read_only = space == Space.CODE or (space == Space.CONST and access.kind != "load")

    site = e.site() if access.synchronizes or not inside else None
    if access.synchronizes:
        e.service(services.preemption_point, site, address)
    if read_only:
        e.stop(f"{access.kind} in {space.name.lower()} memory, which is read-only")
    offset = builder.sub(address, e.constant("block.window")) if space in SHARED else address
    host = builder.add(offset, e.constant(_BASES[space])) if space in _BASES else offset
    if not inside:
        host = _checked(e, site, address, offset, host, access._replace(space=space))
    return e.pointer(host)


def address_in(e: Emitter, operand: tree.Operand, space: Space) -> ir.Value:
    """Return an operand's address in a state space, unchecked. It may name a variable."""
    if not isinstance(operand, tree.Address):
        raise e.malformed("expected an address")
    builder, address = e.builder, I64(operand.offset)
    if operand.base:
        base = e.resize(e.value(operand.base), 64)
        address = builder.add(base, address) if operand.offset else base
        if space == Space.GENERIC and isinstance(symbol := e.find(operand.base), Symbol):
            address = builder.add(address, I64(symbol.space << WINDOW_SHIFT))
    return builder.and_(address, I64(0xFFFFFFFF)) if space in SHARED else address


def check(e: Emitter, address: ir.Value, access: Access) -> None:
    """Emit a check that faults unless the thread may make this access to global memory."""
    _checked(e, e.site(), address, address, address, access)


def _checked(
    e: Emitter, site: ir.Value, address: ir.Value, offset: ir.Value, host: ir.Value, access: Access
) -> ir.Value:
    """Return the host address, which is `host` if `offset` is in the range that was last used."""
    builder = e.builder
    shift = I64(access.size.bit_length() - 1)
    if access.space == Space.LOCAL:
        hint, distance, count = I64(0), offset, builder.lshr(e.state("local_bytes"), shift)
    else:
        words = e.unit.hint_count * Hint.nbytes() // WORD
        e.unit.hint_count += 1
        start, length = (e.unit.hints.gep([I64(words + index)]) for index in range(2))
        hint = start.ptrtoint(I64)
        distance, count = builder.sub(offset, builder.load(start)), builder.load(length)
    # Rotating moves the bits of a misaligned address to the top, so one comparison checks both.
    signature = ir.FunctionType(I64, [I64] * 3)
    rotate = e.unit.module.declare_intrinsic("llvm.fshr", [I64], signature)
    missed = builder.icmp_unsigned(">=", builder.call(rotate, [distance, distance, shift]), count)

    fast = builder.block
    with e.if_unlikely(missed):
        # Preserving registers saves the register allocator a live-range split at every access.
        resolve = e.unit.service_wrapper(addressing.resolve, "preserve_mostcc")
        resolved = builder.call(resolve, [e.thread, site, address, I64(access.word), hint])
        slow = builder.block
    if access.space not in (Space.GENERIC, *SHARED):
        return host
    merged = builder.phi(I64)
    merged.add_incoming(host, fast)
    merged.add_incoming(resolved, slow)
    return merged


def is_in(e: Emitter, address: ir.Value, space: Space) -> ir.Value:
    window = e.builder.lshr(address, I64(WINDOW_SHIFT))
    return e.builder.icmp_unsigned("==", window, I64(int(_window(space))))


def _window(space: Space) -> Space:
    return Space.SHARED if space in SHARED else space


def _convert(e: Emitter) -> None:
    e.allow(SPACES, ["to", "u64", "u32"])
    target, source = e.operands(2)
    window = I64(_window(stated_space(e)) << WINDOW_SHIFT)
    apply = e.builder.sub if "to" in e.instruction.modifiers else e.builder.add
    e.write(target, apply(e.word(source, e.type()), window))


def _test_space(e: Emitter) -> None:
    e.allow(SPACES)
    target, source = e.operands(2)
    address, space = e.word(source, "u64"), e.choice(SPACES)
    holds = is_in(e, address, space)
    if space == Space.SHARED:
        rank = e.builder.lshr(e.resize(address, 32), I32(RANK_SHIFT))
        own = e.builder.icmp_unsigned("==", e.resize(rank, 64), e.constant("block.rank"))
        holds = e.builder.and_(holds, own)
    e.write(target, holds)


HANDLERS: dict[str, Handler] = {"cvta": _convert, "isspacep": _test_space}
