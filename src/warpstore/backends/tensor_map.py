"""The description of a tensor from which a device encodes a tensor map, for tensor copies."""

from collections.abc import Sequence
from typing import NamedTuple

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64


class Im2col(NamedTuple):
    """The box of an im2col map. The corners have one offset for each spatial dimension."""

    lower_corner: Sequence[int]
    upper_corner: Sequence[int]
    channels: int
    pixels: int


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col.

    Dimensions go from the innermost out, and enumerations have the driver's values.
    """

    data_type: int
    address: int
    sizes: Sequence[int]
    strides: Sequence[int]  # in bytes, of every dimension but the first
    box: Sequence[int] | Im2col
    element_strides: Sequence[int]
    interleave: int = 0
    swizzle: int = 0
    l2_promotion: int = 0
    fill: int = 0
