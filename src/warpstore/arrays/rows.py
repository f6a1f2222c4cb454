"""A selection of rows, as the batch kernels take it. The device side is rows.cuh."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, NamedTuple

from warpstore.arrays.indexing import Selection
from warpstore.runtime.buffer import Buffer

if TYPE_CHECKING:
    from warpstore.arrays.handle import Handle

BLOCK_THREADS = 128
# A block takes a whole multiprocessor from a large matrix product, so work that runs beside a
# training step has as few as will fill the bus.
LARGE_BLOCK_THREADS, BLOCKS_BESIDE_A_STEP = 1024, 4

_ROWS = struct.Struct("<2q3Q2I")
# A smaller batch is spread thinly, so that its misses overlap.
_WARPS_TO_FILL_A_GPU = 4096
# But neighbours go to one warp, so that they reach the host as one request.
_MERGED_BYTES = 32 * 1024


class Rows(NamedTuple):
    """Rows of `nbytes` each, from `base` on. Consecutive rows are given as one long row."""

    taken: int
    nbytes: int  # of each
    indices: Buffer | None
    start: int
    step: int
    available: int
    base: int = 0
    pitch: int = 0  # from one row to the next

    @classmethod
    def of(cls, handle: Handle, selection: Selection, part: slice = slice(None)) -> Rows:
        if window := selection.window:
            nbytes = math.prod(window.shape) * handle.dtype.itemsize
            base, pitch, available = window.base, window.pitch, window.available
        else:
            nbytes = pitch = handle.row_bytes
            base, available = 0, handle.shape[0]
        indices = None if isinstance(selection.rows, range) else selection.rows
        everything = range(math.prod(selection.shape))
        chosen = (selection.rows if isinstance(selection.rows, range) else everything)[part]
        if indices is None and (chosen.step * pitch == nbytes or len(chosen) == 1):
            return cls(1, len(chosen) * nbytes, None, 0, 0, 1, base + chosen.start * pitch)
        return cls(len(chosen), nbytes, indices, chosen.start, chosen.step, available, base, pitch)

    @property
    def is_run(self) -> bool:
        return self.indices is None and self.taken == 1

    def pack(self) -> bytes:
        dtype = None if self.indices is None else self.indices.dtype
        index_type = (0, 0) if dtype is None else (dtype.itemsize, dtype.kind == "i")
        return _ROWS.pack(
            self.start, self.step, self.available, self.nbytes, self.base, *index_type
        )

    def spread(
        self, handle: Handle, pieces: int, piece_bytes: int, *, is_alone: bool = False
    ) -> tuple[int, int]:
        """Return how many pieces each warp takes, and how many blocks that makes.

        A piece that `is_alone` shares its warp only with the rest of its row.
        """
        each = 1 if is_alone else -(-pieces // _WARPS_TO_FILL_A_GPU)
        if self.nbytes > piece_bytes:
            each = max(each, min(self.nbytes, _MERGED_BYTES) // piece_bytes)
        each = 32 if handle.cache.runtime.backend.is_emulated else min(each, 32)
        return each, -(-pieces // (each * BLOCK_THREADS // 32))
