"""The dtypes that ml_dtypes adds to NumPy: bfloat16, the 8-bit floats and others."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np


def lookup(description: Any) -> np.dtype[Any]:
    """Return `np.dtype(description)`, importing ml_dtypes if a name such as "bfloat16" needs it."""
    try:
        dtype: np.dtype[Any] = np.dtype(description)
    except TypeError:
        importlib.import_module("ml_dtypes")
        dtype = np.dtype(description)
    return dtype


def is_extension(dtype: np.dtype[Any]) -> bool:
    """Return whether a dtype is from ml_dtypes. Its `kind` varies: "V", "f" or "c"."""
    return bool(dtype.type.__module__ == "ml_dtypes")


def as_void(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Replace each extension type in `dtype` with a void of its size, as a .npy header does."""
    return replace_leaves(
        dtype, lambda leaf: np.dtype(f"V{leaf.itemsize}") if is_extension(leaf) else leaf
    )


def replace_leaves(
    dtype: np.dtype[Any], replace: Callable[[np.dtype[Any]], np.dtype[Any]]
) -> np.dtype[Any]:
    """Rebuild `dtype` with `replace` applied, in field order, to each scalar type within it."""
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
