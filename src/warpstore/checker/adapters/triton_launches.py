"""Intercepts Triton's launches. On a GPU, all of them end in a call of a `CudaLauncher`."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, driver

from warpstore.checker.adapters import gpu, triton_driver, triton_timing
from warpstore.checker.adapters.launches import divert, is_emulating
from warpstore.checker.adapters.patcher import Patch
from warpstore.checker.adapters.triton_cpu_launcher import launch_on_cpu
from warpstore.checker.adapters.triton_kernels import arguments_of, request_for
from warpstore.checker.adapters.triton_parameters import (
    Scratch,
    allocate_scratch,
    allocating_once,
    parameters_of,
)
from warpstore.runtime.observer import Request

# A launcher does not know its kernel.
_kernels = weakref.WeakKeyDictionary[object, weakref.ref[Any]]()
_benchmark = threading.local()


def patches() -> list[Patch]:
    return [
        Patch(CompiledKernel, "run", _wrap_run_property),
        Patch(CudaLauncher, "__call__", _wrap_launch),
        Patch(Autotuner, "_bench", _wrap_benchmark),
        *triton_driver.patches(),
        *triton_timing.patches(),
    ]


def _wrap_run_property(run: property) -> property:
    def launcher_of(kernel: Any) -> object:
        if is_emulating():
            kernel._init_handles()  # noqa: SLF001
            return functools.partial(launch_on_cpu, kernel)
        launcher = run.__get__(kernel)
        _kernels[launcher] = weakref.ref(kernel)
        return launcher

    return property(launcher_of)


def _wrap_benchmark(bench: Callable[..., object]) -> Callable[..., object]:
    """Check only each autotuning candidate's warm-up launch, so that the same one wins."""

    def benchmark(*args: object, **options: object) -> object:
        _benchmark.launched = set()
        try:
            return bench(*args, **options)
        finally:
            _benchmark.launched = None

    return benchmark


def _wrap_launch(call: Callable[..., None]) -> Callable[..., None]:
    def launch(launcher: object, *given: Any, **named: Any) -> None:
        natively = functools.partial(call, launcher, *given, **named)
        if (launched := getattr(_benchmark, "launched", None)) is not None:
            if launcher in launched:
                return natively()
            launched.add(launcher)
        if 0 in given[:3]:  # an empty grid
            return natively()
        kernel = _kernels[launcher]() if launcher in _kernels else None
        name = kernel.name if kernel else gpu.kernel_name(*given[4:5])
        scratch: list[Scratch] = []  # alive until the launch is queued, as in Triton
        with allocating_once():
            describe = functools.partial(_describe, kernel, given[:3], given[3], given[9:], scratch)
            divert(name, describe, natively)

    return launch


def _describe(
    compiled: Any, grid: Sequence[int], stream: int, given: Sequence[object], scratch: list[Scratch]
) -> Request:
    """Describe a launch, and put the memory that it allocates in `scratch`.

    A programmatic dependent launch becomes an ordinary one, which starts later and is as valid.
    """
    if compiled is None:
        raise ValueError("its launcher was taken from it before the check began")
    device = gpu.device_for(driver.active.get_current_device(), stream)
    translate = functools.partial(gpu.device_pointer, device)
    arguments = arguments_of(compiled, given)
    values = [value for _, value in parameters_of(compiled.metadata, arguments, translate)]
    scratch += allocate_scratch(compiled.metadata, grid, stream)
    spans = [each.span._replace(address=translate(each.span.address)) for each in scratch]
    return request_for(device, compiled, grid, stream, arguments, values, spans)
