"""The run: the keys as of the last compaction.

The device side is include/warpstore/skiplist/run.cuh.
"""

import struct

import numpy as np

from warpstore.runtime.buffer import address
from warpstore.runtime.queue import Queue
from warpstore.skiplist.key_types import Dtypes

_GROUP_BYTES = 32
_TOMBSTONE_LEVELS = 4


class Run:
    """Room for `count` sorted keys. Its maker writes them, and then calls `build_layers`."""

    def __init__(self, queue: Queue, dtypes: Dtypes, count: int) -> None:
        self.dtypes = dtypes
        self.count = count
        self._fanout = _GROUP_BYTES // dtypes.key.itemsize
        sizes = [(count // self._fanout + 1) * self._fanout]
        while sizes[-1] > self._fanout:
            sizes.append((count // self._fanout ** (len(sizes) + 1) + 1) * self._fanout)
        self._depth = len(sizes) - 1
        self.first_key = sum(sizes[1:])
        self.layers = queue.empty(sum(sizes), f"u{dtypes.key.itemsize}")
        self.values = None if dtypes.value is None else queue.empty(count, dtypes.value)
        words = sum((count >> 5 * level) + 1 for level in range(1, _TOMBSTONE_LEVELS + 1))
        self.tombstones = queue.zeros(words, np.uint32)
        addresses = map(address, (self.layers, self.values, self.tombstones))
        numbers = count, self._depth, self.first_key, dtypes.value_bytes
        self._view = struct.pack("<3Q4I", *addresses, *numbers) + dtypes.key_view

    @property
    def nbytes(self) -> int:
        return self.layers.nbytes + self.count * self.dtypes.value_bytes + self.tombstones.nbytes

    @property
    def keys_address(self) -> int:
        return address(self.layers) + self.first_key * self.dtypes.key.itemsize

    def view(self) -> bytes:
        """Return a ws::detail::Run."""
        return self._view

    def build_layers(self, queue: Queue) -> None:
        """Build the search tree above the keys."""
        queue.run(
            "skiplist/merge.build_layers", self.first_key + self._fanout, self.view(), holding=self
        )

    def count_tombstones(self, queue: Queue) -> int:
        return int(np.bitwise_count(queue.read(self.tombstones, 0, self.count // 32 + 1)).sum())
