"""The C++ type in which each dtype is added. Those that CUDA lacks are in addends.cuh."""

from typing import Any

import numpy as np

from warpstore.runtime import host_data
from warpstore.runtime.buffer import is_on_device
from warpstore.runtime.number_types import number_type

# Unsigned sums have the bits of signed ones.
_ADDENDS = {
    **{f"{sign}int{bits}": f"u{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{"float16": "Half", "bfloat16": "BrainFloat", "float32": "float", "float64": "double"},
    **{"complex64": "float", "complex128": "double"},
}


def addend(dtype: np.dtype[Any], given: Any = ()) -> str:
    """Return the C++ type that adds this dtype, or raise if `given` cannot be added to it."""
    if dtype.name not in _ADDENDS:
        raise TypeError(f"add_at is for integers, floats and complex numbers, not {dtype}")
    if dtype.kind in "iu" and not is_on_device(given):
        values = host_data.as_array(given)
        if values.size and (number := number_type(values.dtype)) and not number.is_integer:
            raise TypeError(f"add_at cannot add {values.dtype} to {dtype} without losing a part")
    return _ADDENDS[dtype.name]
