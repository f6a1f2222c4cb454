"""A batch on the device, in the list's own type."""

import math
import struct
from typing import Any

import numpy as np

from warpstore.compiler.parameters import Element
from warpstore.primitives.columns import Column, check_length
from warpstore.runtime.buffer import Buffer, is_on_device
from warpstore.runtime.queue import Queue


def fit(queue: Queue, given: Any, column: Column, shape: tuple[int, ...] | None = None) -> Buffer:
    """A Buffer with the right bits, though its dtype may differ in sign."""
    if is_on_device(given):
        buffer = queue.asarray(given)
        check_length(buffer.shape)
        if (
            shape in (None, buffer.shape)
            and (fitted := _on_device(queue, buffer, column)) is not None
        ):
            return fitted
        queue.synchronize()
        given = buffer.numpy()  # to convert it, or to say what is wrong with it
    array = column.cast(given)
    if shape is not None:
        try:
            array = np.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(
                f"the {column.noun}s have the shape {array.shape}, and the keys {shape}"
            ) from None
    return queue.upload(array)


def _on_device(queue: Queue, buffer: Buffer, column: Column) -> Buffer | None:
    """None if it is for the host to decide."""
    source, dtype = buffer.dtype, column.dtype
    least = greatest = 0
    if source.kind in "iu" and dtype.kind in "iu":
        least, greatest = column.limits()
        certain = least <= np.iinfo(source).min and np.iinfo(source).max <= greatest
    elif source == dtype:
        certain = not column.is_key
    else:
        return None
    target = None if source.itemsize == dtype.itemsize else queue.empty(buffer.shape, dtype)
    if certain and target is None:
        return buffer
    count, refused = math.prod(buffer.shape), queue.zeros(1, np.uint32)
    given = buffer, number_type(source), count, least, greatest
    queue.run("primitives/cast.fit", count, *given, target, dtype.itemsize, refused)
    if not certain and queue.read(refused)[0]:
        return None
    return buffer if target is None else target


def number_type(dtype: np.dtype[Any]) -> bytes:
    """A ws::detail::KeyType."""
    return struct.pack("<2I", Element.of(dtype).kind, dtype.itemsize)
