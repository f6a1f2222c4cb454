"""Registers the public classes with torch.compile, without importing PyTorch.

Nothing happens until the program imports Dynamo, PyTorch's tracer, which it may do before or after
it imports warpstore. The plugin then gets every class and instance so far, and each later one.

There is no lock, because it would be held during imports. Instead the plugin accepts duplicates,
and each side publishes its own state before it reads the other's.
"""

import functools
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

_DYNAMO = "torch._dynamo"
_PLUGIN = "warpstore.interop.dynamo"
# The classes whose instances can be arguments of custom operators.
_OPERANDS = ("Array", "Store")

_classes: list[type] = []
_instances = weakref.WeakValueDictionary[int, object]()
_plugin: ModuleType | None = None


def compilable(cls: _Class) -> _Class:
    """Mark a class whose methods may be called inside a compiled function."""
    if cls.__name__ in _OPERANDS:
        _track_instances(cls)
    _classes.append(cls)
    if _plugin:
        _plugin.add_class(cls)
    elif sys.modules.get(_DYNAMO):
        importlib.import_module(_DYNAMO)  # waits, if another thread is still importing it
        _load_plugin()
    return cls


def _track_instances(cls: Any) -> None:
    initialize = cls.__init__

    @functools.wraps(initialize)
    def tracked(self: object, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        _instances[id(self)] = self
        if _plugin:
            _plugin.add_instance(self)

    cls.__init__ = tracked


def _load_plugin() -> None:
    global _plugin
    _plugin = importlib.import_module(_PLUGIN)
    for cls in _classes[:]:
        _plugin.add_class(cls)
    for reference in _instances.valuerefs():
        if (instance := reference()) is not None:
            _plugin.add_instance(instance)


class _DynamoFinder(threading.local):
    """An import hook that loads the plugin as soon as Dynamo has been imported."""

    is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _DYNAMO or self.is_searching:
            return None
        self.is_searching = True
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.is_searching = False
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec, _load_plugin)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """Wraps a module's loader, and calls `on_import` once the module has run."""

    def __init__(self, spec: ModuleSpec, on_import: Callable[[], None]) -> None:
        self._spec, self._on_import = spec, on_import
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._on_import()


if _DYNAMO not in sys.modules:
    # The list is replaced, since an import on another thread may be iterating over it.
    sys.meta_path = [_DynamoFinder(), *sys.meta_path]
