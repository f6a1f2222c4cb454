"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str, feature: str) -> ModuleType:
    """Import and return `module`, or raise an ImportError that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name or module}, which comes with the '{extra}' extra: "
            f"pip install '.[{extra}]' in warpstore's folder",
            name=error.name,
        ) from None
