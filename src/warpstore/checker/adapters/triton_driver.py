"""The driver that Triton sees while its kernels go to the CPU device. It describes an H100.

No state of Triton's outlives it. Kernels are compiled under a device number of their own, and none
is given a module or a launcher to keep.
"""

import functools
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from triton import knobs, testing
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import ty_to_cpp
from triton.compiler import CompiledKernel
from triton.runtime import OutOfResources, driver

from warpstore.backends.tensor_map import Im2col, TensorMap
from warpstore.checker.adapters.launches import is_emulating
from warpstore.checker.adapters.patcher import Patch
from warpstore.checker.adapters.triton_kernels import WARP_SIZE
from warpstore.runtime.device import device
from warpstore.runtime.queue import runtime_of

_DEVICE = -1  # as PyTorch numbers the CPU
_MAX_THREADS = 1024
_PROPERTIES = {
    "max_shared_mem": 227 << 10,
    "max_num_regs": 1 << 16,
    # The CPU device holds this many blocks of any size at once, so a persistent grid is resident.
    "multiprocessor_count": 8,
    "warpSize": WARP_SIZE,
    "sm_clock_rate": 1_980_000,
    "mem_clock_rate": 2_619_000,
    "mem_bus_width": 5120,
}
_L2_PROMOTION_128B = 2
_RESOURCE_USAGE = re.compile(r"REG:(\d+) STACK:(\d+)")


def patches() -> list[Patch]:
    return [
        Patch(type(driver), "active", _wrap_active),
        Patch(CompiledKernel, "_init_handles", _wrap_load),
    ]


class _Event:
    """A point in the host's time, with the methods of `torch.cuda.Event`."""

    def __init__(self, enable_timing: bool = False) -> None:
        self.seconds = 0.0

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1e3 * (end.seconds - self.seconds)


class _DeviceInterface:
    """What Triton uses of `torch.cuda`."""

    Event = _Event

    def current_device(self) -> int:
        return _DEVICE

    def synchronize(self, ordinal: object = None) -> None:
        runtime_of(device("cpu")).backend.synchronize()


class _Utilities:
    """Triton's `CudaUtils`. Dimensions come outermost first, and strides in elements."""

    def __init__(self, native_driver: Callable[[], Any]) -> None:
        self._native_driver = native_driver

    def get_device_properties(self, ordinal: object) -> dict[str, int]:
        return dict(_PROPERTIES)

    def cuOccupancyMaxActiveClusters(self, function: object, shared: int, blocks: int) -> int:
        return max(_PROPERTIES["multiprocessor_count"] // blocks, 1)

    def set_printf_fifo_size(self, nbytes: int) -> None:
        """Accept any size, since the CPU device prints at once."""

    def unload_module(self, module: int) -> None:
        """Unload a kernel that a GPU loaded earlier, and that is collected now."""
        self._native_driver().utils.unload_module(module)

    def fill_tma_descriptor_tiled(
        self,
        address: int,
        swizzle: int,
        item_bytes: int,
        data_type: int,
        box: Sequence[int] | Im2col,
        shape: Sequence[int],
        strides: Sequence[int],
        padding: int,
        element_strides: Sequence[int] | None = None,
    ) -> bytes:
        tensor = TensorMap(
            data_type,
            address,
            sizes=shape[::-1],
            strides=[item_bytes * each for each in strides[-2::-1]],
            box=box if isinstance(box, Im2col) else box[::-1],
            element_strides=(element_strides or [1] * len(shape))[::-1],
            swizzle=swizzle,
            l2_promotion=_L2_PROMOTION_128B,
            fill=padding,
        )
        return runtime_of(device("cpu")).backend.encode_tensor_map(tensor)

    fill_tma_descriptor = fill_tma_descriptor_tiled  # its name in Triton 3.6

    def fill_tma_descriptor_im2col(
        self,
        address: int,
        swizzle: int,
        item_bytes: int,
        data_type: int,
        block: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int],
        padding: int,
        lower_corner: Sequence[int],
        upper_corner: Sequence[int],
        element_strides: Sequence[int],
    ) -> bytes:
        pixels, channels = block
        box = Im2col(lower_corner[::-1], upper_corner[::-1], channels, pixels)
        return self.fill_tma_descriptor_tiled(
            address, swizzle, item_bytes, data_type, box, shape, strides, padding, element_strides
        )


class CpuDriver:
    """The methods of Triton's `CudaDriver`, for the CPU device."""

    def __init__(self, native_driver: Callable[[], Any]) -> None:
        self.utils = _Utilities(native_driver)

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", 90, WARP_SIZE)

    def get_device_capability(self, ordinal: object = None) -> tuple[int, int]:
        return 9, 0

    def get_current_device(self) -> int:
        return _DEVICE

    def set_current_device(self, ordinal: object) -> None:
        """Accept any number, since all of them mean the CPU device."""

    def get_current_stream(self, ordinal: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_interface(self) -> _DeviceInterface:
        return _DeviceInterface()

    def map_python_to_cpp_type(self, kind: str) -> str:
        return str(ty_to_cpp(kind))

    def get_benchmarker(self) -> Any:
        return testing.do_bench

    def allocate_default_profile_scratch(self, nbytes: int, alignment: int, stream: int) -> object:
        import torch

        return torch.zeros(nbytes, dtype=torch.int8, device="cpu")

    def get_empty_cache_for_benchmark(self) -> None:
        """Return no buffer, since the CPU device has no L2 cache to flush with one."""

    def clear_cache(self, buffer: None) -> None:
        """Do nothing, since the CPU device has no L2 cache."""


def _wrap_active(active: property) -> property:
    """Choose at each use, since looking for a GPU any earlier would break a program that forks."""
    on_cpu = CpuDriver(functools.partial(active.__get__, driver))
    return property(lambda config: on_cpu if is_emulating() else active.__get__(config))


def _wrap_load(load: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda kernel: _check_resources(kernel) if is_emulating() else load(kernel)


def _check_resources(kernel: Any) -> None:
    """Raise OutOfResources where an H100 would, and set what loading the cubin would tell."""
    shared, threads = kernel.metadata.shared, WARP_SIZE * kernel.metadata.num_warps
    if shared > (most := _PROPERTIES["max_shared_mem"]):
        raise OutOfResources(shared, most, "shared memory")
    if threads > _MAX_THREADS:
        raise OutOfResources(threads, _MAX_THREADS, "threads")
    if not hasattr(kernel, "n_regs"):
        registers, stack_bytes = _resource_usage(kernel.kernel)
        # Registers are allocated to each warp in eights, and warps to a block in fours.
        warps = _PROPERTIES["max_num_regs"] // (WARP_SIZE * (registers + -registers % 8)) // 4 * 4
        kernel.n_max_threads = min(WARP_SIZE * warps, _MAX_THREADS)
        kernel.n_spills, kernel.n_regs = stack_bytes // 4, registers
    if threads > kernel.n_max_threads:
        raise OutOfResources(threads, kernel.n_max_threads, "threads")


def _resource_usage(cubin: bytes) -> tuple[int, int]:
    """Return the registers and the bytes of stack that each thread of a kernel uses."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return max(
        (int(registers), int(stack)) for registers, stack in _RESOURCE_USAGE.findall(listing)
    )
