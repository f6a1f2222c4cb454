"""Grouping a batch's positions by key. The kernels are in unique.cu."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.primitives.radix_sort import sort
from warpstore.primitives.scan import Ranks
from warpstore.runtime.buffer import Buffer, subarray
from warpstore.runtime.queue import Queue

MOST_ON_HOST = 1 << 14  # keys, which NumPy sorts faster than the radix sort's two dozen launches


class Groups(NamedTuple):
    keys: Buffer  # distinct, in ascending order
    lasts: Buffer  # where each key's positions end in `order`
    order: Buffer  # the batch's positions, sorted by key and then by position


def group(queue: Queue, keys: Buffer | NDArray[np.uint64]) -> Groups:
    """Return the groups of a flat batch of keys, on the device."""
    if isinstance(keys, Buffer):
        return Sorted(queue, keys).groups()
    order = keys.argsort()  # several times as fast as the stable sort, which only equal keys need
    distinct, lasts = keys[order], np.arange(len(keys))
    if (repeats := distinct[1:] == distinct[:-1]).any():
        order, lasts = keys.argsort(kind="stable"), lasts[np.append(~repeats, True)]
        distinct = distinct[lasts]
    # One allocation and one copy for all three.
    words = np.concatenate((distinct.view(np.uint32), lasts, order), dtype="u4", casting="unsafe")
    memory, count = queue.allocate(words.nbytes), len(distinct)
    queue.copy_in(memory.address, words)
    whole = Buffer(queue.device, memory, (count,), distinct.dtype)
    positions = Buffer(queue.device, memory, words.shape, words.dtype)
    return Groups(
        whole, subarray(positions, 2 * count, (count,)), subarray(positions, 3 * count, keys.shape)
    )


class Sorted:
    """A batch of keys on the device, sorted together with their positions."""

    def __init__(self, queue: Queue, batch: Buffer) -> None:
        self._queue, self._count = queue, (count := len(batch))
        if count <= MOST_ON_HOST:
            given = queue.read(batch).view(np.uint64)
            ascending = np.argsort(given, kind="stable").astype(np.uint32)
            self._keys, self._order = queue.upload(given[ascending]), queue.upload(ascending)
            return
        keys, order = queue.empty(count, np.uint64), queue.empty(count, np.uint32)
        queue.run("primitives/unique.number", count, batch, count, keys, order)
        self._keys, self._order = sort(queue, keys, order, count)

    def groups(self, flags: Buffer | None = None, wanted: bool = True) -> Groups:
        """Return the groups, or with `flags` only those whose last flag is the `wanted` one."""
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
