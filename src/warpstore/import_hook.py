"""An import hook that reports when a module has been imported, without importing it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder that delegates to the others, and calls `imported` once the module has run."""

    def __init__(self, names: Collection[str], imported: Callable[[str], None]) -> None:
        self._names, self._imported = names, imported
        self._searching = threading.local()

    def install(self) -> None:
        # The list is replaced, since an import on another thread may be iterating over it.
        sys.meta_path = [self, *sys.meta_path]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.install()
        try:
            yield
        finally:
            sys.meta_path = [each for each in sys.meta_path if each is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other finders, such as numba-cuda's, delegate too, and would recurse into this one.
        if name not in self._names or vars(self._searching).get(name):
            return None
        vars(self._searching)[name] = True
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            del vars(self._searching)[name]
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec, self._imported)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """A proxy for a module's loader, until the module runs."""

    def __init__(self, spec: ModuleSpec, imported: Callable[[str], None]) -> None:
        self._spec, self._imported = spec, imported
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._imported(self._spec.name)
