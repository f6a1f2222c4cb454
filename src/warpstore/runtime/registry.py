"""The one runtime of each device, made on first use."""

import functools
import threading

from warpstore.backends.protocol import Backend
from warpstore.runtime.exit_hook import ExitHook
from warpstore.runtime.runtime import Runtime

_opening = threading.Lock()
runtimes: list[Runtime] = []  # those that are open


def runtime_for(ordinal: int | None) -> Runtime:
    """The runtime of a GPU, or of the CPU for None."""
    with _opening:
        return _open(ordinal)


@functools.cache
def _open(ordinal: int | None) -> Runtime:
    runtime = Runtime(_backend(ordinal))
    ExitHook(runtime)
    runtimes.append(runtime)
    return runtime


def _backend(ordinal: int | None) -> Backend:
    if ordinal is None:
        from warpstore.backends.cpu.backend import CpuBackend

        return CpuBackend()
    from warpstore.backends.cuda.backend import CudaBackend

    return CudaBackend(ordinal)
