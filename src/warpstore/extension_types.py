"""The dtypes that ml_dtypes adds to NumPy: bfloat16, the 8-bit floats and others."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np


def lookup(description: Any) -> np.dtype[Any]:
    """As np.dtype, which knows names such as "bfloat16" only once ml_dtypes is imported."""
    try:
        dtype: np.dtype[Any] = np.dtype(description)
    except TypeError:
        importlib.import_module("ml_dtypes")
        dtype = np.dtype(description)
    return dtype


def is_extension(dtype: np.dtype[Any]) -> bool:
    """The kind does not tell: most of them are "V", and some are "f" or "c"."""
    return bool(dtype.type.__module__ == "ml_dtypes")


def as_void(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """With plain bytes in place of each extension type, as a .npy header has it."""
    return replace_leaves(
        dtype, lambda leaf: np.dtype(f"V{leaf.itemsize}") if is_extension(leaf) else leaf
    )


def replace_leaves(
    dtype: np.dtype[Any], replace: Callable[[np.dtype[Any]], np.dtype[Any]]
) -> np.dtype[Any]:
    """Calls `replace`, in field order, on each type that has no fields or axes of its own."""
    if dtype.subdtype is not None:
        return np.dtype((replace_leaves(dtype.base, replace), dtype.shape))
    if dtype.names is None or dtype.fields is None:
        return replace(dtype)
    fields = [dtype.fields[name] for name in dtype.names]
    description: Any = {
        "names": dtype.names,
        "formats": [replace_leaves(field[0], replace) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
    }
    return lookup(description)
