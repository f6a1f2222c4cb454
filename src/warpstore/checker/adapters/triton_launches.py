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
from warpstore.checker.adapters.kernels import pack_word
from warpstore.checker.adapters.launches import divert, is_emulating
from warpstore.checker.adapters.patcher import Patch
from warpstore.checker.adapters.triton_cpu_launcher import launch_on_cpu
from warpstore.checker.adapters.triton_kernels import arguments_of, request_for, unmodelled
from warpstore.runtime.observer import Request

_SCRATCH_POINTERS = 2  # they follow a kernel's own parameters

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
        divert(name, lambda: _describe(kernel, given[:3], given[3], given[9:]), natively)

    return launch


def _describe(compiled: Any, grid: Sequence[int], stream: int, given: Sequence[object]) -> Request:
    if compiled is None:
        raise ValueError("its launcher was taken from it before the check began")
    if reason := unmodelled(compiled.metadata):
        raise ValueError(reason)
    device = gpu.device_for(driver.active.get_current_device(), stream)
    arguments = arguments_of(compiled, given)
    values = [each.pack(functools.partial(gpu.device_pointer, device)) for each in arguments]
    values += [pack_word(0)] * _SCRATCH_POINTERS
    return request_for(device, compiled, grid, stream, arguments, values)
