"""A cache's device memory. The device side is include/warpstore/slots.cuh."""

import itertools

import numpy as np

from warpstore.runtime.queue import Queue

MOST_SLOTS = 2**30

_SLOT = np.dtype(
    [("entry", "u8"), ("version", "u8"), ("state", "u4"), ("used", "u4"), ("owner", "u8")]
)
_RESIDENT, _DIRTY, _FLUSHING = 1 << 31, 1 << 30, 1 << 29
_CLOCK_BYTES, _EPOCH = 512, 384

_epochs = itertools.count(1)


class Slots:
    """The page frames, their headers and the CLOCK state. No kernel may run during a call."""

    def __init__(self, queue: Queue, count: int, page_size: int) -> None:
        self._queue = queue
        self.count = count
        self.page_size = page_size
        self.data = queue.allocate(count * page_size)
        self.headers = queue.allocate(count * _SLOT.itemsize, zeroed=True)
        self.clock = queue.allocate(_CLOCK_BYTES, zeroed=True)
        self.drop_prefetches()

    def drop_prefetches(self) -> None:
        """Start a new epoch, so that kernels discard the prefetches that are parked."""
        self._queue.copy_in(self.clock.address + _EPOCH, np.array(next(_epochs), np.uint64))

    def empty(self, *, keep_dirty: bool) -> None:
        """Reset the slots, whatever a stopped kernel left. The page tables have been cleared."""
        headers = np.zeros(self.count * keep_dirty, _SLOT)
        if keep_dirty:
            address = self.headers.address
            self._queue.copy_out(headers, address)
        for memory in (self.headers, self.clock):
            self._queue.clear(memory.address, memory.nbytes)
        self.drop_prefetches()
        dirty = (headers["state"] & (_DIRTY | _FLUSHING) != 0) & (headers["entry"] != 0)
        headers["state"] = _DIRTY
        for slot in np.flatnonzero(dirty).tolist():
            self._queue.copy_in(
                self.headers.address + slot * _SLOT.itemsize, headers[slot : slot + 1]
            )
            self._queue.copy_in(int(headers["entry"][slot]), np.array(_RESIDENT | slot, np.uint32))
