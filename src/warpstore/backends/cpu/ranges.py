"""The tables of valid addresses that the runtime searches."""

import bisect
from array import array

from warpstore.backends.cpu.intervals import overlapped
from warpstore.backends.cpu.memory import Region
from warpstore.backends.cpu.runtime.state import Range, Ranges


class RangeTable:
    """Keeps a `Ranges` record pointing at its starts and ends, which alternate in one array."""

    def __init__(self, record: Ranges, bounds: "array[int]") -> None:
        self._record, self._bounds = record, bounds[:]
        self._publish()

    def bytes_from(self, address: int) -> int:
        """How far the range that holds the address goes on. Zero if there is none."""
        index = bisect.bisect_right(self._bounds, address)
        return self._bounds[index] - address if index % 2 else 0

    def add(self, region: Region) -> None:
        if region.nbytes:
            where, whole = overlapped(self._bounds, region.span)
            self._bounds[where] = array("q", whole)
            self._publish()

    def remove(self, region: Region) -> None:
        """It must not touch another."""
        index = bisect.bisect_left(self._bounds, region.address)
        del self._bounds[index : index + 2]
        self._publish()

    def _publish(self) -> None:
        address, length = self._bounds.buffer_info()
        self._record.items, self._record.count = Range.array(address), length // 2
