"""Launching gathers, with the plans that an array keeps for the sizes that recur."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from warpstore.arrays.gather_plan import plan_gather
from warpstore.arrays.indexing import HostIndices, Selection, uploaded
from warpstore.arrays.rows import Rows
from warpstore.backends.protocol import Event
from warpstore.runtime import tensors
from warpstore.runtime.buffer import Buffer, address, memory_of, subarray
from warpstore.runtime.queue import Queue

if TYPE_CHECKING:
    from warpstore.arrays.array import Array
    from warpstore.arrays.handle import Handle

_MOST_PLANS = 64
# So many bytes of indices take longer to upload than a second launch does.
_INDEX_BYTES_FOR_TWO_PARTS = 1 << 20
_FIRST_PART_SHARE = 1 / 8  # cold rows of 512 B take that much longer than their indices


def gather(
    array: Array,
    handle: Handle,
    chosen: Selection | HostIndices,
    out: Buffer,
    queue: Queue,
    *,
    allows_out_of_range: bool = False,
) -> Event | None:
    """Copy the chosen rows to `out`, and return the event that follows, if there were any."""
    if not memory_of(out).nbytes:
        return None
    if type(chosen) is Selection and type(indices := chosen.rows) is Buffer and not chosen.window:
        # A training loop asks for the same size again and again.
        key = (
            queue,
            chosen.shape,
            indices.dtype,
            allows_out_of_range,
            handle.paged.read_modes.nbytes,
        )
        if not (plan := handle.plans.get(key)):
            plan = plan_gather(
                handle, queue, Rows.of(handle, chosen), allows_out_of_range=allows_out_of_range
            )
            if len(handle.plans) >= _MOST_PLANS:
                handle.plans.clear()
            shape = chosen.shape + handle.shape[1:]
            handle.plans[key] = plan._replace(shape=shape, nbytes=out.nbytes)
        return plan.run(array, handle, indices, out, queue)
    event = None
    for selection, target in _parts(chosen, out, queue):
        rows = Rows.of(handle, selection)
        is_located = bool(selection.window and selection.window.is_located)
        plan = plan_gather(
            handle, queue, rows, allows_out_of_range=allows_out_of_range or is_located
        )
        event = plan.run(array, handle, rows.indices, target, queue)
    return event


def gather_again(
    array: Array, handle: Handle | None, indices: Any, out: Any, queue: Queue
) -> Buffer | None:
    """Repeat a gather by a PyTorch tensor, as a training step does, or return None.

    It takes only what needs no further check. `gather` takes the rest, and says what is wrong.
    """
    if (
        handle is None
        or (dtype := tensors.plain_dtype(indices, queue.gpu_ordinal, queue.stream)) is None
    ):
        return None
    plan = handle.plans.get((queue, indices.shape, dtype, False, handle.paged.read_modes.nbytes))
    if not plan or not (caller := queue.steady_caller()):
        return None
    rows: Buffer | None
    if out is None:
        rows = queue.result(plan.shape, handle.dtype, plan.nbytes)
    elif (rows := queue.share_tensor(out)) is None or (rows.shape, rows.dtype) != (
        plan.shape,
        handle.dtype,
    ):
        return None
    if plan.misses:
        return queue.publish(rows, plan.run(array, handle, queue.share(indices), rows, queue))
    packed = [
        b"",
        indices.data_ptr().to_bytes(8, "little"),
        address(rows).to_bytes(8, "little"),
        plan.batch or plan.timed_batch(handle),
    ]
    event = plan.launch.repeat(caller, packed, ((array, 0),), (rows,), indices, plan.nbytes)
    return queue.publish(rows, event) if event else None


def _parts(
    chosen: Selection | HostIndices, out: Buffer, queue: Queue
) -> Iterator[tuple[Selection, Buffer]]:
    """Yield indices and the place for their rows. Most of a large batch go up during a launch."""
    if isinstance(chosen, Selection) or chosen.nbytes < _INDEX_BYTES_FOR_TWO_PARTS:
        yield uploaded(chosen, queue), out
        return
    flat = chosen.reshape(-1)
    row_elements, first = math.prod(out.shape[chosen.ndim :]), int(len(flat) * _FIRST_PART_SHARE)
    # `out` itself, so that it raises the launches' errors in any thread.
    yield uploaded(flat[:first], queue), out
    # On `queue`, the second upload would wait for the first launch.
    rest, side = flat[first:], queue.runtime.side_queue
    yield uploaded(rest, side), subarray(out, first * row_elements, (len(rest), row_elements))
