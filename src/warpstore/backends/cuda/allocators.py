"""Where GPU memory comes from: a stream-ordered pool, or a cache of blocks on a GPU with none.

Neither waits for a kernel to free memory, since the kernel may be waiting for the caller. All
calls need the GPU's context to be current.
"""

import contextlib
import threading
import time
from collections import defaultdict, deque
from typing import Any, NamedTuple, Protocol

from cuda.bindings import driver as cu

from warpstore.backends.cuda.driver import Context, call, failure
from warpstore.backends.protocol import Stream
from warpstore.errors import CapacityError

_SMALLEST_BLOCK = 512
# An event that is recorded on an idle GPU is reached within this many seconds.
_IDLE_WITHIN = 200e-6


class Heap(Protocol):
    def allocate(self, nbytes: int, stream: Stream) -> int:
        """Return an address that work on `stream` may use. CapacityError if there is no room."""

    def free(self, address: int, nbytes: int, *, busy: bool) -> None:
        """Take memory back. If it is `busy`, work that is queued on any stream may still use it."""

    def trim(self) -> None:
        """Give the driver what is not to be kept, now that the GPU has been waited for."""


class StreamOrderedPool:
    def __init__(self, context: Context, ordinal: int, kept: int) -> None:
        self._context, self._kept = context, kept
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        self._pool = call(cu.cuMemPoolCreate, properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(cu.cuMemPoolSetAttribute, self._pool, threshold, cu.cuuint64_t(kept))
        independent = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._free_now = call(cu.cuStreamCreate, independent)
        self._free_later = call(cu.cuStreamCreate, independent)

    def allocate(self, nbytes: int, stream: Stream) -> int:
        return int(call(cu.cuMemAllocFromPoolAsync, max(nbytes, 1), self._pool, stream))

    def free(self, address: int, nbytes: int, *, busy: bool) -> None:
        stream = self._free_later if busy else self._free_now
        if busy:
            event = _after_all_streams(self._context)
            try:
                call(cu.cuStreamWaitEvent, stream, event, 0)
            finally:
                cu.cuEventDestroy(event)
        call(cu.cuMemFreeAsync, address, stream)
        if not busy and nbytes > self._kept:
            call(cu.cuStreamSynchronize, stream)  # which is when the pool gives memory back

    def trim(self) -> None:
        """The driver does so itself at each wait."""


class _Freed(NamedTuple):
    address: int
    size: int
    unused_after: Any  # an event, or None if nothing uses the block


class BlockCache:
    """cuMemFree waits for every kernel, so freed blocks are kept, and used again.

    They go back to the driver when there are too many and the GPU is idle, or when it is full.
    The collector may call `free` from inside any method, so `free` never waits for the lock.
    """

    def __init__(self, context: Context, kept: int) -> None:
        self._context, self._kept = context, kept
        self._lock = threading.Lock()
        self._freed = deque[_Freed]()
        self._waiting = deque[_Freed]()  # in the order of their events
        self._spare = defaultdict[int, list[int]](list)  # addresses by size
        self._held = 0  # the bytes that are waiting or spare
        self._last_seen_busy: Any = None  # an event that the GPU had not reached

    def allocate(self, nbytes: int, stream: Stream) -> int:
        size = self._block_size(nbytes)
        with self._lock:
            self._collect()
            if self._spare.get(size):
                self._held -= size
                return self._spare[size].pop()
            self._shrink_if_idle()
        with contextlib.suppress(CapacityError):
            return int(call(cu.cuMemAlloc, size))
        if self._held or self._freed:
            call(cu.cuCtxSynchronize)
            with self._lock:
                self._collect()
                self._shrink(0)
        return int(call(cu.cuMemAlloc, size))

    def free(self, address: int, nbytes: int, *, busy: bool) -> None:
        event = _after_all_streams(self._context) if busy else None
        self._freed.append(_Freed(address, self._block_size(nbytes), event))
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
                self._shrink_if_idle()
            finally:
                self._lock.release()

    def trim(self) -> None:
        with self._lock:
            self._collect()
            self._shrink(self._kept)

    def _block_size(self, nbytes: int) -> int:
        """Eight sizes to each power of two, so that similar requests share blocks."""
        step = max(_SMALLEST_BLOCK, 1 << nbytes.bit_length() >> 4)
        return nbytes if nbytes > self._kept else max(-(-nbytes // step), 1) * step

    def _collect(self) -> None:
        while self._freed:
            block = self._freed.popleft()
            self._held += block.size
            if block.unused_after is None:
                self._spare[block.size].append(block.address)
            else:
                self._waiting.append(block)
        while self._waiting and _reached(self._waiting[0].unused_after):
            block = self._waiting.popleft()
            cu.cuEventDestroy(block.unused_after)
            self._spare[block.size].append(block.address)

    def _shrink_if_idle(self) -> None:
        if self._held > self._kept and self._is_idle():
            self._collect()
            self._shrink(self._kept)

    def _is_idle(self) -> bool:
        if self._last_seen_busy is not None:
            if not _reached(self._last_seen_busy):
                return False
            cu.cuEventDestroy(self._last_seen_busy)
            self._last_seen_busy = None
        self._last_seen_busy = event = _after_all_streams(self._context)
        deadline = time.monotonic() + _IDLE_WITHIN
        while time.monotonic() < deadline and not _reached(event):
            pass
        return _reached(event)

    def _shrink(self, most: int) -> None:
        for size in sorted(self._spare, reverse=True):
            while self._held > most and self._spare[size]:
                self._held -= size
                call(cu.cuMemFree, self._spare[size].pop())
            if not self._spare[size]:
                del self._spare[size]


def _after_all_streams(context: Context) -> Any:
    """Return an event that follows all the work that is queued, other libraries' too."""
    event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    (status,) = cu.cuCtxRecordEvent(context.handle, event)
    if status:
        cu.cuEventDestroy(event)
        raise failure(status, "cuCtxRecordEvent")
    return event


def _reached(event: Any) -> bool:
    (status,) = cu.cuEventQuery(event)
    if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
        raise failure(status, "cuEventQuery")
    return not status
