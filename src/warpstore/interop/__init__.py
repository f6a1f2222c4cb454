"""warpstore beside Numba, CuPy, Triton, PyTorch and PyTorch Geometric, all of them optional."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warpstore.interop.features import FeatureStore
    from warpstore.interop.loader import Loader

__all__ = ["FeatureStore", "Loader"]

_HOMES = {"FeatureStore": "features", "Loader": "loader"}


def __getattr__(name: str) -> Any:
    """On first use, since each needs a library that is slow to import and may be missing."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
