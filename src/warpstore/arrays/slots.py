"""A cache's device memory. The device side is include/warpstore/slots.cuh."""

import itertools

import numpy as np

from warpstore.backends.protocol import DEFAULT_STREAM, Backend

MOST_SLOTS = 2**30

_SLOT = np.dtype(
    [("entry", "u8"), ("version", "u8"), ("state", "u4"), ("used", "u4"), ("owner", "u8")]
)
_RESIDENT, _DIRTY, _FLUSHING = 1 << 31, 1 << 30, 1 << 29
_CLOCK_BYTES, _EPOCH = 512, 384

_epochs = itertools.count(1)


class Slots:
    """No kernel may be using the cache during any of these calls."""

    def __init__(self, backend: Backend, count: int, page_size: int) -> None:
        self._backend = backend
        self.count = count
        self.page_size = page_size
        self.data = backend.allocate(count * page_size, DEFAULT_STREAM, zeroed=False)
        self.headers = backend.allocate(count * _SLOT.itemsize, DEFAULT_STREAM, zeroed=True)
        self.clock = backend.allocate(_CLOCK_BYTES, DEFAULT_STREAM, zeroed=True)
        self.drop_prefetches()

    def drop_prefetches(self) -> None:
        self._upload(self.clock.address + _EPOCH, np.array(next(_epochs), np.uint64))

    def empty(self, *, keep_dirty: bool) -> None:
        """Whatever state a stopped kernel left. The tables must have been cleared."""
        headers = np.zeros(self.count * keep_dirty, _SLOT)
        if keep_dirty:
            address = self.headers.address
            self._backend.download(headers.ctypes.data, address, headers.nbytes, DEFAULT_STREAM)
        for memory in (self.headers, self.clock):
            self._backend.clear(memory.address, memory.nbytes, DEFAULT_STREAM)
        self.drop_prefetches()
        dirty = (headers["state"] & (_DIRTY | _FLUSHING) != 0) & (headers["entry"] != 0)
        headers["state"] = _DIRTY
        for slot in np.flatnonzero(dirty).tolist():
            self._upload(self.headers.address + slot * _SLOT.itemsize, headers[slot : slot + 1])
            self._upload(int(headers["entry"][slot]), np.array(_RESIDENT | slot, np.uint32))

    def _upload(self, address: int, data: np.ndarray) -> None:
        self._backend.upload(address, data.ctypes.data, data.nbytes, DEFAULT_STREAM)
