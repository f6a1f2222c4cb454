"""GPU memory and pinned host memory, each freed when its last reference goes."""

import contextlib
import functools
import sys
from collections.abc import Callable

from cuda.bindings import driver as cu

from warpstore.backends.cuda.allocators import BlockCache, Heap, StreamOrderedPool
from warpstore.backends.cuda.driver import Context, call, gpu_attribute
from warpstore.backends.protocol import Event, Stream
from warpstore.errors import CapacityError, DeviceError, Error
from warpstore.sizes import format_size

# Freed memory beyond this share of the GPU goes back to the driver, for other libraries.
_KEPT_SHARE = 1 / 32


class CudaMemory:
    def __init__(
        self, address: int, nbytes: int, release: Callable[["CudaMemory"], object]
    ) -> None:
        self.address = address
        self.nbytes = nbytes
        self.exported = False
        self.prepared: Event | None = None  # when it has been allocated and cleared
        self._release = release

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            # After a kernel has faulted every call fails, and the caller has been told already.
            with contextlib.suppress(Error):
                self._release(self)


class Allocator:
    def __init__(self, context: Context, ordinal: int) -> None:
        self._context = context
        self._heap: Heap
        with context:
            self._total = int(call(cu.cuDeviceTotalMem, call(cu.cuDeviceGet, ordinal)))
            kept = int(self._total * _KEPT_SHARE)
            if gpu_attribute(ordinal, "MEMORY_POOLS_SUPPORTED"):
                self._heap = StreamOrderedPool(context, ordinal, kept)
            else:
                self._heap = BlockCache(context, kept)

    def allocate(self, nbytes: int, stream: Stream) -> CudaMemory:
        if nbytes <= self._total:
            with self._context, contextlib.suppress(CapacityError):
                return CudaMemory(self._heap.allocate(nbytes, stream), nbytes, self._free)
        total = format_size(self._total)
        raise CapacityError(f"the GPU has no room for {format_size(nbytes)}; it has {total} in all")

    def trim(self) -> None:
        with self._context:
            self._heap.trim()

    def allocate_host(self, nbytes: int) -> CudaMemory:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        with self._context:
            address = call(cu.cuMemHostAlloc, max(nbytes, 4096), flags)
        return CudaMemory(int(address), nbytes, self._free_host)

    def pin(self, address: int, nbytes: int, owner: object) -> CudaMemory:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        with self._context:
            call(cu.cuMemHostRegister, address, nbytes, flags)
            memory = CudaMemory(address, nbytes, functools.partial(self._unpin, owner))
            if int(call(cu.cuMemHostGetDevicePointer, address, 0)) != address:
                raise DeviceError("this GPU cannot see host memory at the host's own address")
        return memory

    def _unpin(self, owner: object, memory: CudaMemory) -> None:
        with self._context:
            call(cu.cuMemHostUnregister, memory.address)

    def _free(self, memory: CudaMemory) -> None:
        """Launches keep memory alive, so our work on it is done. Another library's may not be."""
        with self._context:
            busy = memory.exported or memory.prepared is None or not memory.prepared.done()
            self._heap.free(memory.address, memory.nbytes, busy=busy)

    def _free_host(self, memory: CudaMemory) -> None:
        with self._context:
            call(cu.cuMemFreeHost, memory.address)
