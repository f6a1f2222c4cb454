"""The memory in which guards report. It is reused, and only a launch with findings dirties it."""

import weakref
from typing import NamedTuple

import numpy as np

from warpstore.backends.protocol import Backend, Memory
from warpstore.checker.memory import layout
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import Queue

_LEAST_SLOTS = 1 << 12
_LEAST_TABLE_BYTES = 1 << 12


class Example(NamedTuple):
    """The first time that a slot was reported, and how many times it was."""

    address: int
    block: int
    thread: int
    times: int


class Area:
    """Counts in device memory, and examples in a mirror in host memory, which survives a trap."""

    def __init__(self, queue: Queue, slots: int) -> None:
        self.slots = slots
        self._host = queue.allocate_host(layout.EXAMPLES_OFFSET + slots * layout.EXAMPLE.itemsize)
        self._mirror = as_numpy(self._host, "u1")
        self._device = queue.allocate(layout.COUNTS_OFFSET + 8 * slots, zeroed=True)
        self.address = self._device.address
        pointer = self._host.address.to_bytes(8, "little")
        queue.copy_in(self.address + layout.MIRROR_POINTER_OFFSET, pointer)
        self._host_table: tuple[Memory, memoryview] | None = None
        self._device_table: tuple[Memory, bytes] | None = None

    def table_on_host(self, queue: Queue, table: bytes) -> int:
        """Return the address of a copy of a table that only a failed guard reads."""
        if not self._host_table or len(self._host_table[1]) < len(table):
            memory = queue.allocate_host(max(2 * len(table), _LEAST_TABLE_BYTES))
            self._host_table = memory, as_numpy(memory, "u1").data
        self._host_table[1][: len(table)] = table
        return self._host_table[0].address

    def table_on_device(self, queue: Queue, table: bytes) -> int:
        """Return the address of a copy of a table, which is uploaded only when it has changed."""
        if not self._device_table or self._device_table[1] != table:
            memory = queue.allocate(len(table))
            queue.copy_in(memory.address, table)
            self._device_table = memory, table
        return self._device_table[0].address

    def take_examples(self, queue: Queue, readable: bool) -> dict[int, Example]:
        """Return what was reported, by slot. If device memory is `readable`, clear the area too."""
        if not self._mirror[0]:
            return {}
        end = layout.EXAMPLES_OFFSET + self.slots * layout.EXAMPLE.itemsize
        examples = self._mirror[layout.EXAMPLES_OFFSET : end].view(layout.EXAMPLE).copy()
        counts = np.ones(self.slots, np.int64)
        if readable:
            queue.copy_out(counts, self.address + layout.COUNTS_OFFSET)
            queue.clear(self.address + layout.COUNTS_OFFSET, counts.nbytes)
            queue.wait()
            self._mirror[:] = 0
        slots = np.flatnonzero(examples["is_valid"])
        found = zip(slots.tolist(), examples[slots].tolist(), counts[slots].tolist(), strict=True)
        return {slot: Example(at, block, thread, n) for slot, (at, block, thread, _), n in found}


_spare = weakref.WeakKeyDictionary[Backend, list[Area]]()


def acquire(queue: Queue, slots: int) -> Area:
    try:
        if (area := _spare[queue.runtime.backend].pop()).slots >= slots:
            return area
    except LookupError:
        pass
    return Area(queue, max(slots, _LEAST_SLOTS))


def release(queue: Queue, area: Area) -> None:
    """Keep an area for reuse. Its kernel must have ended, and its examples been taken."""
    _spare.setdefault(queue.runtime.backend, []).append(area)
