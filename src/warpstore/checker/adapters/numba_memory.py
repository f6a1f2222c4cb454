"""Numba's device memory on the CPU device, and the copies of a launch's host arrays."""

import contextlib
import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numba.cuda import api, args, config
from numba.cuda.cext import mviewbuf
from numba.cuda.core.errors import NumbaPerformanceWarning
from numba.cuda.cudadrv import devicearray, driver

from warpstore.backends.cpu.backend import CpuBackend
from warpstore.backends.cpu.memory import Bytes, Region
from warpstore.backends.protocol import DLPACK_CUDA, Memory
from warpstore.checker.adapters.numba_arguments import extent
from warpstore.errors import DeviceError
from warpstore.runtime.device import device
from warpstore.runtime.observer import Span
from warpstore.runtime.queue import runtime_of
from warpstore.sizes import host_memory_bytes

_NOT_HERE = (
    "is not in the cpu device's memory: it was freed, or is on a GPU. "
    "To check on a GPU, set WARPSTORE_DEVICE=cuda"
)


class Allocation:
    """Bytes that kernels and copies may address while this object lives."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.granted: Memory | None = _grant(region)
        _live[id(self)] = self

    def pointer(self, context: object, kind: Any = driver.MemoryPointer) -> Any:
        """Return one of Numba's pointers, which keeps this allocation alive."""
        address = driver.binding.CUdeviceptr(self.region.address)
        return kind(context, address, self.region.nbytes, owner=self)


_live = weakref.WeakValueDictionary[int, Allocation]()


class HostPointer(driver.MemoryPointer, mviewbuf.MemAlloc):  # type: ignore[misc]
    """A pointer to pinned, mapped or managed memory, which NumPy takes as a buffer."""

    def __init__(self, context: object, pointer: Any, size: int, owner: Allocation) -> None:
        super().__init__(context, pointer, size, owner)
        self.host_pointer = self._bufptr_ = int(pointer)
        self._buflen_ = size


