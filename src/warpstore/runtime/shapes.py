"""Shapes and dtypes as users give them."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpstore import extension_types

MOST_AXES = 64  # as in NumPy


def parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise TypeError(f"a shape is an integer or a tuple of them, not {shape!r}") from None
    if len(lengths) > MOST_AXES:
        raise ValueError(f"a shape has at most {MOST_AXES} axes, not {len(lengths)}")
    return lengths


def parse_dtype(given: DTypeLike) -> np.dtype[Any]:
    """Return a dtype whose bytes a kernel can use as they are. It may be given as PyTorch's."""
    if type(given).__module__ == "torch":
        given = str(given).removeprefix("torch.")
    dtype = extension_types.lookup(given)
    if dtype.hasobject:
        raise TypeError(
            f"an object array holds Python pointers, which a kernel cannot use: {dtype}"
        )
    if dtype != dtype.newbyteorder("<"):
        raise TypeError(f"kernels are little-endian, and {dtype} is big-endian")
    if dtype.itemsize == 0:
        raise TypeError(f"the dtype {dtype} has no size")
    if dtype.shape:
        raise TypeError(f"the axes of the dtype {dtype} belong in the shape")
    return dtype
