"""Launching grouping.cu."""

from typing import NamedTuple

import numpy as np

from warpstore.devices.buffer import Buffer
from warpstore.skiplist.sorting import Ranks, sort
from warpstore.store.work import Work

MOST_ON_HOST = 1 << 14  # keys, which NumPy sorts sooner than the sort's two dozen launches


class Groups(NamedTuple):
    keys: Buffer  # distinct, and rising
    lasts: Buffer  # where each key's positions end in `order`
    order: Buffer  # the batch's positions, by key and then rising


class Sorted:
    def __init__(self, work: Work, batch: Buffer) -> None:
        self._work, self._count = work, (count := len(batch))
        if count <= MOST_ON_HOST:
            given = work.read(batch).view(np.uint64)
            rising = np.argsort(given, kind="stable").astype(np.uint32)
            self._keys, self._order = work.upload(given[rising]), work.upload(rising)
            return
        keys, order = work.empty(count, np.uint64), work.empty(count, np.uint32)
        work.run("grouping.number", count, batch, count, keys, order)
        self._keys, self._order = sort(work.of_the_index(), keys, order, count)

    def groups(self, flags: Buffer | None = None, wanted: bool = True) -> Groups:
        """With `flags`, only those whose last position has the `wanted` one."""
        work, count = self._work, self._count
        bits = work.empty(count // 32 + 1, np.uint32)
        given = self._keys, self._order, count, flags, wanted
        work.run("grouping.mark_lasts", count + 1, *given, bits)
        marks = Ranks(work.of_the_index(), bits, 0, count)
        keys, lasts = work.empty(marks.total, np.uint64), work.empty(marks.total, np.uint32)
        work.run("grouping.collect", count, marks.view, self._keys, keys, lasts, holding=marks)
        return Groups(keys, lasts, self._order)
