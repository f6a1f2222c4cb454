"""The one runtime of each device, made on first use."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from warpstore.backends.protocol import Backend
from warpstore.runtime.exit_hook import ExitHook
from warpstore.runtime.runtime import Runtime

if TYPE_CHECKING:
    from warpstore.runtime.device import Device

_opening = threading.Lock()
runtimes: list[Runtime] = []  # those that are open


def runtime_for(ordinal: int | None, new_device: Callable[[Runtime], Device]) -> Runtime:
    """Return the runtime of a GPU, or of the CPU for None."""
    with _opening:
        return _open(ordinal, new_device)


@functools.cache
def _open(ordinal: int | None, new_device: Callable[[Runtime], Device]) -> Runtime:
    runtime = Runtime(_backend(ordinal), new_device)
    ExitHook(runtime)
    runtimes.append(runtime)
    return runtime


def _backend(ordinal: int | None) -> Backend:
    if ordinal is None:
        from warpstore.backends.cpu.backend import CpuBackend

        return CpuBackend()
    from warpstore.backends.cuda.backend import CudaBackend

    return CudaBackend(ordinal)
