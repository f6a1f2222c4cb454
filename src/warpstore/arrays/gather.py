"""Planning and launching gather.cu."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from warpstore.arrays.indexing import HostIndices, Selection, uploaded
from warpstore.arrays.rows import BLOCK_THREADS, WARPS_TO_FILL_A_GPU, Rows
from warpstore.backends.protocol import Event, Launch, Memory, Stream
from warpstore.runtime.buffer import Buffer

if TYPE_CHECKING:
    from warpstore.arrays.array import Array

_SOURCE = Path(__file__).with_suffix(".cu")
_BATCH = struct.Struct("<5Q4I")
_POINTER = struct.Struct("<Q")
_LARGEST_CHUNK = 4096
# Whole pages for a batch this small take about as long as one round trip to the host.
_FREE_PAGE_BYTES = 4 << 20
# A request costs the host about as much as copying this many bytes.
_LEAST_COST = 256
# So many bytes of indices take longer to upload than a second launch does.
_INDEX_BYTES_FOR_TWO_PARTS = 1 << 20
_FIRST_PART_SHARE = 1 / 8  # cold rows of 512 B take that much longer than their indices


def gather(
    array: Array,
    chosen: Selection | HostIndices,
    out: Buffer,
    stream: Stream,
    *,
    allows_strays: bool = False,
) -> None:
    if not out.nbytes:
        return
    kernel = array._pool.device._own_kernel(_SOURCE, "gather")
    for selection, target in _parts(chosen, out, stream):
        rows = Rows.of(array, selection)
        batch, blocks = _plan(array, rows, rows.nbytes, WARPS_TO_FILL_A_GPU, allows_strays)
        kernel.launch(blocks, BLOCK_THREADS, array, rows.indices, target, batch, stream=stream)


def gather_unchecked(
    array: Array, rows: Rows, pitch: int, out: Memory, stream: Stream, warps: int
) -> Event:
    """For a loop that made its own arguments, on `stream`, and holds the runtime's lock.

    The rows start `pitch` bytes apart, so they may overlap or leave gaps. No hook sees the launch.
    """
    assert rows.indices is not None
    pool, indices = array._pool, rows.indices._memory
    handle = array._opened()
    view = pool.lease(handle, writes=False)
    batch, blocks = _plan(array, rows, pitch, warps, False)
    packed = view, _POINTER.pack(indices.address), _POINTER.pack(out.address), batch
    shape, seed = ((blocks, 1, 1), (BLOCK_THREADS, 1, 1)), pool.device._seed
    launch = Launch(*shape, packed, stream=stream, seed=seed, pollers=pool.begin_launch())
    kernel = pool.device._own_kernel(_SOURCE, "gather")
    start = functools.partial(kernel._function.launch, launch)
    return pool.runtime.launch(start, stream, (kernel, array, indices, out), [pool, handle.paged])


def _parts(
    chosen: Selection | HostIndices, out: Buffer, stream: Stream
) -> Iterator[tuple[Selection, Buffer]]:
    """Indices, and the place for their rows. Most of a large batch go up during a first launch."""
    if isinstance(chosen, Selection) or chosen.nbytes < _INDEX_BYTES_FOR_TWO_PARTS:
        yield uploaded(chosen, out.device, stream), out
        return
    device, flat = out.device, chosen.reshape(-1)
    row_elements, first = math.prod(out.shape[chosen.ndim :]), int(len(flat) * _FIRST_PART_SHARE)
    # On `stream`, the second upload would wait for the first launch.
    side = device._runtime.backend.side_stream()
    for start, part, route in ((0, flat[:first], stream), (first, flat[first:], side)):
        target = out._part(start * row_elements, (len(part), row_elements))
        yield uploaded(part, device, route), target


def _plan(
    array: Array, rows: Rows, pitch: int, warps: int, allows_strays: bool
) -> tuple[bytes, int]:
    """A Batch, and the blocks that it needs."""
    pool = array._pool
    # At most a page, so that neighbouring lanes ask for neighbouring pages and their reads merge.
    chunk_bytes = min(rows.nbytes, _LARGEST_CHUNK, pool.slots.page_size)
    chunks_per_row = -(-rows.nbytes // chunk_bytes)
    chunks = rows.taken * chunks_per_row
    chunks_per_warp, blocks = rows.spread(array, chunks, chunk_bytes, warps)

    page_size = pool.slots.page_size
    capacity = pool.slots.count * page_size
    whole_pages = (
        2 * rows.nbytes >= page_size
        or (rows.indices is None and abs(rows.step) <= 2)
        or rows.taken * page_size <= min(_FREE_PAGE_BYTES, capacity)
        or array._opened().paged.chooser.nbytes <= capacity
    )
    cost = max(chunk_bytes, min(_LEAST_COST, page_size // 4))
    batch = rows.pack() + _BATCH.pack(
        *(pitch, chunks, chunks_per_row, pool.traffic, 0 if whole_pages else capacity),
        *(chunk_bytes, cost, chunks_per_warp, allows_strays),
    )
    if not whole_pages:
        pool.traffic += chunks * cost
    return batch, blocks
