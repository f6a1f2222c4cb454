"""GPU heaps: a stream-ordered pool, or a cache of blocks on a GPU with none.

Neither waits for a kernel to free memory, since the kernel may be waiting for the caller. All
calls need the GPU's context to be current.
"""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from cuda.bindings import driver as cu

from warpstore.backends.cuda.driver import call
from warpstore.backends.protocol import Event, Stream
from warpstore.errors import CapacityError

_SMALLEST_BLOCK = 512
# An event that is recorded on an idle GPU is reached within this many seconds.
_IDLE_WITHIN = 200e-6


class Heap(Protocol):
    def allocate(self, nbytes: int, stream: Stream) -> int:
        """Return an address that work on `stream` may use. CapacityError if there is no room."""

    def free(self, address: int, nbytes: int, after: Event | None) -> None:
        """Take back memory that is unused once the event `after` is reached, or else already."""

    def trim(self) -> None:
        """Give the driver what is not to be kept, now that the GPU has been waited for."""


class StreamOrderedPool:
    def __init__(self, ordinal: int, kept: int) -> None:
        self._kept = kept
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

    def free(self, address: int, nbytes: int, after: Event | None) -> None:
        stream = self._free_later if after else self._free_now
        if after:
            after.hold(int(stream))
        call(cu.cuMemFreeAsync, address, stream)
        if not after and nbytes > self._kept:
            call(cu.cuStreamSynchronize, stream)  # which is when the pool gives memory back

    def trim(self) -> None:
        """Do nothing, since the driver trims the pool at each wait."""


class _Freed(NamedTuple):
    address: int
    size: int
    unused_after: Event | None  # None if nothing uses the block


class BlockCache:
    """A heap that keeps freed blocks for reuse, since cuMemFree waits for every kernel.

    They go back to the driver when there are too many and the GPU is idle, or when it is full.
    The collector may call `free` from inside any method, so `free` never waits for the lock.
    """

    def __init__(self, record_all_streams: Callable[[], Event | None], kept: int) -> None:
        self._record_all_streams, self._kept = record_all_streams, kept
        self._lock = threading.Lock()
        self._freed = deque[_Freed]()
        self._waiting = deque[_Freed]()  # in the order of their events
        self._spare = defaultdict[int, list[int]](list)  # addresses by size
        self._held = 0  # the bytes that are waiting or spare
        self._last_seen_busy: Event | None = None  # an event that the GPU had not reached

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
        if (self._held or self._freed) and self._record_all_streams():  # else it ends a capture
            call(cu.cuCtxSynchronize)
            with self._lock:
                self._collect()
                self._shrink(0)
        return int(call(cu.cuMemAlloc, size))

    def free(self, address: int, nbytes: int, after: Event | None) -> None:
        self._freed.append(_Freed(address, self._block_size(nbytes), after))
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
        """Round up to one of eight sizes a power of two, so that similar requests share blocks."""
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
        while self._waiting and (event := self._waiting[0].unused_after) and event.done():
            block = self._waiting.popleft()
            self._spare[block.size].append(block.address)

    def _shrink_if_idle(self) -> None:
        if self._held > self._kept and self._is_idle():
            self._collect()
            self._shrink(self._kept)

    def _is_idle(self) -> bool:
        if self._last_seen_busy and not self._last_seen_busy.done():
            return False
        self._last_seen_busy = event = self._record_all_streams()
        if event is None:
            return False
        deadline = time.monotonic() + _IDLE_WITHIN
        while time.monotonic() < deadline and not event.done():
            pass
        return event.done()

    def _shrink(self, most: int) -> None:
        for size in sorted(self._spare, reverse=True):
            while self._held > most and self._spare[size]:
                self._held -= size
                call(cu.cuMemFree, self._spare[size].pop())
            if not self._spare[size]:
                del self._spare[size]
