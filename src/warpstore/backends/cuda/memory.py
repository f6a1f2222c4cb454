"""GPU memory and pinned host memory, each freed when its last reference goes."""

import contextlib
import functools
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cuda.bindings import driver as cu

from warpstore.backends.cuda.allocators import BlockCache, Heap, StreamOrderedPool
from warpstore.backends.cuda.driver import Context, call, gpu_attribute
from warpstore.backends.cuda.events import EventPool
from warpstore.backends.protocol import Event, Stream
from warpstore.errors import CapacityError, DeviceError, Error
from warpstore.sizes import format_size

# Freed memory beyond this share of the GPU goes back to the driver, for other libraries.
_KEPT_SHARE = 1 / 32
_SMALL_BYTES = 16 << 20
# Exported blocks share one event for this many bytes, or less on a small GPU. Twice as many are
# kept for reuse.
_RETIRED_BYTES, _RETIRED_SHARE = 256 << 20, 1 / 128
_LEAST_COST = 256 << 10  # that a block counts for, which bounds their number
_MOST_UNSORTED = 16


class Adopted:
    """Memory that `owner` frees."""

    __slots__ = ("__weakref__", "_owner", "address", "exported", "nbytes")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.address, self.nbytes, self.exported, self._owner = address, nbytes, False, owner


class CudaMemory:
    __slots__ = ("__weakref__", "_release", "address", "exported", "nbytes")

    def __init__(
        self, address: int, nbytes: int, release: Callable[["CudaMemory"], object]
    ) -> None:
        self.address, self.nbytes, self.exported = address, nbytes, False
        self._release = release

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            if not finalizing():
                self._release(self)
        except Error:  # after a kernel has faulted every call fails, and the caller knows already
            return


class _Block(NamedTuple):
    address: int
    nbytes: int


