"""The device's allocations, with an incremental index so that a launch need not scan them all."""

import itertools
import weakref
from collections import deque

from warpstore.backends.cpu.intervals import Coverage
from warpstore.backends.cpu.memory import Bytes, Region

# CUDA's default heap size. Beyond it, `malloc` returns null.
HEAP_BYTES = 8 << 20
# Charged to each allocation from the heap, which bounds their number.
_HEADER_BYTES = 64


class Index:
    """The readable, writable and host-visible address ranges. It keeps no region's memory alive."""

    MAX_QUEUED_CHANGES = 256  # not a global, which may be gone when finalisers run at exit

    def __init__(self) -> None:
        self.readable, self.writable, self.host_visible = Coverage(), Coverage(), Coverage()
        self.changed = deque[int]()  # the keys of the regions added or removed since the update
        self.is_consistent = True  # false during an update, and after Ctrl-C interrupts one
        self._indexed: dict[int, Region] = {}

    def update(self, regions: dict[int, Region]) -> None:
        self.is_consistent = False
        added = {}
        for key in {self.changed.popleft() for _ in range(len(self.changed))}:
            if removed := self._indexed.pop(key, None):
                for coverage in self._coverages_of(removed):
                    coverage.remove(removed.span)
            if (region := regions.get(key)) and region.nbytes:
                added[key] = region._replace(owner=None)
        # Sorted, so that building a new index only appends.
        for region in sorted(added.values()):
            for coverage in self._coverages_of(region):
                coverage.add(region.span)
        self._indexed |= added
        self.is_consistent = True

    def _coverages_of(self, region: Region) -> list[Coverage]:
        others = [self.writable] * region.writable + [self.host_visible] * region.host_visible
        return [self.readable, *others]


class AddressSpace:
    """The set of live regions.

    Finalisers can free a region at any moment, so changes are only queued, and the next launch
    applies them to the index.
    """

    def __init__(self) -> None:
        self._regions: dict[int, Region] = {}
        self._keys = itertools.count()
        self._index: Index | None = None
        self._keepalive_queues: tuple[weakref.ref[deque[Region]], ...] = ()
        # Blocks from a kernel's `malloc` outlive the launch. Their keys in `_regions` are their
        # negated addresses.
        self.heap: dict[int, Region] = {}
        self.heap_limit = HEAP_BYTES
        self._heap_used = 0

    def malloc(self, nbytes: int) -> Region | None:
        if self._heap_used + nbytes + _HEADER_BYTES > self.heap_limit:
            return None
        storage = Bytes(nbytes)
        region = self.heap[storage.address] = Region(storage.address, nbytes, storage)
        self._put(-storage.address, region)
        self._heap_used += nbytes + _HEADER_BYTES
        return region

    def free(self, address: int) -> Region | None:
        """Free a heap block and return it, or return None if `malloc` did not return `address`."""
        if region := self.heap.pop(address, None):
            self._take(-address)
            self._heap_used -= region.nbytes + _HEADER_BYTES
        return region

    def add(self, region: Region) -> "CpuMemory":
        self._put(key := next(self._keys), region)
        return CpuMemory(region, self, key)

    def remove(self, key: int) -> None:
        if region := self._take(key):
            for reference in self._keepalive_queues:
                if (dropped := reference()) is not None:
                    dropped.append(region)

    def regions(self) -> list[Region]:
        return list(self._regions.copy().values())

    def index(self, dropped: deque[Region]) -> Index:
        """Update the index and return it. Only one launch at a time may call this.

        For as long as `dropped` lives, regions that other Python threads free are appended to it,
        which keeps their memory alive during the launch.
        """
        live = [each for each in self._keepalive_queues if each() is not None]
        self._keepalive_queues = (*live, weakref.ref(dropped))
        if (index := self._index) is None or not index.is_consistent:
            index = Index()
            index.is_consistent = False
            self._index = index
            index.changed.extend(self._regions.copy())
        index.update(self._regions)
        return index

    def _put(self, key: int, region: Region) -> None:
        self._regions[key] = region
        self._mark_changed(key)

    def _take(self, key: int) -> Region | None:
        region = self._regions.pop(key, None)
        self._mark_changed(key)
        return region

    def _mark_changed(self, key: int) -> None:
        if index := self._index:
            index.changed.append(key)
            # Without launches the queue would grow forever, so drop the index and rebuild it later.
            if len(index.changed) > index.MAX_QUEUED_CHANGES + len(self._regions) // 8:
                self._index = None


class CpuMemory:
    def __init__(self, region: Region, space: AddressSpace, key: int) -> None:
        self.address, self.nbytes = region.address, region.nbytes
        self.exported = False
        self._space, self._key = space, key

    def __del__(self) -> None:
        self._space.remove(self._key)
