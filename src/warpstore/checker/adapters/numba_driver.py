"""Stands in for the CUDA driver under Numba, whenever the default device is the CPU.

Each patch asks for the default device when it is used, and otherwise passes the call on. So the
GPU's driver starts no earlier than Numba would have started it, and a program can still fork.
"""

# ruff: noqa: SLF001  (Numba keeps its context stack private)

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from cuda.core._utils.cuda_utils import ComputeCapability
from numba.cuda import args, codegen, config
from numba.cuda.cudadrv import devices, driver, nvrtc

from warpstore.backends.cpu.grid import resident_blocks
from warpstore.backends.cuda.driver import OLDEST_DRIVER
from warpstore.checker.adapters import numba_memory, numba_modules
from warpstore.checker.adapters.launches import is_emulating
from warpstore.checker.adapters.patcher import Patch
from warpstore.compiler.nvrtc import to_ptx
from warpstore.errors import DeviceError

# Only the finalisers of a real GPU's objects call these, and one may run at any time.
_RELEASES = {
    *("cuMemFree", "cuMemFreeHost", "cuMemHostUnregister"),
    *("cuEventDestroy", "cuStreamDestroy", "cuLibraryUnload"),
}


def is_chosen() -> bool:
    """Say whether the default device is the CPU. NUMBA_DISABLE_CUDA still disables Numba."""
    return not config.DISABLE_CUDA and is_emulating()


def patches() -> list[Patch]:
    return [
        Patch(driver, "driver", lambda real: _Either(real, _Driver())),
        Patch(devices, "_runtime", lambda real: _Either(real, _Runtime())),
        Patch(devices._DeviceList, "lst", _property(lambda: [_managed_device()])),
        Patch(devices._DeviceList, "current", _property(_managed_device)),
        Patch(codegen.CUDACodeLibrary, "get_cufunc", _function(numba_modules.Function)),
        Patch(args.In, "to_device", _function(numba_memory.to_device)),
        Patch(args.Out, "to_device", _function(numba_memory.to_device)),
        Patch(nvrtc, "Program", lambda real: _function(functools.partial(_Program, real))(real)),
    ]


class _Either:
    def __init__(self, real: object, stand_in: object) -> None:
        self._real, self._stand_in = real, stand_in

    def __getattr__(self, name: str) -> Any:
        is_emulated = name not in _RELEASES and is_chosen()
        return getattr(self._stand_in if is_emulated else self._real, name)


def _function(stand_in: Callable[..., object]) -> Callable[[Any], Callable[..., object]]:
    return lambda real: lambda *a, **k: (stand_in if is_chosen() else real)(*a, **k)


def _property(stand_in: Callable[[], object]) -> Callable[[property], property]:
    return lambda real: property(_function(lambda _: stand_in())(real.fget))


class _Driver:
    """The driver's functions that Numba calls. All work is complete when its call returns."""

    is_available = is_initialized = True
    initialization_error = None

    def get_version(self) -> tuple[int, int]:
        return OLDEST_DRIVER // 1000, OLDEST_DRIVER % 1000 // 10

    def get_device_count(self) -> int:
        return 1

    def get_device(self, number: int = 0) -> Any:
        return _Runtime().get_or_create_context(number).device

    def __getattr__(self, name: str) -> Callable[..., object]:
        if call := _CALLS.get(name.removesuffix("Async")):
            return call
        error = AttributeError if name.startswith("_") else DeviceError
        raise error(f"Numba's {name} needs a GPU, and this check runs on the cpu device")


def _wait(*_: object) -> None:
    numba_memory.backend().synchronize()


def _attribute(code: int, _: int) -> int:
    from warpstore.checker.programs import properties

    return properties.cpu_attribute(int(code))


def _elapsed(start: int, end: int) -> float:
    if not (start and end):
        raise ValueError("both events must have been recorded, and made with timing=True")
    return (end - start) / 1e6


_CALLS: dict[str, Callable[..., object]] = {
    "cuMemcpyHtoD": functools.partial(numba_memory.copy, True, False),
    "cuMemcpyDtoH": functools.partial(numba_memory.copy, False, True),
    "cuMemcpyDtoD": functools.partial(numba_memory.copy, True, True),
    "cuMemsetD8": numba_memory.fill,
    "cuMemGetAddressRange": numba_memory.address_range,
    "cuMemGetInfo": numba_memory.free_and_total,
    "cuDeviceGetAttribute": _attribute,
    "cuEventElapsedTime": _elapsed,
    **dict.fromkeys(["cuCtxSynchronize", "cuStreamSynchronize", "cuStreamWaitEvent"], _wait),
    **dict.fromkeys(["cuEventQuery", "cuEventSynchronize"], _wait),
    **dict.fromkeys(["cuProfilerStart", "cuProfilerStop"], _wait),
}


class _Runtime:
    """One context, which is current on every thread."""

    ensure_context = contextlib.nullcontext
    reset = staticmethod(_wait)

    def get_or_create_context(self, number: int | None) -> Any:
        if number:
            raise DeviceError(f"the cpu device is Numba's device 0, and there is no {number}")
        return _managed_device().get_primary_context()


@functools.cache
def _managed_device() -> Any:
    """Return the one device. It lasts from one check to the next, as its arrays do."""
    return devices._DeviceContextManager(_Device())


class _Device(driver.Device):  # type: ignore[misc]
    id, uuid = 0, "GPU-00000000-0000-0000-0000-000000000000"
    reset = _wait

    def __init__(self) -> None:
        backend = numba_memory.backend()
        self.name = backend.description
        self.compute_capability = ComputeCapability(*divmod(backend.architecture, 10))
        self.COMPUTE_CAPABILITY_MAJOR, self.COMPUTE_CAPABILITY_MINOR = self.compute_capability
        self.primary_context = _Context(self)


class _Context(driver.Context):  # type: ignore[misc]
    push = pop = reset = _wait

    def __init__(self, device: _Device) -> None:
        self.device, self.handle = device, driver.binding.CUcontext()
        self.memory_manager = numba_memory.MemoryManager(context=self)
        self.deallocations = self.memory_manager.deallocations

    def get_active_blocks_per_multiprocessor(self, function: object, threads: int, *_: int) -> int:
        return int(resident_blocks(threads) // self.device.MULTIPROCESSOR_COUNT)

    def create_module_image(self, *_: object) -> None:
        raise DeviceError("the cpu device runs Numba's kernels, and cannot load a module for it")

    def create_stream(self) -> Any:
        """Return a stream whose handle is harmless on a real GPU too."""
        return self.get_legacy_default_stream()

    def create_event(self, timing: bool = True) -> Any:
        return _Event(timing)


class _Event(driver.Event):  # type: ignore[misc]
    """Its handle is the time of its last record, in nanoseconds."""

    def __init__(self, timing: bool) -> None:
        self.handle, self._timing = 0, timing

    def record(self, stream: object = 0) -> None:
        _wait()
        self.handle = time.perf_counter_ns() if self._timing else 0


class _Program:
    """Compiles C++ as `cuda.core.Program` does, which refuses to make PTX with no driver."""

    def __init__(self, real: Any, source: str, language: str, options: Any) -> None:
        self._real = functools.partial(real, source, language, options=options)
        self._source, self._options = source, options

    def compile(self, target: str, logs: object) -> object:
        if target != "ptx":
            return self._real().compile(target, logs=logs)
        flags = [each.decode() for each in self._options.as_bytes("nvrtc")]
        ptx, _ = to_ptx(self._source.encode(), self._options.name, [], flags)
        return driver.ObjectCode.from_ptx(ptx.encode(), name=self._options.name)
