"""The public names of a package, each imported on its first use."""

import importlib
import sys
from collections.abc import Callable, Mapping


def names(
    package: str, modules: Mapping[str, str], subpackages: tuple[str, ...] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's lazy `__getattr__`, and a `__dir__` that hides its private modules.

    `modules` maps each public name to its module, relative to the package.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> object:
        if name in subpackages:
            return importlib.import_module(f"{package}.{name}")
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
        return namespace[name]

    def listed() -> list[str]:
        special = (name for name in namespace if name.startswith("__"))
        return [*namespace["__all__"], *subpackages, *special]

    return find, listed
