"""The tables of a cache of hot rows. The device side, with the protocol, is row_cache.cuh."""

import struct

from warpstore.runtime.queue import Queue

SMALLEST_ROW, LARGEST_ROW = 32, 4096
MOST_ROWS = 2**40 - 2

_ROW_CACHE = struct.Struct("<2Q4I")
NONE = bytes(_ROW_CACHE.size)

_MOST_WAYS, _TAG_BYTES, _ENTRY_BYTES = 8, 8, 4
_MOST_SETS = 2**32 - 1
_LEAST_WAY_BYTES = 128  # which bounds the tags at an eighth of the cache


class RowCache:
    """Room to keep rows of one size in up to `pages` slots. Wait for `queue` before using it."""

    def __init__(self, queue: Queue, row_bytes: int, page_size: int, pages: int) -> None:
        self._way_bytes = max(row_bytes + -row_bytes % 16, _LEAST_WAY_BYTES)
        rows_per_page = page_size // self._way_bytes
        self._sets_per_page = -(-rows_per_page // _MOST_WAYS)
        self._ways = rows_per_page // self._sets_per_page
        self._pages = min(pages, _MOST_SETS // self._sets_per_page)
        self._table = queue.allocate(self._pages * _ENTRY_BYTES, zeroed=True)
        self._tags = queue.allocate(self._pages * self._sets_per_page * _MOST_WAYS * _TAG_BYTES)

    def describe(self, most_pages: int) -> bytes:
        """Return a RowCache of row_cache.cuh. Another number of pages only makes rows miss."""
        sets = min(self._pages, most_pages) * self._sets_per_page
        geometry = sets, self._sets_per_page, self._ways, self._way_bytes
        return _ROW_CACHE.pack(self._table.address, self._tags.address, *geometry)

    def clear(self, queue: Queue) -> None:
        """Empty its page table. No kernel may use it again until its slots have been emptied."""
        queue.clear(self._table.address, self._table.nbytes)