class Allocator:
    """A caching allocator in front of a heap, so that small results cost no driver call.

    Launches keep memory alive, so our own work on a freed block is done. If the block was exported,
    another library may still use it on any stream. It is then retired until an event that follows
    all streams, which cannot be recorded while a graph is being captured.

    The collector may free a block from inside any method, so freeing never waits for the lock.
    """

    def __init__(self, context: Context, events: EventPool) -> None:
        self._context, self._events = context, events
        self._lock = threading.Lock()
        self._unsorted = deque[tuple[int, int, bool, Event | None]]()
        # By address, when a live block has been allocated and cleared. The block must not own that
        # event: in a reference cycle both would be finalised, and the event reused, at once.
        self._ready: dict[int, Event] = {}
        self._spare = defaultdict[int, list[int]](list)  # addresses by size
        self._retired: list[_Block] = []
        self._fenced = deque[tuple[Event, list[_Block]]]()
        self._spare_bytes = self._retired_bytes = 0  # the first includes the fenced blocks
        self.heap: Heap
        with context:
            self.total = int(call(cu.cuDeviceTotalMem, call(cu.cuDeviceGet, context.ordinal)))
            self._most_retired = min(_RETIRED_BYTES, int(self.total * _RETIRED_SHARE))
            kept = int(self.total * _KEPT_SHARE)
            if gpu_attribute(context.ordinal, "MEMORY_POOLS_SUPPORTED"):
                self.heap = StreamOrderedPool(context.ordinal, kept)
            else:
                self.heap = BlockCache(events.record_all_streams, kept)

    def allocate(self, nbytes: int, stream: Stream) -> CudaMemory:
        with self._lock:
            if not (spare := self._spare.get(nbytes)):
                self._sort()
                self._take_fenced()
                spare = self._spare.get(nbytes)
            if spare:
                self._spare_bytes -= nbytes if nbytes > _LEAST_COST else _LEAST_COST
                return CudaMemory(spare.pop(), nbytes, self._free)
        for is_retry in (False, True) if nbytes <= self.total else ():
            with self._context, contextlib.suppress(CapacityError):
                if is_retry:
                    with self._lock:
                        self._sort()
                        self._fence()
                        self._release_spare()
                memory = CudaMemory(self.heap.allocate(nbytes, stream), nbytes, self._free)
                self.note_use(memory, stream)
                return memory
        total = format_size(self.total)
        raise CapacityError(f"the GPU has no room for {format_size(nbytes)}; it has {total} in all")

    def note_use(self, memory: CudaMemory, stream: Stream) -> None:
        """Keep a block from being reused before the stream's work so far is done."""
        self._ready[memory.address] = self._events.record(stream)

    @contextlib.contextmanager
    def trimming(self) -> Iterator[None]:
        """Give the heap all that was freed before a block that waits for the whole GPU."""
        with self._lock:
            self._sort()
            self._release_spare()
            retired, self._retired, self._retired_bytes = self._retired, [], 0
        yield
        with self._context:
            for block in retired:
                self.heap.free(*block, None)
            self.heap.trim()

    def allocate_host(self, nbytes: int) -> CudaMemory:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        with self._context:
            address = call(cu.cuMemHostAlloc, max(nbytes, 4096), flags)
        return CudaMemory(int(address), nbytes, self._free_host)

    def pin(self, address: int, nbytes: int, owner: object, *, writable: bool) -> CudaMemory:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        flags |= 0 if writable else cu.CU_MEMHOSTREGISTER_READ_ONLY
        with self._context:
            call(cu.cuMemHostRegister, address, nbytes, flags)
            memory = CudaMemory(address, nbytes, functools.partial(self._unpin, owner))
            if int(call(cu.cuMemHostGetDevicePointer, address, 0)) != address:
                raise DeviceError("this GPU cannot see host memory at the host's own address")
        return memory

    def _free(self, memory: CudaMemory) -> None:
        ready = self._ready.pop(memory.address, None)
        self._unsorted.append((memory.address, memory.nbytes, memory.exported, ready))
        is_due = memory.nbytes > _SMALL_BYTES or len(self._unsorted) > _MOST_UNSORTED
        if is_due and not self._lock.locked():
            with self._lock:
                self._sort(fences=memory.nbytes > _SMALL_BYTES)

    def _sort(self, *, fences: bool = True) -> None:
        """Send each freed block to the spare ones, the retired ones or the heap."""
        while self._unsorted:
            address, nbytes, exported, ready = self._unsorted.popleft()
            if exported:
                self._retired.append(_Block(address, nbytes))
                self._retired_bytes += _cost(nbytes)
            elif (is_unused := not ready or ready.done()) and nbytes <= _SMALL_BYTES:
                self._make_room(_cost(nbytes))
                self._spare[nbytes].append(address)
            else:
                with self._context:
                    self.heap.free(address, nbytes, None if is_unused else ready)
        if self._retired_bytes >= self._most_retired * (1 if fences else 2):
            self._fence()

    def _fence(self) -> None:
        if not self._retired or not (event := self._events.record_all_streams()):
            return
        retired, self._retired, self._retired_bytes = self._retired, [], 0
        small = [each for each in retired if each.nbytes <= _SMALL_BYTES]
        self._make_room(sum(_cost(each.nbytes) for each in small))
        self._fenced.append((event, small))
        with self._context:
            for block in retired:
                if block.nbytes > _SMALL_BYTES:
                    self.heap.free(*block, event)

    def _take_fenced(self) -> None:
        while self._fenced and self._fenced[0][0].done():
            for address, nbytes in self._fenced.popleft()[1]:
                self._spare[nbytes].append(address)

    def _make_room(self, cost: int) -> None:
        if self._spare_bytes + cost > 2 * self._most_retired:
            self._release_spare()
        self._spare_bytes += cost

    def _release_spare(self) -> None:
        self._spare_bytes = 0
        if not (self._spare or self._fenced):
            return
        with self._context:
            while self._spare:
                nbytes, addresses = self._spare.popitem()
                for address in addresses:
                    self.heap.free(address, nbytes, None)
            while self._fenced:
                event, blocks = self._fenced.popleft()
                for block in blocks:
                    self.heap.free(*block, event)

    def _unpin(self, owner: object, memory: CudaMemory) -> None:
        with self._context:
            call(cu.cuMemHostUnregister, memory.address)

    def _free_host(self, memory: CudaMemory) -> None:
        with self._context:
            call(cu.cuMemFreeHost, memory.address)


def _cost(nbytes: int) -> int:
    return max(nbytes, _LEAST_COST)
