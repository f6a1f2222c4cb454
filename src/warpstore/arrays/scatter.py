"""Planning and launching scatter.cu."""

from __future__ import annotations

import math
import struct
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from warpstore.arrays.addends import addend
from warpstore.arrays.indexing import Selection, row_shape
from warpstore.arrays.rows import BLOCK_THREADS, BLOCKS_BESIDE_A_STEP, LARGE_BLOCK_THREADS, Rows
from warpstore.arrays.values import batches
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue

if TYPE_CHECKING:
    from warpstore.arrays.array import Array
    from warpstore.arrays.handle import Handle

_BATCH = struct.Struct("<5Q2I")


def scatter(
    array: Array, handle: Handle, selection: Selection, given: Any, queue: Queue, *, adds: bool
) -> None:
    """Write `given` to the selected rows, or add it to them."""
    page_size = handle.cache.slots.page_size
    name = f"arrays/scatter.scatter<{addend(array.dtype, given) if adds else 'Overwrite'}>"
    shapes = selection.shape, row_shape(selection, array.shape)
    window = selection.window
    is_located = bool(window and window.is_located)

    def check_indices(rows: Rows, scratch: Buffer, batch: bytes) -> None:
        blocks = -(-rows.taken // BLOCK_THREADS)
        launch = queue.prepare("arrays/scatter.check_indices", blocks, BLOCK_THREADS)
        launch((array, rows.indices, scratch, batch))

    for part, values, period in batches(given, *shapes, array.dtype, page_size, queue):
        rows = Rows.of(handle, selection, part)
        if not rows.taken * rows.nbytes:
            return
        needs_check = rows.indices is not None and not (window and window.is_distinct)
        cells = 1 << (2 * rows.taken - 1).bit_length() if needs_check and not adds else 0
        batch, blocks = _plan(handle, rows, period, cells, is_located=is_located)
        scratch = None
        if needs_check:
            scratch = queue.zeros(1 + cells, np.uint64)
            if not part.start and rows.taken < math.prod(selection.shape):
                # A bad index in any part stops this one, and is raised before the next.
                whole = Rows.of(handle, selection)
                check_indices(whole, scratch, _plan(handle, whole, is_located=is_located)[0])
            check_indices(rows, scratch, batch)
        queue.prepare(name, blocks, BLOCK_THREADS)((array, rows.indices, scratch, values, batch))


def prefetch(array: Array, handle: Handle, selection: Selection, queue: Queue) -> None:
    """Load the rows' pages, but no more than the cache holds, or the last would evict the first."""
    rows, slots = Rows.of(handle, selection), handle.cache.slots
    if not rows.taken * rows.nbytes:
        return
    most_pieces = slots.count
    if rows.nbytes < slots.page_size:  # such rows may share their pages
        rows_per_page = max(slots.page_size // max(rows.nbytes, rows.pitch), 1)
        most_pieces *= rows_per_page * _pieces_per_row(rows, slots.page_size)
    batch, blocks = _plan(handle, rows, most_pieces=most_pieces)
    blocks = min(-(-blocks * BLOCK_THREADS // LARGE_BLOCK_THREADS), BLOCKS_BESIDE_A_STEP)
    launch = queue.prepare("arrays/scatter.prefetch", blocks, LARGE_BLOCK_THREADS)
    launch((array, rows.indices, batch))


def _pieces_per_row(rows: Rows, page_size: int) -> int:
    starts = rows.base | rows.pitch | page_size
    # The farthest into a page that a row can start.
    slack = rows.base % page_size if rows.is_run else page_size - (starts & -starts)
    return -(-(slack + rows.nbytes) // page_size)


def _plan(
    handle: Handle,
    rows: Rows,
    period: int = 1,
    cells: int = 0,
    *,
    is_located: bool = False,
    most_pieces: int = sys.maxsize,
) -> tuple[bytes, int]:
    """Return a Batch whose hash table has `cells`, and the blocks that it needs."""
    page_size = handle.cache.slots.page_size
    pieces_per_row = _pieces_per_row(rows, page_size)
    pieces = min(rows.taken * pieces_per_row, most_pieces)
    pieces_per_warp, blocks = rows.spread(handle, pieces, min(rows.nbytes, page_size))
    rest = _BATCH.pack(
        rows.pitch, pieces, pieces_per_row, period, max(cells - 1, 0), pieces_per_warp, is_located
    )
    return rows.pack() + rest, blocks
