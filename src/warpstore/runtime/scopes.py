"""A `with` block whose end can be seen, even if Ctrl-C lands as Python enters its `__exit__`."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from warpstore.runtime.tracing import compilable


class _Exit:
    """An `__exit__` that the `with` statement alone holds, so that it dies with the block."""

    def __get__(self, scope: "Scope | None", kind: "type[Scope]") -> Callable[..., None]:
        if scope is None:
            return kind.leave
        leave = functools.partial(kind.leave, scope)
        scope.offered = weakref.ref(leave)
        return leave


class Scope(ABC):
    __exit__ = _Exit()

    def __init_subclass__(cls) -> None:
        compilable(cls)

    def __init__(self) -> None:
        self.offered: Callable[[], object] = lambda: None

    def watch(self) -> Callable[[], bool]:
        """Return a call that says whether the `with` statement was left. Use it in `__enter__`."""
        held = self.offered if self.offered() else lambda: True
        return lambda: held() is None

    @abstractmethod
    def leave(self, kind: Any, exception: BaseException | None, traceback: Any) -> None: ...
