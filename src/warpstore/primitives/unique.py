"""Launching unique.cu."""

from typing import NamedTuple

import numpy as np

from warpstore.primitives.radix_sort import Ranks, sort
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue

MOST_ON_HOST = 1 << 14  # keys, which NumPy sorts sooner than the sort's two dozen launches


class Groups(NamedTuple):
    keys: Buffer  # distinct, and rising
    lasts: Buffer  # where each key's positions end in `order`
    order: Buffer  # the batch's positions, by key and then rising


class Sorted:
    def __init__(self, queue: Queue, batch: Buffer) -> None:
        self._queue, self._count = queue, (count := len(batch))
        if count <= MOST_ON_HOST:
            given = queue.read(batch).view(np.uint64)
            rising = np.argsort(given, kind="stable").astype(np.uint32)
            self._keys, self._order = queue.upload(given[rising]), queue.upload(rising)
            return
        keys, order = queue.empty(count, np.uint64), queue.empty(count, np.uint32)
        queue.run("primitives/unique.number", count, batch, count, keys, order)
        self._keys, self._order = sort(queue, keys, order, count)

    def groups(self, flags: Buffer | None = None, wanted: bool = True) -> Groups:
        """With `flags`, only those whose last position has the `wanted` one."""
        queue, count = self._queue, self._count
        bits = queue.empty(count // 32 + 1, np.uint32)
        given = self._keys, self._order, count, flags, wanted
        queue.run("primitives/unique.mark_lasts", count + 1, *given, bits)
        marks = Ranks(queue, bits, 0, count)
        keys, lasts = queue.empty(marks.total, np.uint64), queue.empty(marks.total, np.uint32)
        queue.run(
            "primitives/unique.collect", count, marks.view, self._keys, keys, lasts, holding=marks
        )
        return Groups(keys, lasts, self._order)
