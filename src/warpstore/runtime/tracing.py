"""Registers the public classes with torch.compile, without importing PyTorch.

Nothing happens until the program imports Dynamo, PyTorch's tracer, which it may do before or after
it imports warpstore. The plugin then gets every class and instance so far, and each later one.

There is no lock, because it would be held during imports. Instead the plugin accepts duplicates,
and each side publishes its own state before it reads the other's.
"""

import functools
import importlib
import sys
import weakref
from types import ModuleType
from typing import Any, TypeVar

from warpstore.import_hook import ImportWatcher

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


if _DYNAMO not in sys.modules:
    ImportWatcher([_DYNAMO], lambda name: _load_plugin()).install()
