"""`tensormap`: a kernel's own edits of a tensor map."""

from typing import NamedTuple

from warpstore.backends.cpu.runtime import services, tensor_copies
from warpstore.backends.cpu.runtime.state import Space
from warpstore.backends.cpu.tensor_map import MAX_RANK, TF32, Bit, type_fields
from warpstore.backends.cpu.translate.addresses import Access, locate, stated_space
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.transfers import SCOPES
from warpstore.backends.cpu.translate.unit import I64
from warpstore.backends.tensor_map import TENSOR_MAP_BYTES


class _Field(NamedTuple):
    """Bits that get `(value - less) >> shift`. Each dimension has its own."""

    position: int
    width: int
    less: int = 0
    shift: int = 0


_FIELDS = {
    "global_address": [_Field(Bit.ADDRESS, 64)],
    "rank": [_Field(Bit.RANK, 3)],
    "interleave_layout": [_Field(Bit.INTERLEAVE, 2)],
    "swizzle_mode": [_Field(Bit.SWIZZLE, 2), _Field(Bit.SWIZZLE_FLIP, 1, shift=32)],
    "fill_mode": [_Field(Bit.FILLS_NAN, 1)],
}
_BY_DIMENSION = {
    "box_dim": [_Field(Bit.BOX, 8, less=1)],
    "global_dim": [_Field(Bit.SIZES, 32, less=1)],
    "global_stride": [_Field(Bit.STRIDES, 32, shift=4), _Field(Bit.HIGH_STRIDES, 4, shift=36)],
    "element_stride": [_Field(Bit.STEPS, 3, less=1)],
}


def _replace(e: Emitter) -> None:
    e.require_target("sm_90a")
    known = ["replace", "tile", "elemtype", "global", "shared::cta", "b1024", "b32", "b64"]
    e.allow(known, _FIELDS, _BY_DIMENSION)
    modifiers, b = e.instruction.modifiers, e.builder
    has_dimension = not _BY_DIMENSION.keys().isdisjoint(modifiers)
    address, *rest, operand = e.operands(2 + has_dimension)
    pointer = locate(e, address, Access(stated_space(e), TENSOR_MAP_BYTES, "store"))
    if "elemtype" in modifiers:
        for position, number in type_fields(e.immediate(operand, range(TF32 + 2))).items():
            width = 4 if position == Bit.TYPE else 1
            e.service(tensor_copies.replace_field, pointer, position, width, number)
        return
    dimensions = range(MAX_RANK - ("global_stride" in modifiers))
    dimension = e.immediate(rest[0], dimensions) if has_dimension else 0
    for field in e.choice(_FIELDS | _BY_DIMENSION):
        value = b.lshr(b.sub(e.word(operand, e.type()), I64(field.less)), I64(field.shift))
        position = field.position + dimension * field.width
        e.service(tensor_copies.replace_field, pointer, position, field.width, value)


def _publish(e: Emitter) -> None:
    """Emit `tensormap.cp_fenceproxy`, with which a warp copies a map to global memory."""
    known = ["cp_fenceproxy", "global", "shared::cta", "tensormap::generic", "release"]
    e.allow(known, SCOPES, ["sync", "aligned"])
    target, source, size = e.operands(3)
    nbytes = e.immediate(size, [TENSOR_MAP_BYTES])
    to = locate(e, target, Access(Space.GLOBAL, nbytes, "store"))
    origin = locate(e, source, Access(Space.SHARED, nbytes, "load"))
    is_last = e.service(services.gather_warp, e.site(), 0, to)
    with e.builder.if_then(e.builder.icmp_unsigned("!=", is_last, I64(0))):
        e.copy(to, origin, I64(nbytes))
        e.set_state("progressed", I64(1))


HANDLERS: dict[str, Handler] = {"tensormap.replace": _replace, "tensormap.cp_fenceproxy": _publish}
