"""The tables of valid addresses that the runtime searches."""

import bisect
from array import array

from warpstore.backends.cpu.intervals import overlapped
from warpstore.backends.cpu.memory import Region
from warpstore.backends.cpu.runtime.state import Range, Ranges


class RangeTable:
    """An array of alternating starts and ends, and the `Ranges` record that points to it."""

    def __init__(self, record: Ranges, bounds: "array[int]") -> None:
        self._record, self._bounds = record, bounds[:]
        self._publish()

    def bytes_from(self, address: int) -> int:
        """Return the bytes from `address` to the end of its range, or 0 if it is in no range."""
        index = bisect.bisect_right(self._bounds, address)
        return self._bounds[index] - address if index % 2 else 0

    def add(self, region: Region) -> None:
        if region.nbytes:
            where, union = overlapped(self._bounds, region.span)
            self._bounds[where] = array("q", union)
            self._publish()

    def remove(self, region: Region) -> None:
        """Remove a region, which must not overlap or be adjacent to another."""
        index = bisect.bisect_left(self._bounds, region.address)
        del self._bounds[index : index + 2]
        self._publish()

    def _publish(self) -> None:
        address, length = self._bounds.buffer_info()
        self._record.items, self._record.count = Range.array(address), length // 2
