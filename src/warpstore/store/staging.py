"""Where kernels' writes wait for a commit. The device side is include/warpstore/store.cuh."""

import struct
import threading
from collections.abc import Callable, Sequence

import numpy as np

from warpstore.backends.protocol import Poller
from warpstore.primitives.columns import MOST_KEYS
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue, address
from warpstore.sizes import parse_size
from warpstore.store.format import Geometry

BYTES_BESIDE_A_ROW = 9
NO_STAGING = bytes(40)


def room_in(size: int | str, geometry: Geometry) -> int:
    """The writes that fit."""
    each = geometry.row_bytes + BYTES_BESIDE_A_ROW
    if not (room := parse_size(size) // each):
        raise ValueError(f"staging={size!r} is too small for one write, which takes {each:,} B")
    return min(room, MOST_KEYS)


class Staging:
    """For one batch. It is counted and read only while no kernel is using it."""

    writes = False

    def __init__(
        self, queue: Queue, geometry: Geometry, room: int, caller: Callable[[], threading.Thread]
    ) -> None:
        self._queue, self._caller = queue, caller
        self._tickets, self._keys = queue.zeros(1, np.uint64), queue.empty(room, np.uint64)
        self._erases = queue.empty(room, bool)
        self._rows = queue.empty((room, *geometry.shape), geometry.dtype)
        queue.finish()
        self._record = queue.device._runtime.record
        self._errors_before = 0
        self.launchers: set[threading.Thread] = set()  # since it was last seen to be empty

    @property
    def has_failed(self) -> bool:
        """Whether any kernel on the device has, since the first launch of this batch."""
        erred = self._record.is_set() or self._record.times_taken != self._errors_before
        return bool(self.launchers) and erred

    def view(self) -> bytes:
        """A ws::detail::Staging."""
        parts = self._tickets, self._keys, self._erases, self._rows
        return struct.pack("<5Q", *map(address, parts), len(self._keys))

    def begin_launch(self) -> Sequence[Poller]:
        if not self.launchers:
            self._errors_before = self._record.times_taken
        self.launchers.add(self._caller())
        return ()

    def recover(self) -> None:
        """The record counts a stop as it does an error, so `has_failed` sees it."""

    def release(self) -> None:
        """The memory goes with the last reference."""

    def count(self) -> int:
        """The writes that kernels have made, or tried to."""
        return int(self._queue.read(self._tickets)[0]) if self.launchers else 0

    def contents(self, count: int) -> tuple[Buffer, Buffer, Buffer]:
        """Their keys, whether each erases, and their rows."""
        return self._keys._part(0, (count,)), self._erases, self._rows
