"""Checking and converting the keys and rows that users give."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.primitives import unique
from warpstore.primitives.cast import depend_on, on_device, to_device
from warpstore.primitives.columns import check_length
from warpstore.runtime.buffer import Buffer, address, subarray
from warpstore.runtime.casting import Caster
from warpstore.runtime.queue import Queue
from warpstore.skiplist.columns import KeyColumn
from warpstore.store.format import Geometry

Keys = Buffer | NDArray[np.uint64]

PART_BYTES = 1 << 30  # of rows that are worked on at once, since they are copied on the device
SMALL_BYTES = 2 << 20  # of rows that one kernel encodes for the files, into pinned memory

_KEYS = KeyColumn(np.dtype(np.uint64))
_WORD_KEYS = np.dtype(np.int64), np.dtype(np.uint64)
_ROW_VALUE = "row value"
_MOST_PART_KEYS = 1 << 26


def keys_to_read(queue: Queue, given: Any) -> Buffer:
    """Return keys as a Buffer of any integer dtype. The kernels find the negative ones."""
    buffer = on_device(queue, given)
    if buffer is None or buffer.dtype.kind not in "iu":
        return check_keys(queue, given)
    check_length(buffer.shape)
    return buffer


def keys_to_write(queue: Queue, given: Any) -> Keys:
    """Return checked 64-bit keys: on the host if there are few enough to be sorted there."""
    if (buffer := on_device(queue, given)) is not None:
        if math.prod(buffer.shape) > unique.MOST_ON_HOST:
            return check_keys(queue, buffer)
        if isinstance(given, Buffer):
            depend_on(queue, buffer)
        given = np.empty(buffer.shape, buffer.dtype)
        queue.wait()  # which Ctrl-C can interrupt, unlike the copy
        queue.copy_out(given, address(buffer))
    is_int64 = type(given) is np.ndarray and given.dtype == np.int64
    is_plain = is_int64 and 0 < given.size <= unique.MOST_ON_HOST and given.min() >= 0
    keys: NDArray[np.uint64] = given.view(np.uint64) if is_plain else _KEYS.cast(given)
    return keys if keys.size <= unique.MOST_ON_HOST else queue.upload(keys)


def matching_buffers(
    queue: Queue, keys: Any, rows: Any, geometry: Geometry
) -> tuple[Buffer, Buffer] | None:
    """Return 64-bit keys and their rows if they are on the device and match, and else None."""
    if (keys := on_device(queue, keys)) is None or keys.dtype not in _WORD_KEYS:
        return None
    if (rows := on_device(queue, rows)) is None or rows.dtype != geometry.dtype:
        return None
    if rows.shape != keys.shape + geometry.shape or address(rows) % geometry.dtype.alignment:
        return None
    return keys, rows


def is_small(count: int, geometry: Geometry) -> bool:
    return 0 < count <= unique.MOST_ON_HOST and count * geometry.row_bytes <= SMALL_BYTES


def check_keys(queue: Queue, given: Any) -> Buffer:
    """Return keys as a Buffer of 64-bit integers, or raise if one does not fit uint64."""
    return to_device(queue, given, _KEYS)


def check_bounds(lo: Any, hi: Any) -> None:
    _KEYS.bounds(lo, hi)


def flat(keys: Keys, first: int = 0, count: int | None = None) -> Keys:
    """Return `count` of the keys from `first` on, or all of them, with one axis."""
    count = math.prod(keys.shape) if count is None else count
    if isinstance(keys, Buffer):
        return subarray(keys, first, (count,))
    return keys.reshape(-1)[first : first + count]


def parts(
    queue: Queue, keys: Keys, given: Any, geometry: Geometry
) -> Iterator[tuple[Keys, Buffer]]:
    """Check the rows at once, and return an iterator over parts of the keys and their rows."""
    rows, count = _rows(queue, given, geometry), math.prod(keys.shape)
    if rows.shape != keys.shape + geometry.shape and (count or math.prod(rows.shape)):
        raise ValueError(
            f"the rows have the shape {rows.shape}, but keys of the shape {keys.shape} need "
            f"{keys.shape + geometry.shape}, since a row of this store has {geometry.shape}"
        )
    step = min(max(PART_BYTES // geometry.row_bytes, 1), _MOST_PART_KEYS)
    if isinstance(rows, Buffer) and 0 < count <= step:
        return iter([(flat(keys), rows)])  # the kernels do not look at its shape
    if isinstance(rows, np.ndarray):
        rows = rows.reshape(count, *geometry.shape)

    def part(first: int) -> tuple[Keys, Buffer]:
        taken = min(step, count - first)
        if isinstance(rows, Buffer):
            own = subarray(rows, first * math.prod(geometry.shape), (taken, *geometry.shape))
        else:
            own = queue.upload(Caster(_ROW_VALUE, geometry.dtype).cast(rows[first:][:taken]))
        return flat(keys, first, taken), own

    return map(part, range(0, count, step))


def _rows(queue: Queue, given: Any, geometry: Geometry) -> Buffer | np.ndarray:
    dtype = geometry.dtype
    if (buffer := on_device(queue, given)) is not None:
        if buffer.dtype != dtype:
            raise TypeError(
                f"the rows on the device hold {buffer.dtype}, and the store {dtype}; cast them"
            )
        if address(buffer) % dtype.alignment:
            raise ValueError(f"the rows on the device are not aligned for {dtype}")
        return buffer
    # All of it is checked now, so that no part is refused after others have been written.
    return Caster(_ROW_VALUE, dtype).check(given, PART_BYTES)