class MemoryManager(driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Its pointers have no finalisers, which would call the real driver after a check."""

    interface_version = 1

    def initialize(self) -> None:
        """Do nothing: there is no pool to set up."""

    def memalloc(self, size: int) -> Any:
        storage = Bytes(size)
        return Allocation(Region(storage.address, size, storage)).pointer(self.context)

    def memhostalloc(self, size: int, *flags: bool) -> Any:
        storage = Bytes(size)
        return self.mempin(storage, storage.address, size)

    memallocmanaged = memhostalloc

    def mempin(self, owner: object, pointer: int, size: int, mapped: bool = False) -> Any:
        region = Region(pointer, size, owner, host_visible=True)
        return Allocation(region).pointer(self.context, HostPointer)

    def get_memory_info(self) -> Any:
        return driver.MemoryInfo(*free_and_total())

    def get_ipc_handle(self, memory: object) -> None:
        raise DeviceError("the cpu device cannot share an array through CUDA IPC")


def allocation_at(address: int, nbytes: int, what: str = "the array") -> Allocation:
    """Return the allocation that has these bytes, or raise DeviceError."""
    for each in _allocations():
        start, end = each.region.span
        if start <= address <= end - nbytes:
            return each
    raise DeviceError(f"{what} {_NOT_HERE}")


def address_range(address: int) -> tuple[int, int]:
    region = allocation_at(address, 1).region
    return region.address, region.nbytes


def free_and_total() -> tuple[int, int]:
    """Report half the memory as free, since the checker's shadow memory needs room too."""
    total, used = host_memory_bytes(), sum(each.region.nbytes for each in _allocations())
    return max(total // 2 - used, 0), total


def copy(
    to_device: bool, from_device: bool, target: Any, source: Any, nbytes: int, *_: Any
) -> None:
    """Copy at once, whatever the stream. Raise DeviceError for a stray device address."""
    if nbytes:
        with backend().lock:
            for address in [target] * to_device + [source] * from_device:
                allocation_at(int(address), nbytes)
            ctypes.memmove(int(target), int(source), nbytes)


def fill(target: Any, byte: int, nbytes: int, *_: Any) -> None:
    if nbytes:
        with backend().lock:
            allocation_at(int(target), nbytes)
            ctypes.memset(int(target), byte, nbytes)


@contextlib.contextmanager
def narrowed_to(spans: Sequence[Span], *, keep_whole: bool) -> Iterator[None]:
    """Name a launch's arrays for its faults, and hide the rest of the allocations they are in.

    `keep_whole` is for a kernel that may have another way into those allocations.
    """
    with backend().lock:
        arrays = [each for each in spans if each.nbytes]
        owners = [allocation_at(s.address, s.nbytes, f"the argument {s.name}") for s in arrays]
        regions = [
            owner.region._replace(address=span.address, nbytes=span.nbytes, name=span.name)
            for owner, span in zip(owners, arrays, strict=True)
        ]
        granted = list(map(_grant, regions))
        try:
            for owner in owners:
                # Granted anew if kept, since a fault names the older of two regions that tie.
                owner.granted = _grant(owner.region) if keep_whole else None
            yield
        finally:
            granted.clear()
            for owner in owners:
                owner.granted = _grant(owner.region)


def to_device(hint: Any, afterwards: list[Callable[[], object]], stream: object = 0) -> Any:
    """Put a kernel's argument on the device, as `In`, `Out` and `InOut` do on a GPU."""
    value = hint.value
    if driver.is_device_memory(value):
        array = value
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        array = _shared(value)
    elif api.is_cuda_array(value):
        array = api.as_cuda_array(value)
    else:
        array = _copied(hint, np.asanyarray(value), afterwards)
    afterwards.append(lambda: array)  # which keeps it alive during the launch
    return array._strided_memory_view_shim  # noqa: SLF001


def backend() -> CpuBackend:
    return cast(CpuBackend, runtime_of(device("cpu")).backend)


def _copied(hint: Any, host: np.ndarray, afterwards: list[Callable[[], object]]) -> Any:
    address = host.ctypes.data
    addresses = extent(address, host.shape, host.strides, host.itemsize)
    if addresses and (addresses.start < address or len(addresses) > host.nbytes):
        raise ValueError(devicearray.errmsg_contiguous_buffer)
    array = devicearray.from_array_like(host)
    on_device = driver.device_pointer(array)
    if isinstance(hint, args.In) or hint.copy_input:
        if config.CUDA_WARN_ON_IMPLICIT_COPY and not config.DISABLE_PERFORMANCE_WARNINGS:
            message = "Host array used in CUDA kernel will incur copy overhead to/from device."
            warnings.warn(NumbaPerformanceWarning(message), stacklevel=1)
        copy(True, False, on_device, address, len(addresses))
    if isinstance(hint, args.Out) and host.flags.writeable:
        afterwards.append(lambda: copy(False, True, host.ctypes.data, on_device, len(addresses)))
    return array


def _shared(tensor: Any) -> Any:
    """Return a device array over a CPU tensor's own memory."""
    if tensor.__dlpack_device__()[0] == DLPACK_CUDA:
        raise DeviceError(f"a {type(tensor).__name__} argument {_NOT_HERE}")
    view = devicearray.StridedMemoryView.from_dlpack(tensor, stream_ptr=-1)
    shape, strides, dtype = api.prepare_shape_strides_dtype(view.shape, None, view.dtype, "C")
    if view.strides:
        strides = tuple(step * dtype.itemsize for step in view.strides)
    addresses = extent(view.ptr, shape, strides, dtype.itemsize)
    owner = Allocation(Region(addresses.start, len(addresses), view, not view.readonly))
    pointer = driver.MemoryPointer(None, driver.binding.CUdeviceptr(view.ptr), 0, owner)
    return devicearray.DeviceNDArray(shape, strides, dtype, gpu_data=pointer)


def _grant(region: Region) -> Memory:
    return backend().space.add(region)


def _allocations() -> Iterator[Allocation]:
    """Yield the live allocations, from the newest. Other threads may allocate meanwhile."""
    return filter(None, (each() for each in reversed(_live.valuerefs())))
