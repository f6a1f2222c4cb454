"""A cache's device memory. The device side is include/warpstore/slots.cuh."""

from warpstore.devices.backend import DEFAULT_STREAM, Backend

MOST_SLOTS = 2**30

_SLOT_BYTES = 32
_CLOCK_BYTES = 256


class Slots:
    def __init__(self, backend: Backend, count: int, page_size: int) -> None:
        self._backend = backend
        self.count = count
        self.page_size = page_size
        self.data = backend.allocate(count * page_size, DEFAULT_STREAM, zeroed=False)
        self.headers = backend.allocate(count * _SLOT_BYTES, DEFAULT_STREAM, zeroed=True)
        self.clock = backend.allocate(_CLOCK_BYTES, DEFAULT_STREAM, zeroed=True)

    def empty(self) -> None:
        for memory in (self.headers, self.clock):
            self._backend.clear(memory.address, memory.nbytes, DEFAULT_STREAM)
