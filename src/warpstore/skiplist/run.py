"""The settled keys. The device side is include/warpstore/skiplist/run.cuh."""

import struct

import numpy as np

from warpstore.primitives.cast import number_type
from warpstore.runtime.buffer import address
from warpstore.runtime.queue import Queue
from warpstore.skiplist.key_types import Kinds

_GROUP_BYTES = 32
_TIERS = 4


class Run:
    """Room for `count` keys. Whoever makes it fills them in and then calls `index`."""

    def __init__(self, queue: Queue, kinds: Kinds, count: int) -> None:
        self.kinds = kinds
        self.count = count
        self._fanout = _GROUP_BYTES // kinds.key.itemsize
        sizes = [(count // self._fanout + 1) * self._fanout]
        while sizes[-1] > self._fanout:
            sizes.append((count // self._fanout ** (len(sizes) + 1) + 1) * self._fanout)
        self._depth = len(sizes) - 1
        self.first_key = sum(sizes[1:])
        self.layers = queue.empty(sum(sizes), f"u{kinds.key.itemsize}")
        self.values = None if kinds.value is None else queue.empty(count, kinds.value)
        words = sum((count >> 5 * tier) + 1 for tier in range(1, _TIERS + 1))
        self.tiers = queue.zeros(words, np.uint32)

    @property
    def nbytes(self) -> int:
        return self.layers.nbytes + self.count * self.kinds.value_bytes + self.tiers.nbytes

    @property
    def keys_address(self) -> int:
        return address(self.layers) + self.first_key * self.kinds.key.itemsize

    def view(self) -> bytes:
        places = map(address, (self.layers, self.values, self.tiers))
        numbers = self.count, self._depth, self.first_key, self.kinds.value_bytes
        return struct.pack("<3Q4I", *places, *numbers) + number_type(self.kinds.key)

    def index(self, queue: Queue) -> None:
        queue.run(
            "skiplist/merge.build_layers", self.first_key + self._fanout, self.view(), holding=self
        )

    def count_struck(self, queue: Queue) -> int:
        return int(np.bitwise_count(queue.read(self.tiers, 0, self.count // 32 + 1)).sum())
