"""A gather's list of misses, to be read in order of address. The device side is miss_list.cuh."""

import struct

from warpstore.runtime.queue import BLOCK_THREADS, Queue

_MISS_LIST = struct.Struct("<4Q")
NONE = bytes(_MISS_LIST.size)
MOST_CHUNKS = 2**32 - 1

_BUCKET_BITS = 11
_COUNT_BYTES = 4 * ((2 << _BUCKET_BITS) + 2)
_MOST_SORTING_THREADS = 1 << 15


class MissList:
    """An empty list with room for `chunks`, whose offsets are below `nbytes`."""

    def __init__(self, queue: Queue, chunks: int, nbytes: int) -> None:
        self._queue, self._chunks = queue, chunks
        self._memory = queue.allocate(_COUNT_BYTES + 12 * chunks)
        queue.clear(counts := self._memory.address, _COUNT_BYTES)
        unsorted, shift = counts + _COUNT_BYTES, max((nbytes - 1).bit_length() - _BUCKET_BITS, 0)
        self.packed = _MISS_LIST.pack(counts, unsorted, unsorted + 8 * chunks, shift)

    def sort(self) -> None:
        threads = min(max(self._chunks // 4, BLOCK_THREADS), _MOST_SORTING_THREADS)
        self._queue.run("arrays/miss_list.sort", threads, self.packed, holding=self)
