"""Planning and launching gather.cu."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import TYPE_CHECKING

from warpstore.arrays.indexing import Selection
from warpstore.arrays.npy import Layout
from warpstore.devices.arguments import Container
from warpstore.devices.backend import Stream
from warpstore.devices.buffer import Buffer

if TYPE_CHECKING:
    from warpstore.arrays.pool import Pool

_SOURCE = Path(__file__).with_suffix(".cu")
_BATCH = struct.Struct("<2q6Q5I4x")
_BLOCK_THREADS = 128
_LARGEST_CHUNK = 4096
# A smaller batch is spread thinly, so that its misses overlap.
_WARPS_TO_FILL_A_GPU = 4096
# Whole pages for a batch this small take about as long as one round trip to the host.
_FREE_PAGE_BYTES = 4 << 20
# A request costs the host about as much as copying this many bytes.
_LEAST_COST = 256


def gather(
    array: Container, layout: Layout, pool: Pool, selection: Selection, out: Buffer, stream: Stream
) -> None:
    row_bytes = math.prod(layout.shape[1:]) * layout.dtype.itemsize
    row_count, taken, rows = layout.shape[0], math.prod(selection.shape), selection.rows
    if not row_bytes or not taken:
        return
    chunk_bytes = min(row_bytes, _LARGEST_CHUNK)
    chunks_per_row = -(-row_bytes // chunk_bytes)
    chunks = taken * chunks_per_row
    on_cpu = pool.runtime.backend.steps_pollers
    chunks_per_warp = 32 if on_cpu else min(-(-chunks // _WARPS_TO_FILL_A_GPU), 32)

    page_size = pool.slots.page_size
    capacity = pool.slots.count * page_size
    stride = abs(rows.step) if isinstance(rows, range) else row_count
    whole_pages = (
        2 * row_bytes >= page_size
        or stride <= 2
        or taken * page_size <= min(_FREE_PAGE_BYTES, capacity)
        or layout.nbytes <= capacity
    )
    if isinstance(rows, range):
        indices, start, step, index_type = None, rows.start, rows.step if taken > 1 else 0, (0, 0)
    else:
        indices, start, step = rows, 0, 0
        index_type = (rows.dtype.itemsize, rows.dtype.kind == "i")
    cost = max(chunk_bytes, min(_LEAST_COST, page_size // 4))
    batch = _BATCH.pack(
        *(start, step, chunks, row_count, row_bytes, chunks_per_row),
        *(pool.traffic, 0 if whole_pages else capacity),
        *(chunk_bytes, cost, chunks_per_warp, *index_type),
    )
    if not whole_pages:
        pool.traffic += chunks * cost
    blocks = -(-chunks // (chunks_per_warp * _BLOCK_THREADS // 32))
    kernel = pool.device._own_kernel(_SOURCE, "gather")
    kernel.launch(blocks, _BLOCK_THREADS, array, indices, out, batch, stream=stream)
