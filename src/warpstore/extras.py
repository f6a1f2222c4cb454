"""Libraries that only an extra installs."""

import importlib
from types import ModuleType


def require(module: str, extra: str, feature: str) -> ModuleType:
    """The module. Without it, an ImportError that says which extra `feature` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name or module}, which comes with the '{extra}' extra: "
            f"pip install '.[{extra}]' in warpstore's folder",
            name=error.name,
        ) from None
