"""Launching locate.cu, which computes where each run of a key on several axes starts."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from warpstore.arrays.indexing import HostIndices
from warpstore.arrays.rows import BLOCK_THREADS
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue

if TYPE_CHECKING:
    from warpstore.arrays.array import Array

_MOST_LOOPS = _MOST_ARRAYS = 8
_HEAD = struct.Struct("<2Q2I")
_LOOP = struct.Struct(f"<Qq{_MOST_ARRAYS}Q")
_ARRAY = struct.Struct("<2QI2H")


class Axis(NamedTuple):
    """An axis of a result, with how far a step moves in the array and in each index array."""

    length: int
    stride: int
    index_strides: tuple[int, ...] = ()

    def continues(self, run: int) -> bool:
        """Return whether its steps over runs of this many elements make one longer run."""
        return self.length == 1 or self.stride == run


class IndexArray(NamedTuple):
    """An array of indices, with the axis that it indexes."""

    indices: Buffer | HostIndices
    axis: int
    length: int
    stride: int

    def on_device(self, queue: Queue) -> Buffer:
        return self.indices if isinstance(self.indices, Buffer) else queue.constant(self.indices)


def locate(
    array: Array,
    base: int,
    loops: Sequence[Axis],
    arrays: Sequence[IndexArray],
    queue: Queue,
    *,
    reports: bool,
) -> Buffer:
    """Start computing the runs' offsets, in elements, and return them for work on `queue`."""
    if len(arrays) > _MOST_ARRAYS:
        raise IndexError(f"a key has at most {_MOST_ARRAYS} arrays, not {len(arrays)}")
    if len(loops) > _MOST_LOOPS:
        raise IndexError(
            f"a key can step along at most {_MOST_LOOPS} axes that are not contiguous with "
            f"their neighbours, not {len(loops)}"
        )
    runs = math.prod(each.length for each in loops)
    buffers = [each.on_device(queue) for each in arrays]
    packed_loops = b"".join(
        _LOOP.pack(length, stride, *strides, *[0] * (_MOST_ARRAYS - len(strides)))
        for length, stride, strides in reversed(loops)
    )
    packed_arrays = b"".join(
        _ARRAY.pack(length, stride, axis, buffer.dtype.itemsize, buffer.dtype.kind == "i")
        for (_, axis, length, stride), buffer in zip(arrays, buffers, strict=True)
    )
    key = (
        _HEAD.pack(runs, base, len(loops), reports)
        + packed_loops.ljust(_MOST_LOOPS * _LOOP.size, b"\0")
        + packed_arrays.ljust(_MOST_ARRAYS * _ARRAY.size, b"\0")
    )
    offsets = queue.empty(runs, np.uint64)
    launch = queue.prepare("arrays/locate.locate_runs", -(-runs // BLOCK_THREADS), BLOCK_THREADS)
    launch((array, offsets, key, *buffers, *[None] * (_MOST_ARRAYS - len(buffers))))
    return offsets
