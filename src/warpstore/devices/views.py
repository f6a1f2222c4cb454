"""Containers, lent to other libraries' kernels."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from warpstore.devices.arguments import Container
from warpstore.devices.compiler import INCLUDE_DIR
from warpstore.devices.loans import Loan
from warpstore.devices.parameters import Element, Kind, Parameter, Shape

if TYPE_CHECKING:
    from warpstore.devices.device import Device

_ANY_VIEW = Parameter(0, Shape.UNTOLD, Element(Kind.OPAQUE, 0))


def include_dir() -> str:
    """The folder of `warpstore.cuh`, for another compiler's -I."""
    return str(INCLUDE_DIR)


class Viewable(Container):
    @property
    @abstractmethod
    def _home(self) -> Device: ...

    @contextlib.contextmanager
    def view(self, *, stream: object = None) -> Iterator[np.ndarray[Any, Any]]:
        """The bytes of its C++ view, for kernels that the `with` block launches on `stream`.

        They come as an array of one struct, which CuPy passes by value.
        """
        runtime, handle = self._home._runtime, self._home._stream(stream)
        loan = Loan(runtime.backend, handle, repr(self))
        try:
            runtime.refuse_if_forked()
            self._prepare(handle)
            with runtime.lock:
                runtime.check()
                self._prepare(handle)  # as for a launch
                lease = self._lease(_ANY_VIEW, runtime, ())
                assert lease is not None
                packed, *lessors = lease
                for each in lessors:
                    each.begin_launch()
                runtime.lend(loan, self, lessors)
            yield np.frombuffer(packed, [("private", np.uint64, len(packed) // 8)])
        finally:
            loan.close()
