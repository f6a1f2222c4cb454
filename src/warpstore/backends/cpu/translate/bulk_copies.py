"""Bulk and tensor copies and reductions, `st.async` and `red.async`."""

from llvmlite import ir

from warpstore.backends.cpu.runtime import copies, tensor_copies
from warpstore.backends.cpu.runtime.records import WORD
from warpstore.backends.cpu.runtime.state import RANK_SHIFT, Space
from warpstore.backends.cpu.tensor_map import MAX_RANK
from warpstore.backends.cpu.translate import reductions, transfers
from warpstore.backends.cpu.translate.addresses import SPACES, address_in
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.matrices import items_of
from warpstore.backends.cpu.translate.unit import I64, Unsupported
from warpstore.ptx import tree

_SIGNALS, _MULTICAST = "mbarrier::complete_tx::bytes", "multicast::cluster"
_MODIFIERS = ["async", "bulk", "bulk_group", "reduce", "noftz", "L2::cache_hint"]
_RANKS = {f"{rank}d": rank for rank in range(1, MAX_RANK + 1)}
_MODES = ["tensor", "tile", "im2col", "im2col_no_offs"]
# No cluster has this rank, and a mask still has a bit for it.
_NO_RANK = 32


def _bulk(e: Emitter) -> None:
    modifiers = e.instruction.modifiers
    if "prefetch" in modifiers:
        return
    e.allow(
        *(_MODIFIERS, SPACES, _RANKS, _MODES, [_SIGNALS, _MULTICAST]),
        *(reductions.OPERATIONS, tree.TYPE_BITS),
    )
    spaces = [SPACES[each] for each in modifiers if each in SPACES]
    if len(spaces) != 2 or (spaces[0] != Space.GLOBAL) != (_SIGNALS in modifiers):
        raise Unsupported
    # Only a plain copy has a size, and only one that signals has a barrier.
    count = 2 + ("tensor" not in modifiers) + (_SIGNALS in modifiers)
    count += sum(each in modifiers for each in ("im2col", _MULTICAST, "L2::cache_hint"))
    operands = list(e.operands(count))
    if "tensor" in modifiers:
        (_load_tensor if _SIGNALS in modifiers else _store_tensor)(e, operands)
    elif _SIGNALS in modifiers:
        _load(e, operands, spaces[1])
    else:
        target, source = (
            address_in(e, operands[0], spaces[0]),
            address_in(e, operands[1], spaces[1]),
        )
        reduction = _reduction(e, Space.GLOBAL)
        e.service(copies.store_bulk, e.site(), target, source, e.word(operands[2]), reduction)


def _reduction(e: Emitter, space: Space) -> ir.Value | int:
    reduces = e.instruction.opcode == "red" or "reduce" in e.instruction.modifiers
    return reductions.reduction(e, space) if reduces else 0


def _blocks(e: Emitter, target: ir.Value, operands: list[tree.Operand]) -> ir.Value:
    """Return the mask of the blocks that a copy goes to."""
    b = e.builder
    if _MULTICAST in e.instruction.modifiers:
        return e.word(operands[-1 - ("L2::cache_hint" in e.instruction.modifiers)], "u16")
    rank = b.lshr(target, I64(RANK_SHIFT))
    return b.shl(I64(1), b.select(b.icmp_unsigned("<", rank, I64(_NO_RANK)), rank, I64(_NO_RANK)))


def _load(e: Emitter, operands: list[tree.Operand], source_space: Space) -> None:
    target, barrier = (address_in(e, operands[each], Space.CLUSTER) for each in (0, 3))
    source = address_in(e, operands[1], source_space), source_space, e.word(operands[2])
    rest = barrier, _blocks(e, target, operands), _reduction(e, Space.CLUSTER)
    e.service(copies.load_bulk, e.site(), target, *source, *rest)


def _request(
    e: Emitter, tensor: tree.Operand, tile: ir.Value, offsets: tree.Operand | None
) -> ir.Value:
    """Write a `Request` to the frame, followed by its arrays."""
    rank, modifiers = e.choice(_RANKS), e.instruction.modifiers
    if not isinstance(tensor, tree.Address) or len(tensor.coordinates) != 1:
        raise e.malformed("expected a tensor map and its coordinates")
    is_im2col = any(each.startswith("im2col") for each in modifiers)
    if is_im2col and rank < 3:
        raise e.malformed("an im2col copy has at least three dimensions")
    numbers = [e.word(each, "s32") for each in items_of(e, tensor.coordinates[0], rank)]
    numbers += [e.word(x, "u16") for x in items_of(e, offsets, rank - 2)] if offsets else [0] * rank
    arrays = e.offset_pointer(e.operand_frame, tensor_copies.Request.nbytes())
    fields = {
        "tensor_map": address_in(e, tensor, Space.GENERIC),
        "tile": tile,
        "rank": rank,
        "is_im2col": is_im2col,
        "coordinates": arrays,
        "offsets": e.offset_pointer(arrays, rank * WORD),
    }
    for index, word in enumerate([*map(fields.get, tensor_copies.Request.field_names), *numbers]):
        e.builder.store(e.as_word(word), e.offset_pointer(e.operand_frame, index * WORD))
    return e.operand_frame


def _load_tensor(e: Emitter, operands: list[tree.Operand]) -> None:
    tile, barrier = (address_in(e, operands[each], Space.CLUSTER) for each in (0, 2))
    offsets = operands[3] if "im2col" in e.instruction.modifiers else None
    request = _request(e, operands[1], tile, offsets)
    e.service(tensor_copies.load_tensor, e.site(), request, barrier, _blocks(e, tile, operands))


def _store_tensor(e: Emitter, operands: list[tree.Operand]) -> None:
    request = _request(e, operands[0], address_in(e, operands[1], Space.SHARED), None)
    table = reductions.tensor_reductions(e) if "reduce" in e.instruction.modifiers else 0
    e.service(tensor_copies.store_tensor, e.site(), request, table)


def _store_async(e: Emitter) -> None:
    e.allow(
        *(["async", "weak", "relaxed", "cluster", "shared::cluster", _SIGNALS], transfers.VECTORS),
        *(reductions.OPERATIONS, tree.TYPE_BITS),
    )
    if _SIGNALS not in e.instruction.modifiers:
        raise Unsupported
    place, source, barrier = e.operands(3)
    size, items = transfers.element_type(e).width // 8, transfers.elements(e, source)
    for index, each in enumerate(items):
        e.builder.store(e.read(each, e.type()), e.offset_pointer(e.operand_frame, index * size))
    # The low half of a generic address of shared memory is its address in the cluster.
    target, signalled = (address_in(e, each, Space.CLUSTER) for each in (place, barrier))
    values = e.operand_frame, size * len(items)
    e.service(
        copies.store_async, e.site(), target, *values, signalled, _reduction(e, Space.CLUSTER)
    )


HANDLERS: dict[str, Handler] = {
    "cp.bulk": _bulk,
    **dict.fromkeys(["st.async", "red.async"], _store_async),
}
