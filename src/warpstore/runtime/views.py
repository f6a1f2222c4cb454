"""Containers, lent to other libraries' kernels."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from warpstore.compiler.cuda_cpp import INCLUDE_DIR
from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.runtime.arguments import Container
from warpstore.runtime.resource import must_outlive_launch
from warpstore.runtime.scopes import Scope
from warpstore.runtime.view_lease import NAP_SECONDS, ViewLease

if TYPE_CHECKING:
    from warpstore.runtime.device import Device

_ANY_VIEW = Parameter(0, ParamKind.UNKNOWN, Element(Kind.OPAQUE, 0))


def include_dir() -> str:
    """The folder of `warpstore.cuh`, for another compiler's -I."""
    return str(INCLUDE_DIR)


class Viewable(Container):
    @property
    @abstractmethod
    def _home(self) -> Device: ...

    def view(self, *, stream: object = None) -> AbstractContextManager[np.ndarray[Any, Any]]:
        """The bytes of its C++ view, for kernels that the `with` block launches on `stream`.

        They come as an array of one struct, which CuPy passes by value.
        """
        return cast(AbstractContextManager[Any], _Lending(self, stream))


class _Lending(Scope):
    def __init__(self, container: Viewable, stream: object) -> None:
        super().__init__()
        self._container, self._stream = container, stream
        self._close: Callable[[], None] | None = None

    def __enter__(self) -> np.ndarray[Any, Any]:
        if self._close:
            raise ValueError("a view is used once; call view() again for another")
        device = self._container._home
        device._runtime.refuse_if_forked()
        stream = device._stream(self._stream)
        lease = ViewLease(device._runtime.backend, stream, repr(self._container), self.watch())
        self._close = lease.close
        try:
            while not self._try_to_lend(lease):
                time.sleep(NAP_SECONDS)
            return np.frombuffer(lease.packed, [("private", np.uint64, len(lease.packed) // 8)])
        except BaseException:
            lease.close()
            raise

    def leave(self, kind: Any, exception: BaseException | None, traceback: Any) -> None:
        assert self._close
        self._close()

    def _try_to_lend(self, lease: ViewLease) -> bool:
        container, runtime = self._container, self._container._home._runtime
        container._prepare(lease.stream)
        with runtime.lock:
            runtime.raise_errors()
            container._prepare(lease.stream)  # as for a launch
            lent = container._lease(_ANY_VIEW, runtime, ())
            assert lent is not None
            lease.packed, *resources = lent
            if runtime.must_give_way(resources):
                return False
            for each in resources:
                each.begin_launch()
            runtime.lend(lease, container if must_outlive_launch(resources) else None, resources)
            return True
