"""The bits of a tensor map, as an H100 and its driver lay them out, and the driver's checks."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum

from warpstore.backends.tensor_map import TENSOR_MAP_BYTES, Im2col, TensorMap


class Bit(IntEnum):
    """Where each field starts. A size, a rank or a step is stored less one."""

    ADDRESS = 0
    IS_IM2COL = 64
    RANK = 68
    TYPE = 71
    INTERLEAVE = 75
    SWIZZLE = 77
    FILLS_NAN = 79
    ROUNDS_TO_TF32 = 80
    L2_PROMOTION = 81
    SWIZZLE_FLIP = 86
    # A stride counts 16 bytes, and has its low 32 bits apart from its high 4.
    STRIDES = 96
    HIGH_STRIDES = 224
    SIZES = 256
    STEPS = 416
    BOX = 440
    # An im2col box has its channels first. Each corner's offsets share 16 bits.
    LOWER_CORNER = 448
    UPPER_CORNER = 464
    PIXELS = 480
    # The driver fills these in, and no copy reads them.
    BOX_BYTES = 512
    SWIZZLE_PERIOD = 576


MAX_RANK = 5
# The element types, in the order of the field's values. The second "f32" flushes subnormals.
TYPES = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16"]
TYPE_BYTES = [int(each.lstrip("busf")) // 8 for each in TYPES]
F32, FLUSHED_F32, TF32 = 7, 8, 11
# `tensormap.replace` numbers the types as above, and then has tf32. The driver's order differs.
_FROM_DRIVER = [*range(8), 9, 10, FLUSHED_F32, TF32, TF32 + 1]
_MAX_BOX_BYTES = 228 << 10


def type_fields(number: int) -> dict[int, int]:
    """Return the fields, by position, for an element type as PTX numbers them."""
    if number < TF32:
        return {Bit.TYPE: number}
    return {Bit.TYPE: F32 + number - TF32, Bit.ROUNDS_TO_TF32: 1}


def encode(tensor: TensorMap) -> bytes:
    """Return a map's bytes. ValueError, with the reason, if the driver would refuse it."""
    for holds, requirement in _requirements(tensor):
        if not holds:
            raise ValueError(f"a tensor map needs {requirement}")
    rank, box = len(tensor.sizes), tensor.box
    fields = _type_fields(tensor) | {
        Bit.ADDRESS: tensor.address,
        Bit.RANK: rank - 1,
        Bit.INTERLEAVE: tensor.interleave,
        Bit.SWIZZLE: tensor.swizzle,
        Bit.FILLS_NAN: tensor.fill,
        Bit.L2_PROMOTION: tensor.l2_promotion,
        Bit.BOX_BYTES: _box_bytes(tensor),
        Bit.SWIZZLE_PERIOD: 128 << tensor.swizzle if tensor.swizzle else 16,
        **_array(Bit.STRIDES, 32, [each >> 4 for each in tensor.strides]),
        **_array(Bit.HIGH_STRIDES, 4, [each >> 36 for each in tensor.strides]),
        **_array(Bit.SIZES, 32, [each - 1 for each in tensor.sizes]),
        **_array(Bit.STEPS, 3, [each - 1 for each in tensor.element_strides]),
    }
    if isinstance(box, Im2col):
        fields |= {Bit.IS_IM2COL: 1, Bit.BOX: box.channels - 1, Bit.PIXELS: box.pixels - 1}
        fields |= _array(Bit.LOWER_CORNER, 16 // (rank - 2), box.lower_corner)
        fields |= _array(Bit.UPPER_CORNER, 16 // (rank - 2), box.upper_corner)
    else:
        fields |= _array(Bit.BOX, 8, [each - 1 for each in box])
    return sum(value << at for at, value in fields.items()).to_bytes(TENSOR_MAP_BYTES, "little")


def extent(encoded: bytes) -> range:
    """Return the addresses from the start of a map's tensor to its end."""
    bits = int.from_bytes(encoded[:TENSOR_MAP_BYTES], "little")

    def field(position: int, width: int, index: int = 0) -> int:
        return bits >> position + index * width & (1 << width) - 1

    interleave, address = field(Bit.INTERLEAVE, 2), field(Bit.ADDRESS, 64)
    element_bytes = 8 << interleave if interleave else TYPE_BYTES[field(Bit.TYPE, 4) % len(TYPES)]
    nbytes = (field(Bit.SIZES, 32) + 1) * element_bytes
    for index in range(min(field(Bit.RANK, 3), MAX_RANK - 1)):
        stride = field(Bit.HIGH_STRIDES, 4, index) << 36 | field(Bit.STRIDES, 32, index) << 4
        nbytes += field(Bit.SIZES, 32, index + 1) * stride
    return range(address, address + min(nbytes, 1 << 57))


def _array(position: int, width: int, values: Sequence[int]) -> dict[int, int]:
    return {position + index * width: each % (1 << width) for index, each in enumerate(values)}


def _type_fields(tensor: TensorMap) -> dict[int, int]:
    return type_fields(_FROM_DRIVER[tensor.data_type])


def _element_bytes(tensor: TensorMap) -> int:
    return TYPE_BYTES[_type_fields(tensor)[Bit.TYPE]]


def _box_bytes(tensor: TensorMap) -> int:
    if isinstance(box := tensor.box, Im2col):
        return box.channels * box.pixels * _element_bytes(tensor)
    return math.prod(map(int.__floordiv__, box, tensor.element_strides)) * _element_bytes(tensor)


def _requirements(tensor: TensorMap) -> Iterator[tuple[bool, str]]:
    """Yield each check. A later one may assume that the earlier ones hold."""
    rank, box = len(tensor.sizes), tensor.box
    yield 0 <= tensor.data_type < len(_FROM_DRIVER), "an element type that sm_90 has"
    yield 0 <= tensor.interleave <= 2, "a known interleave"
    yield 0 <= tensor.swizzle <= 3, "a swizzle that sm_90 has"
    yield 0 <= tensor.l2_promotion <= 3, "a known L2 promotion"
    is_float = "f" in TYPES[_type_fields(tensor)[Bit.TYPE]]
    yield 0 <= tensor.fill <= is_float, "a fill of zeros, or of NaNs for floats"
    least = 3 if tensor.interleave or isinstance(box, Im2col) else 1
    yield least <= rank <= MAX_RANK, f"{least} to {MAX_RANK} dimensions"
    yield len(tensor.strides) + 1 == rank == len(tensor.element_strides), "strides for its rank"
    unit = 32 if tensor.interleave == 2 else 16
    yield tensor.address in range(0, 1 << 57, unit), f"an address that is a multiple of {unit}"
    yield all(1 <= each <= 1 << 32 for each in tensor.sizes), "sizes from 1 to 2**32"
    fits = all(each in range(0, 1 << 40, unit) for each in tensor.strides)
    yield fits, f"strides that are multiples of {unit} bytes, below 2**40"
    yield all(1 <= each <= 8 for each in tensor.element_strides), "element strides from 1 to 8"
    if isinstance(box, Im2col):
        yield from _im2col_requirements(tensor, box)
    else:
        yield len(box) == rank and all(1 <= each <= 256 for each in box), "box sizes from 1 to 256"
    row = (box.channels if isinstance(box, Im2col) else box[0]) * _element_bytes(tensor)
    yield row % 16 == 0, "a box whose rows are a multiple of 16 bytes"
    if tensor.swizzle and not tensor.interleave:
        yield row <= 16 << tensor.swizzle, "a box whose rows are no wider than its swizzle"
    yield _box_bytes(tensor) <= _MAX_BOX_BYTES, "a box that fits in shared memory"


def _im2col_requirements(tensor: TensorMap, box: Im2col) -> Iterator[tuple[bool, str]]:
    spatial = tensor.sizes[:-2] if tensor.interleave else tensor.sizes[1:-1]
    most = 1 << 16 // len(spatial) - 1
    for corner in (box.lower_corner, box.upper_corner):
        fits = len(corner) == len(spatial) and all(-most <= each < most for each in corner)
        yield fits, f"corners from {-most} to {most - 1}"
    for size, lower, upper in zip(spatial, box.lower_corner, box.upper_corner, strict=True):
        yield 0 < size + upper - lower < 1 << 31, "a bounding box that is not empty"
    yield 1 <= box.channels <= 256 and 1 <= box.pixels <= 1024, "256 channels, 1,024 pixels at most"
