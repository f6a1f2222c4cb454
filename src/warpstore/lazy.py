"""The public names of a package, each imported on its first use."""

import importlib
import sys
from collections.abc import Callable, Mapping


def names(
    package: str, homes: Mapping[str, str], subpackages: tuple[str, ...] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__`, and a `__dir__` that leaves out its insides.

    `homes` gives the module of each name, within the package.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> object:
        if name in subpackages:
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        return namespace[name]

    def listed() -> list[str]:
        special = (name for name in namespace if name.startswith("__"))
        return [*namespace["__all__"], *subpackages, *special]

    return find, listed
