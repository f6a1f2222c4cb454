"""Planning and launching gather.cu."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from warpstore.arrays.indexing import HostIndices, Selection, uploaded
from warpstore.arrays.rows import BLOCK_THREADS, WARPS_TO_FILL_A_GPU, Rows
from warpstore.backends.protocol import Event
from warpstore.runtime import tensors
from warpstore.runtime.buffer import Buffer, address, memory_of, subarray
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.queue import Queue

if TYPE_CHECKING:
    from warpstore.arrays.array import Array
    from warpstore.arrays.handle import Handle

_KERNEL = "arrays/gather.gather"
_HEAD, _TAIL = struct.Struct("<3Q"), struct.Struct("<Q4I")  # a Batch, around its `traffic`
_MOST_PLANS = 64
_LARGEST_CHUNK = 4096
# Whole pages for a batch this small take about as long as one round trip to the host.
_FREE_PAGE_BYTES = 4 << 20
# A request costs the host about as much as copying this many bytes.
_LEAST_COST = 256
# So many bytes of indices take longer to upload than a second launch does.
_INDEX_BYTES_FOR_TWO_PARTS = 1 << 20
_FIRST_PART_SHARE = 1 / 8  # cold rows of 512 B take that much longer than their indices


class Plan(NamedTuple):
    """A gather's launch and its Batch, for any indices of one number and type."""

    launch: PreparedLaunch
    head: bytes
    tail: bytes
    traffic: int  # that it adds to the clock of gather.cu's epochs
    batch: bytes  # if the Batch never changes
    shape: tuple[int, ...] = ()  # of the result
    nbytes: int = 0

    def timed_batch(self, handle: Handle) -> bytes:
        """Return the Batch with the cache's clock in it, and advance that."""
        now = handle.cache.traffic
        handle.cache.traffic = now + self.traffic
        return self.head + now.to_bytes(8, "little") + self.tail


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
            plan = _plan(
                handle, queue, Rows.of(handle, chosen), allows_out_of_range=allows_out_of_range
            )
            if len(handle.plans) >= _MOST_PLANS:
                handle.plans.clear()
            shape = chosen.shape + handle.shape[1:]
            handle.plans[key] = plan._replace(shape=shape, nbytes=out.nbytes)
        return plan.launch((array, indices, out, plan.batch or plan.timed_batch(handle)))
    event = None
    for selection, target in _parts(chosen, out, queue):
        rows = Rows.of(handle, selection)
        is_located = bool(selection.window and selection.window.is_located)
        plan = _plan(handle, queue, rows, allows_out_of_range=allows_out_of_range or is_located)
        event = plan.launch((array, rows.indices, target, plan.timed_batch(handle)))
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
    packed = [
        b"",
        indices.data_ptr().to_bytes(8, "little"),
        address(rows).to_bytes(8, "little"),
        plan.batch or plan.timed_batch(handle),
    ]
    event = plan.launch.repeat(caller, packed, ((array, 0),), (rows,), indices, plan.nbytes)
    return queue.publish(rows, event) if event else None


def gather_windows(
    array: Array, handle: Handle, rows: Rows, pitch: int, out: Buffer, queue: Queue, warps: int
) -> Event:
    """Gather rows that start `pitch` bytes apart, so that they may overlap or leave gaps."""
    plan = _plan(handle, queue, rows._replace(pitch=pitch), warps, internal=True)
    return plan.launch((array, rows.indices, out, plan.timed_batch(handle)))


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


def _plan(
    handle: Handle,
    queue: Queue,
    rows: Rows,
    warps: int = WARPS_TO_FILL_A_GPU,
    *,
    allows_out_of_range: bool = False,
    internal: bool = False,
) -> Plan:
    cache = handle.cache
    # At most a page, so that neighbouring lanes ask for neighbouring pages and their reads merge.
    chunk_bytes = min(rows.nbytes, _LARGEST_CHUNK, cache.slots.page_size)
    chunks_per_row = -(-rows.nbytes // chunk_bytes)
    chunks = rows.taken * chunks_per_row
    chunks_per_warp, blocks = rows.spread(handle, chunks, chunk_bytes, warps)

    page_size = cache.slots.page_size
    capacity = cache.slots.count * page_size
    whole_pages = (
        2 * rows.nbytes >= page_size
        or (
            rows.indices is None
            and abs(rows.step) * rows.pitch <= max(2 * rows.nbytes, _LEAST_COST)
        )
        or rows.taken * page_size <= min(_FREE_PAGE_BYTES, capacity)
        or handle.paged.read_modes.nbytes <= capacity
    )
    cost = max(chunk_bytes, min(_LEAST_COST, page_size // 4))
    head = rows.pack() + _HEAD.pack(rows.pitch, chunks, chunks_per_row)
    epoch_bytes = 0 if whole_pages else capacity
    tail = _TAIL.pack(epoch_bytes, chunk_bytes, cost, chunks_per_warp, allows_out_of_range)
    launch = queue.prepare(_KERNEL, blocks, BLOCK_THREADS, internal=internal)
    if whole_pages:
        return Plan(launch, head, tail, 0, head + bytes(8) + tail)
    return Plan(launch, head, tail, chunks * cost, b"")
