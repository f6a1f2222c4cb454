"""Keys and rows as users give them. What does not fit is refused."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from warpstore.primitives import cast
from warpstore.runtime.buffer import Buffer, is_on_device, memory_of, subarray
from warpstore.runtime.casting import Caster
from warpstore.runtime.queue import Queue
from warpstore.skiplist.columns import KeyColumn
from warpstore.store.format import Geometry

PART_BYTES = 1 << 30  # of rows that are worked on at once, since they are copied on the device

_KEYS = KeyColumn(np.dtype(np.uint64))
_ROW_VALUE = "row value"
_MOST_PART_KEYS = 1 << 26


def keys_on_device(queue: Queue, given: Any) -> Buffer:
    """With the right bits, though its dtype may be signed."""
    return cast.fit(queue, given, _KEYS)


def check_bounds(lo: Any, hi: Any) -> None:
    _KEYS.bounds(lo, hi)


def flat(keys: Buffer) -> Buffer:
    return subarray(keys, 0, (math.prod(keys.shape),))


def parts(
    queue: Queue, keys: Buffer, given: Any, geometry: Geometry
) -> Iterator[tuple[Buffer, Buffer]]:
    """Keys and their rows. What is wrong with `given` is raised at once, and not on the way."""
    rows, count = _rows(queue, given, geometry), math.prod(keys.shape)
    if rows.shape != keys.shape + geometry.shape and (count or math.prod(rows.shape)):
        raise ValueError(
            f"the rows have the shape {rows.shape}, but keys of the shape {keys.shape} need "
            f"{keys.shape + geometry.shape}, since a row of this store has {geometry.shape}"
        )
    step = min(max(PART_BYTES // geometry.row_bytes, 1), _MOST_PART_KEYS)
    if isinstance(rows, np.ndarray):
        rows = rows.reshape(count, *geometry.shape)

    def part(first: int) -> tuple[Buffer, Buffer]:
        taken = min(step, count - first)
        if isinstance(rows, Buffer):
            own = subarray(rows, first * math.prod(geometry.shape), (taken, *geometry.shape))
        else:
            own = queue.upload(Caster(_ROW_VALUE, geometry.dtype).cast(rows[first:][:taken]))
        return subarray(keys, first, (taken,)), own

    return map(part, range(0, count, step))


def _rows(queue: Queue, given: Any, geometry: Geometry) -> Buffer | np.ndarray:
    dtype = geometry.dtype
    if is_on_device(given):
        buffer = queue.asarray(given)
        if buffer.dtype != dtype:
            raise TypeError(
                f"the rows on the device hold {buffer.dtype}, and the store {dtype}; cast them"
            )
        if memory_of(buffer).address % dtype.alignment:
            raise ValueError(f"the rows on the device are not aligned for {dtype}")
        return buffer
    # All of it is checked now, so that no part is refused after others have been written.
    return Caster(_ROW_VALUE, dtype).check(given, PART_BYTES)
