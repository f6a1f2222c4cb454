"""Adapters for PyTorch and PyTorch Geometric, both of which are optional."""

import typing as _typing

from warpstore import lazy as _lazy

if _typing.TYPE_CHECKING:
    from warpstore.interop.features import FeatureStore
    from warpstore.interop.loader import Loader
else:
    # Each needs a library that is slow to import and may be missing.
    __getattr__, __dir__ = _lazy.names(__name__, {"FeatureStore": "features", "Loader": "loader"})

__all__ = ["FeatureStore", "Loader"]
