"""Containers, lent to other libraries' kernels."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from warpstore.compiler.cuda_cpp import INCLUDE_DIR
from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.runtime.arguments import Arguments, must_outlive_launch
from warpstore.runtime.container import Container, count_launch
from warpstore.runtime.in_flight import Work
from warpstore.runtime.queue import Queue, queue_for
from warpstore.runtime.scopes import Scope
from warpstore.runtime.view_lease import NAP_SECONDS, ViewLease

if TYPE_CHECKING:
    from warpstore.runtime.device import Device

_ANY_VIEW = Parameter(0, ParamKind.UNKNOWN, Element(Kind.OPAQUE, 0))


def include_dir() -> str:
    """Return the folder of `warpstore.cuh`, for another compiler's -I."""
    return str(INCLUDE_DIR)


class Viewable(Container):
    """A public container."""

    _device: Device

    def view(self, *, stream: object = None) -> AbstractContextManager[np.ndarray[Any, Any]]:
        """Lend the container to the kernels that another library launches in a `with` block.

        Args:
            stream: The stream of those launches. None is PyTorch's current stream if PyTorch is
                using the GPU, and else the default stream.

        Returns:
            A context manager that gives the bytes of the container's C++ view, as an array of one
            struct, which CuPy passes by value. They are valid until the block ends.

        Raises:
            ValueError: The container is closed.
            DeviceError: The stream is being captured into a CUDA graph.
        """
        return cast(AbstractContextManager[Any], _ViewScope(self, stream))


def device_of(container: Viewable) -> Device:
    return container._device


class _ViewScope(Scope):
    def __init__(self, container: Viewable, stream: object) -> None:
        super().__init__()
        self._container, self._stream = container, stream
        self._close: Callable[[], None] | None = None

    def __enter__(self) -> np.ndarray[Any, Any]:
        if self._close:
            raise ValueError("a view is used once; call view() again for another")
        queue = queue_for(self._container._device, self._stream)
        queue.refuse_capture("view()", "pass the container to a warpstore kernel instead")
        view = ViewLease(queue, repr(self._container), self.watch())
        self._close = view.close
        try:
            while not self._try_to_open(view, queue):
                time.sleep(NAP_SECONDS)
            return np.frombuffer(view.packed, [("private", np.uint64, len(view.packed) // 8)])
        except BaseException:
            view.close()
            raise

    def leave(self, kind: Any, exception: BaseException | None, traceback: Any) -> None:
        assert self._close
        self._close()

    def _try_to_open(self, view: ViewLease, queue: Queue) -> bool:
        container, runtime = self._container, queue.runtime
        runtime.raise_errors()
        caller = runtime.errors.local.caller
        container._prepare(queue)
        assert container._lock
        with container._lock:
            container._prepare(queue)  # again, as for a launch
            lease = container._lease(_ANY_VIEW, Arguments(queue, caller))
            assert lease is not None
            view.packed = lease.view
            # A new view would starve a call that waits for views, unless it waits for this thread.
            is_awaited = any(each.is_awaited for each in lease.resources)
            if is_awaited and not any(each.is_own for each in runtime.in_flight.open_views()):
                return False
            for record in lease.records:
                runtime.errors.admit(record, caller)
            for resource in lease.resources:
                resource.begin_launch()
            holding = container if must_outlive_launch(lease) else None
            runtime.in_flight.add(view, Work(view, queue.stream, [lease], holding, caller))
            count_launch([lease])
            return True
