"""How much memory this process holds, on the host and on a GPU."""

import ctypes
import gc
from pathlib import Path

from cuda.bindings import driver as cu

import warpstore as ws
from warpstore.backends.cuda.allocators import StreamOrderedPool
from warpstore.backends.cuda.backend import CudaBackend
from warpstore.backends.cuda.driver import call

_STATUS = Path("/proc/self/status")
_Attribute = cu.CUmemPool_attribute
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _MallocInfo(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def keep_heaps_small() -> None:
    """Make malloc return free memory. By default each thread's heap keeps up to 64 MiB."""
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        _LIBC.mallopt(option, 256 << 10)


def malloc_bytes() -> int:
    """Return the bytes that `malloc` has allocated, in heaps and mappings. Needs glibc 2.33."""
    _LIBC.mallinfo2.restype = _MallocInfo
    words = _LIBC.mallinfo2().words
    return int(words[7] + words[4])


def anonymous_bytes() -> int:
    """Return the anonymous resident memory, which excludes the OS cache."""
    return 1024 * int(_STATUS.read_text().partition("RssAnon:")[2].split()[0])


def release_garbage(device: ws.Device) -> None:
    # Finished launches make garbage, and collecting that queues more work.
    for _ in range(2):
        device.synchronize()
        gc.collect()
    device.synchronize()
    _LIBC.malloc_trim(0)


class GpuPool:
    """The driver's counters for the pool from which warpstore allocates all its GPU memory."""

    def __init__(self, backend: CudaBackend, heap: StreamOrderedPool) -> None:
        self._context, self._pool = backend.context, heap._pool

    @classmethod
    def of(cls, device: ws.Device) -> "GpuPool | None":
        backend = device._runtime.backend
        if isinstance(backend, CudaBackend) and isinstance(
            backend._allocator.heap, StreamOrderedPool
        ):
            return cls(backend, backend._allocator.heap)
        return None

    def used_bytes(self) -> int:
        return self._get(_Attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)

    def peak_bytes(self) -> int:
        return max(self._get(_Attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH), self.used_bytes())

    def reset_peak(self) -> None:
        peak = _Attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH
        with self._context:
            call(cu.cuMemPoolSetAttribute, self._pool, peak, cu.cuuint64_t(0))

    def unavailable_bytes(self) -> int:
        """Trim the pool, and return the bytes of the GPU that are not free."""
        with self._context:
            call(cu.cuMemPoolTrimTo, self._pool, 0)
            total = call(cu.cuDeviceTotalMem, call(cu.cuCtxGetDevice))
            return int(total) - int(call(cu.cuMemGetInfo))

    def _get(self, attribute: object) -> int:
        with self._context:
            return int(call(cu.cuMemPoolGetAttribute, self._pool, attribute))
