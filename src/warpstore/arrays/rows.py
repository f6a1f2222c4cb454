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

_ROWS = struct.Struct("<2q3Q2I")
# A smaller batch is spread thinly, so that its misses overlap.
WARPS_TO_FILL_A_GPU = 4096
# But neighbours go to one warp, so that they reach the host as one request.
_MERGED_BYTES = 32 * 1024


class Rows(NamedTuple):
    """Rows that follow each other are given as one long row, from `base`."""

    taken: int
    nbytes: int  # of each
    indices: Buffer | None
    start: int
    step: int
    available: int
    base: int = 0

    @classmethod
    def of(cls, handle: Handle, selection: Selection, part: slice = slice(None)) -> Rows:
        row_bytes = handle.row_bytes
        indices = None if isinstance(selection.rows, range) else selection.rows
        everything = range(math.prod(selection.shape))
        chosen = (selection.rows if isinstance(selection.rows, range) else everything)[part]
        if indices is None and (chosen.step == 1 or len(chosen) == 1):
            return cls(1, len(chosen) * row_bytes, None, 0, 0, 1, chosen.start * row_bytes)
        return cls(len(chosen), row_bytes, indices, chosen.start, chosen.step, handle.shape[0])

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
        self, handle: Handle, pieces: int, piece_bytes: int, warps: int = WARPS_TO_FILL_A_GPU
    ) -> tuple[int, int]:
        """How many pieces each warp takes, and how many blocks that makes."""
        each = -(-pieces // warps)
        if self.nbytes > piece_bytes:
            each = max(each, min(self.nbytes, _MERGED_BYTES) // piece_bytes)
        each = 32 if handle.cache.runtime.backend.is_emulated else min(each, 32)
        return each, -(-pieces // (each * BLOCK_THREADS // 32))
