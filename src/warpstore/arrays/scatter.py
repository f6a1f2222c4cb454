"""Planning and launching scatter.cu."""

from __future__ import annotations

import itertools
import math
import struct
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from warpstore.arrays.addends import addend
from warpstore.arrays.indexing import Selection
from warpstore.arrays.rows import BLOCK_THREADS, Rows
from warpstore.arrays.values import batches
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue

if TYPE_CHECKING:
    from warpstore.arrays.array import Array
    from warpstore.arrays.handle import Handle

_BATCH = struct.Struct("<5QI4x")
_PREFETCH_BLOCKS = 128

_call_numbers = itertools.count(1)


def scatter(
    array: Array, handle: Handle, selection: Selection, given: Any, queue: Queue, *, adds: bool
) -> None:
    page_size = handle.cache.slots.page_size
    name = f"arrays/scatter.scatter<{addend(array.dtype, given) if adds else 'Overwrite'}>"
    shapes = selection.shape, array.shape[1:]
    number = next(_call_numbers)

    def survey(rows: Rows, winners: Buffer | None, batch: bytes) -> None:
        launch = queue.prepare(
            "arrays/scatter.survey", -(-rows.taken // BLOCK_THREADS), BLOCK_THREADS
        )
        launch((array, rows.indices, winners, batch))

    for part, values, period in batches(given, *shapes, array.dtype, page_size, queue):
        rows = Rows.of(handle, selection, part)
        if not rows.taken * rows.nbytes:
            return
        winners, cells = None, 1 << (2 * rows.taken - 1).bit_length()
        batch, blocks = _plan(handle, rows, period, cells, number)
        if rows.indices is not None:
            if not part.start and rows.taken < math.prod(selection.shape):
                whole = Rows.of(handle, selection)  # a bad index in any part stops them all
                survey(whole, None, _plan(handle, whole, 1, 1, number)[0])
            if not adds:
                winners = queue.zeros(cells, np.uint64)
            survey(rows, winners, batch)
        queue.prepare(name, blocks, BLOCK_THREADS)((array, rows.indices, winners, values, batch))


def prefetch(array: Array, handle: Handle, selection: Selection, queue: Queue) -> None:
    """No more bytes than the cache holds, or the last pages would push out the first."""
    rows, slots = Rows.of(handle, selection), handle.cache.slots
    if not rows.taken * rows.nbytes:
        return
    most_pieces = slots.count
    if rows.nbytes < slots.page_size:  # such rows may share their pages
        most_pieces *= slots.page_size // rows.nbytes * _pieces_per_row(rows, slots.page_size)
    batch, blocks = _plan(handle, rows, 1, 1, 0, most_pieces)
    launch = queue.prepare("arrays/scatter.prefetch", min(blocks, _PREFETCH_BLOCKS), BLOCK_THREADS)
    launch((array, rows.indices, batch))


def _pieces_per_row(rows: Rows, page_size: int) -> int:
    # The farthest into a page that a row can start.
    slack = (
        rows.base % page_size
        if rows.is_run
        else page_size - min(rows.nbytes & -rows.nbytes, page_size)
    )
    return -(-(slack + rows.nbytes) // page_size)


def _plan(
    handle: Handle,
    rows: Rows,
    period: int,
    winners: int,
    number: int,
    most_pieces: int = sys.maxsize,
) -> tuple[bytes, int]:
    """A Batch, and the blocks that it needs."""
    page_size = handle.cache.slots.page_size
    pieces_per_row = _pieces_per_row(rows, page_size)
    pieces = min(rows.taken * pieces_per_row, most_pieces)
    pieces_per_warp, blocks = rows.spread(handle, pieces, min(rows.nbytes, page_size))
    rest = _BATCH.pack(pieces, pieces_per_row, period, winners - 1, number, pieces_per_warp)
    return rows.pack() + rest, blocks
