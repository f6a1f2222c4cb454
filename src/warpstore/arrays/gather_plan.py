"""How a gather runs: its kernels, its grid, and what it caches. The device side is gather.cuh."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, NamedTuple

from warpstore.arrays import miss_list, row_cache
from warpstore.arrays.miss_list import MissList
from warpstore.arrays.rows import BLOCK_THREADS, BLOCKS_BESIDE_A_STEP, NARROW_THREADS, Rows
from warpstore.backends.protocol import Event
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.queue import Queue

if TYPE_CHECKING:
    from warpstore.arrays.array import Array
    from warpstore.arrays.handle import Handle

_WIDE, _NARROW = "arrays/gather.gather", "arrays/gather_narrow.gather"
_TAIL = struct.Struct("<4Q3I2H")  # of a Batch, after its RowCache
_LARGEST_CHUNK = 4096
# Whole pages for a batch this small take about as long as one round trip to the host.
_FREE_PAGE_BYTES = 4 << 20
# A request costs the host about as much as copying this many bytes.
_LEAST_COST = 256

# Sorting pays for so many rows, no larger than this, among more pinned bytes than the TLB covers.
LEAST_SORTED_ROWS, _LARGEST_SORTED_ROW, TLB_BYTES = 8192, 1024, 1 << 30
# More warps at once would spread the reads over more addresses.
_SORTED_BLOCKS, _SORTED_THREADS, _SORTED_CHUNKS_PER_WARP = 128, 64, 32


class Plan(NamedTuple):
    """A gather's launches and its Batch, for any indices of one number and type."""

    launch: PreparedLaunch
    sorted_launch: PreparedLaunch | None  # which reads the misses that the first has listed
    chunks: int
    fixed: bytes  # the Batch after its MissList
    sorted_fixed: bytes
    traffic: int  # that it adds to the clock of bypass.cuh's epochs
    batch: bytes  # if the Batch never changes
    shape: tuple[int, ...] = ()  # of the result
    nbytes: int = 0

    def timed_batch(self, handle: Handle) -> bytes:
        """Return the Batch of a single launch."""
        return self._advance_clock(handle) + miss_list.NONE + self.fixed

    def run(
        self, array: Array, handle: Handle, indices: Buffer | None, out: Buffer, queue: Queue
    ) -> Event:
        if not self.sorted_launch:
            return self.launch((array, indices, out, self.batch or self.timed_batch(handle)))
        misses = MissList(queue, self.chunks, handle.paged.volume.nbytes)
        head = self._advance_clock(handle) + misses.packed
        self.launch((array, indices, out, head + self.fixed), misses)
        misses.sort()
        return self.sorted_launch((array, indices, out, head + self.sorted_fixed), misses)

    def _advance_clock(self, handle: Handle) -> bytes:
        now = handle.cache.traffic
        handle.cache.traffic = now + self.traffic
        return now.to_bytes(8, "little")


def plan_gather(
    handle: Handle,
    queue: Queue,
    rows: Rows,
    *,
    allows_out_of_range: bool = False,
    is_scan: bool = False,
) -> Plan:
    """Plan a gather. One that `is_scan` takes few multiprocessors, and raises no earlier error."""
    slots = handle.cache.slots
    page_size, capacity = slots.page_size, slots.count * slots.page_size
    # At most a page, so that neighbouring lanes ask for neighbouring pages and their reads merge.
    chunk_bytes = min(rows.nbytes, _LARGEST_CHUNK, page_size)
    chunks_per_row = -(-rows.nbytes // chunk_bytes)
    chunks = rows.taken * chunks_per_row
    chunks_per_warp, blocks = rows.spread(handle, chunks, chunk_bytes)

    fits = handle.paged.read_modes.nbytes <= capacity
    is_dense = 2 * rows.nbytes >= page_size or (
        rows.indices is None and abs(rows.step) * rows.pitch <= max(2 * rows.nbytes, _LEAST_COST)
    )
    kept = b""
    if not (fits or is_dense or is_scan) and _suits_row_cache(rows):
        kept = handle.cache.row_cache(handle, rows.nbytes)
    is_small = not kept and rows.taken * page_size <= min(_FREE_PAGE_BYTES, capacity)
    epoch_bytes = 0 if fits or is_dense or is_small else capacity
    cost = max(chunk_bytes, min(_LEAST_COST, page_size // 4))

    def fixed(each_warp: int) -> bytes:
        sizes = rows.pitch, chunks, chunks_per_row, epoch_bytes, chunk_bytes, cost, each_warp
        tail = _TAIL.pack(*sizes, allows_out_of_range, is_scan and not fits)
        return rows.pack() + (kept or row_cache.NONE) + tail

    def narrow() -> PreparedLaunch:
        most, threads = (
            (BLOCKS_BESIDE_A_STEP, NARROW_THREADS) if is_scan else (_SORTED_BLOCKS, _SORTED_THREADS)
        )
        return queue.prepare(_NARROW, min(-(-chunks * 32 // threads), most), threads, internal=True)

    sorted_launch = None
    if not fits and _gains_from_sorting(handle, rows) and chunks <= miss_list.MOST_CHUNKS:
        sorted_launch = narrow()
    if is_scan and not sorted_launch:
        launch, first = narrow(), fixed(32)
    else:
        launch = queue.prepare(_WIDE, blocks, BLOCK_THREADS, internal=is_scan)
        first = fixed(chunks_per_warp)
    second = fixed(_SORTED_CHUNKS_PER_WARP) if sorted_launch else b""
    if epoch_bytes:
        return Plan(launch, sorted_launch, chunks, first, second, chunks * cost, b"")
    return Plan(launch, sorted_launch, chunks, first, second, 0, bytes(8) + miss_list.NONE + first)


def _suits_row_cache(rows: Rows) -> bool:
    return (
        rows.indices is not None
        and (rows.base, rows.pitch) == (0, rows.nbytes)
        and row_cache.SMALLEST_ROW <= rows.nbytes <= row_cache.LARGEST_ROW
        and rows.available <= row_cache.MOST_ROWS
    )


def _gains_from_sorting(handle: Handle, rows: Rows) -> bool:
    return (
        rows.indices is not None
        and rows.taken >= LEAST_SORTED_ROWS
        and rows.nbytes <= _LARGEST_SORTED_ROW
        and handle.paged.zero_copy.span > TLB_BYTES
    )
