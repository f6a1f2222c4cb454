"""All the memory that is allocated, indexed so that a launch need not go through it."""

import itertools
import weakref
from collections import deque

from warpstore.backends.cpu.intervals import Coverage
from warpstore.backends.cpu.memory import Bytes, Region

# CUDA's default. Beyond it `malloc` gives null.
HEAP_BYTES = 8 << 20
# Charged to each allocation from the heap, which bounds their number.
_HEADER_BYTES = 64


class Index:
    """It keeps no region's bytes alive."""

    LONGEST_LAG = 256  # not a global, which finalisers at exit may find gone

    def __init__(self) -> None:
        self.readable, self.writable, self.host_visible = Coverage(), Coverage(), Coverage()
        self.changed = deque[int]()  # the keys of regions
        self.is_whole = True  # false in the middle of an update, and after Ctrl-C in one
        self._known: dict[int, Region] = {}

    def update(self, regions: dict[int, Region]) -> None:
        self.is_whole = False
        come = {}
        for key in {self.changed.popleft() for _ in range(len(self.changed))}:
            if gone := self._known.pop(key, None):
                for coverage in self._coverages_of(gone):
                    coverage.remove(gone.span)
            if (region := regions.get(key)) and region.nbytes:
                come[key] = region._replace(owner=None)
        # In order, so that a new index only appends.
        for region in sorted(come.values()):
            for coverage in self._coverages_of(region):
                coverage.add(region.span)
        self._known |= come
        self.is_whole = True

    def _coverages_of(self, region: Region) -> list[Coverage]:
        others = [self.writable] * region.writable + [self.host_visible] * region.host_visible
        return [self.readable, *others]


class AddressSpace:
    """Finalisers change it at any moment, so they only note the change for the next launch."""

    def __init__(self) -> None:
        self._regions: dict[int, Region] = {}
        self._keys = itertools.count()
        self._index: Index | None = None
        self._dropped_during: tuple[weakref.ref[deque[Region]], ...] = ()
        # What kernels have from `malloc` outlives a launch. Its keys are negated in `_regions`.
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
        """None if `malloc` has not given out the address."""
        if region := self.heap.pop(address, None):
            self._take(-address)
            self._heap_used -= region.nbytes + _HEADER_BYTES
        return region

    def add(self, region: Region) -> "CpuMemory":
        self._put(key := next(self._keys), region)
        return CpuMemory(region, self, key)

    def remove(self, key: int) -> None:
        if region := self._take(key):
            for reference in self._dropped_during:
                if (dropped := reference()) is not None:
                    dropped.append(region)

    def regions(self) -> list[Region]:
        return list(self._regions.copy().values())

    def index(self, dropped: deque[Region]) -> Index:
        """For one launch at a time. What other Python threads drop lives as long as `dropped`."""
        under_way = [each for each in self._dropped_during if each() is not None]
        self._dropped_during = (*under_way, weakref.ref(dropped))
        if (index := self._index) is None or not index.is_whole:
            index = Index()
            index.is_whole = False
            self._index = index
            index.changed.extend(self._regions.copy())
        index.update(self._regions)
        return index

    def _put(self, key: int, region: Region) -> None:
        self._regions[key] = region
        self._note(key)

    def _take(self, key: int) -> Region | None:
        region = self._regions.pop(key, None)
        self._note(key)
        return region

    def _note(self, key: int) -> None:
        if index := self._index:
            index.changed.append(key)
            # Else the notes would pile up where nothing is launched.
            if len(index.changed) > index.LONGEST_LAG + len(self._regions) // 8:
                self._index = None


class CpuMemory:
    def __init__(self, region: Region, space: AddressSpace, key: int) -> None:
        self.address, self.nbytes = region.address, region.nbytes
        self.exported = False
        self._space, self._key = space, key

    def __del__(self) -> None:
        self._space.remove(self._key)
