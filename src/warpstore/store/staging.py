"""Where kernels' writes wait for a commit. The device side is include/warpstore/store.cuh."""

import struct
import threading
from collections.abc import Sequence

import numpy as np

from warpstore.primitives.columns import MOST_KEYS
from warpstore.runtime.buffer import Buffer, address, subarray
from warpstore.runtime.caller import Caller
from warpstore.runtime.error_record import ErrorRecord
from warpstore.runtime.queue import Queue
from warpstore.sizes import parse_size
from warpstore.store.format import Geometry

BYTES_BESIDE_A_ROW = 9
NO_STAGING = bytes(40)


def room_in(size: int | str, geometry: Geometry) -> int:
    """Return how many writes fit in a staging area of this size."""
    each = geometry.row_bytes + BYTES_BESIDE_A_ROW
    if not (room := parse_size(size) // each):
        raise ValueError(f"staging={size!r} is too small for one write, which takes {each:,} B")
    return min(room, MOST_KEYS)


class Staging:
    """One batch's staging area. The host reads it only while no kernel is using it."""

    def __init__(self, queue: Queue, geometry: Geometry, room: int) -> None:
        self._queue = queue
        self._tickets, self._keys = queue.zeros(1, np.uint64), queue.empty(room, np.uint64)
        self._erases = queue.empty(room, bool)
        self._rows = queue.empty((room, *geometry.shape), geometry.dtype)
        queue.synchronize()
        # The failures of each launcher and of the store, before their first launch of the batch.
        self._failures: dict[Caller | ErrorRecord, int] = {}
        self.launchers: set[threading.Thread] = set()  # since it was last seen to be empty
        self.is_captured = False  # whether one of them is a graph, which any thread may replay

    @property
    def has_failed(self) -> bool:
        """Whether a kernel has failed on the store or in a launcher's thread, during this batch."""
        self._queue.runtime.errors.poll()
        return bool(self.launchers) and any(e.failures != n for e, n in self._failures.items())

    def view(self) -> bytes:
        """Return a ws::detail::Staging."""
        parts = self._tickets, self._keys, self._erases, self._rows
        return struct.pack("<5Q", *map(address, parts), len(self._keys))

    def add_launcher(
        self, thread: threading.Thread, caller: Caller, records: Sequence[ErrorRecord]
    ) -> None:
        if not self.launchers:
            self._failures.clear()
            self.is_captured = False
        sources: list[Caller | ErrorRecord] = [caller, *records]
        for each in sources:
            self._failures.setdefault(each, each.failures)
        self.launchers.add(thread)
        self.is_captured |= caller.parent is not None

    def count(self) -> int:
        """Return how many writes kernels have made, or tried to."""
        return int(self._queue.read(self._tickets)[0]) if self.launchers else 0

    def contents(self, count: int) -> tuple[Buffer, Buffer, Buffer]:
        """Return the writes' keys, whether each erases, and their rows."""
        return subarray(self._keys, 0, (count,)), self._erases, self._rows
