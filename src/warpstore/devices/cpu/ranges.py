"""The tables of valid addresses that the runtime searches."""

import bisect
from array import array
from collections.abc import Iterable

from warpstore.devices.cpu.memory import Region
from warpstore.devices.cpu.runtime.state import Range, Ranges


class RangeTable:
    """Keeps a `Ranges` record pointing at its starts and ends, which alternate in one array."""

    def __init__(self, record: Ranges, regions: Iterable[Region]) -> None:
        bounds: list[int] = []
        for start, nbytes in sorted([(each.address, each.nbytes) for each in regions]):
            if bounds and start < bounds[-1]:
                bounds[-1] = max(bounds[-1], start + nbytes)
            elif nbytes:
                bounds += start, start + nbytes
        self._record, self._bounds = record, array("q", bounds)
        self._publish()

    def bytes_from(self, address: int) -> int:
        """How far the range that holds the address goes on. Zero if there is none."""
        index = bisect.bisect_right(self._bounds, address)
        return self._bounds[index] - address if index % 2 else 0

    def add(self, region: Region) -> None:
        """It must not be empty, nor touch another."""
        index = bisect.bisect_right(self._bounds, region.address)
        self._bounds[index:index] = array("q", [region.address, region.address + region.nbytes])
        self._publish()

    def remove(self, region: Region) -> None:
        index = bisect.bisect_left(self._bounds, region.address)
        del self._bounds[index : index + 2]
        self._publish()

    def _publish(self) -> None:
        address, length = self._bounds.buffer_info()
        self._record.items, self._record.count = Range.array(address), length // 2
