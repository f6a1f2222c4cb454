"""The C++ type in which each dtype is added. Those that CUDA lacks are in addends.cuh."""

from typing import Any

import numpy as np

from warpstore.devices import dlpack
from warpstore.devices.buffer import is_on_device

# Unsigned sums have the bits of signed ones.
_ADDENDS = {
    **{f"{sign}int{bits}": f"u{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{"float16": "Half", "bfloat16": "BrainFloat", "float32": "float", "float64": "double"},
    **{"complex64": "float", "complex128": "double"},
}


def addend(dtype: np.dtype[Any], given: Any = ()) -> str:
    if dtype.name not in _ADDENDS:
        raise TypeError(f"add_at is for integers, floats and complex numbers, not {dtype}")
    if not is_on_device(given):
        values = dlpack.view_on_host(given) if dlpack.is_tensor(given) else np.asarray(given)
        lossy = {"i": "fcV", "u": "fcV", "c": ""}.get(dtype.kind, "c")
        if values.size and values.dtype.kind in lossy:
            raise TypeError(f"add_at cannot add {values.dtype} to {dtype} without losing a part")
    return _ADDENDS[dtype.name]
