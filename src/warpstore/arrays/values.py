"""The right-hand side of `y[indices] = rows`, checked, cast and broadcast."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays.indexing import refuse_capture_of_host_array
from warpstore.runtime.buffer import Buffer, is_on_device
from warpstore.runtime.casting import Caster
from warpstore.runtime.queue import Queue

BATCH_BYTES = 256 << 20  # of host data on the device at once, which may have no room for it all


class Values(NamedTuple):
    part: slice  # of the selected rows
    buffer: Buffer
    period: int  # the rows repeat after this many bytes, and the buffer has a page more than that


def refuse_capture_of(given: Any, queue: Queue) -> None:
    """Raise if the values are in a host array, and `queue` is being captured."""
    if not is_on_device(given):
        refuse_capture_of_host_array(given, "values", queue)


def batches(
    given: Any,
    index_shape: tuple[int, ...],
    row_shape: tuple[int, ...],
    dtype: np.dtype[Any],
    page_size: int,
    queue: Queue,
) -> Iterator[Values]:
    """Yield the values on the device, in parts. Any error in `given` is raised before the first."""
    shape, count = index_shape + row_shape, math.prod(index_shape)
    if is_on_device(given):
        buffer = queue.asarray(given)
        if buffer.dtype != dtype:
            raise TypeError(
                f"the rows on the device hold {buffer.dtype}, and the array {dtype}; cast them"
            )
        if buffer.shape == shape or _lacks_only_leading_ones(buffer.shape, shape):
            yield Values(slice(None), buffer, buffer.nbytes)
            return
        advice = f"give them the selection's shape, {shape}, beforehand"
        queue.refuse_capture("broadcasting values that are on the GPU", advice)
        given = buffer.numpy()
    caster = Caster("value", dtype)
    values = caster.check(given, BATCH_BYTES)
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0]
    try:
        whole = np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"rows of the shape {values.shape} do not broadcast to {shape}") from None
    if not whole.size:
        return
    if count > 1 and not any(whole.strides[: len(index_shape)]):
        unit = whole[(slice(1),) * (whole.ndim if values.size == 1 else len(index_shape))]
        # As bytes, or NumPy may close the gaps between a record's fields.
        unit = caster.cast(unit).ravel().view(np.uint8)
        repeated = np.tile(unit, 1 - (-page_size // unit.size))[: unit.size + page_size]
        yield Values(slice(None), queue.constant(repeated), unit.size)
        return
    rows = whole.reshape(count, *row_shape)
    step = max(BATCH_BYTES // (rows[:1].size * dtype.itemsize), 1)
    if step < count:
        queue.refuse_capture("so many values from the host", "put them on the GPU beforehand")
    for first in range(0, count, step):
        if first:
            queue.wait()
            queue.runtime.raise_errors()
        buffer = queue.constant(caster.cast(rows[first : first + step]))
        yield Values(slice(first, first + step), buffer, buffer.nbytes)


def _lacks_only_leading_ones(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return (1,) * (len(wanted) - len(given)) + given == wanted
