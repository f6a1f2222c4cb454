"""How a gather runs: its kernels, its grid, and what it caches. The device side is gather.cuh."""

from __future__ import annotations

import contextlib
import struct
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from warpstore.arrays import miss_list, row_cache
from warpstore.arrays.miss_list import MissList, Scratch
from warpstore.arrays.rows import BLOCK_THREADS, BLOCKS_BESIDE_A_STEP, LARGE_BLOCK_THREADS, Rows
from warpstore.backends.protocol import Event
from warpstore.errors import CapacityError
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.queue import Queue

if TYPE_CHECKING:
    from warpstore.arrays.array import Array
    from warpstore.arrays.handle import Handle

_TAIL = struct.Struct("<4Q3I2H")  # of a Batch, after its RowCache
_LARGEST_CHUNK = 4096
# Whole pages for a batch this small take about as long as one round trip to the host.
_FREE_PAGE_BYTES = 4 << 20
# A request costs the host about as much as copying this many bytes.
_LEAST_COST = 256

# Sorting pays for so many rows, no larger than this, among more pinned bytes than the TLB covers.
LEAST_SORTED_ROWS, _LARGEST_SORTED_ROW, TLB_BYTES = 1024, 1024, 1 << 30
LEAST_LISTED_ROWS = 16384  # for a miss list. Fewer are sorted by gather_sorted.cu
_SORTED_THREADS, _OWNER_WARPS = 256, 7  # as that file has them
_SORTED_BLOCKS = 64  # half as many again spread the reads, and are a tenth slower
_MOST_SORTING_THREADS = 1 << 15
# The most blocks of each kernel in gather_misses.cu, and chunks for each of its warps. Those that
# read have enough to fill the bus. More would spread their reads over more addresses.
_GRIDS = {"load_pages": (128, 16), "read_rows": (32, 32), "place_rows": (1024, 32)}
_BLOCKS_FOR_SMALL_ROWS = 3  # beside a step. More take more from it, and fewer hold it up for longer


class BatchLayout(NamedTuple):
    """What a Batch says of the chunks, and of what a miss does."""

    rows: Rows
    kept: bytes  # a RowCache, or none
    chunks: int
    chunks_per_row: int
    epoch_bytes: int
    chunk_bytes: int
    cost: int
    allows_out_of_range: bool
    is_scan: bool

    def pack(self, chunks_per_warp: int) -> bytes:
        """Return the Batch after its MissList."""
        tail = _TAIL.pack(
            self.rows.pitch,
            self.chunks,
            self.chunks_per_row,
            self.epoch_bytes,
            self.chunk_bytes,
            self.cost,
            chunks_per_warp,
            self.allows_out_of_range,
            self.is_scan,
        )
        return self.rows.pack() + (self.kept or row_cache.NONE) + tail


class Plan(NamedTuple):
    """A gather's launches and its Batch, for any indices of one number and type."""

    launch: PreparedLaunch
    fixed: bytes  # the Batch after its MissList
    traffic: int  # that it adds to the clock of bypass.cuh's epochs
    batch: bytes  # if the Batch never changes
    misses: MissList | None = None
    later: Sequence[tuple[PreparedLaunch, bytes]] = ()  # the launches that take those
    sorting_threads: int = 0
    shape: tuple[int, ...] = ()  # of the result
    nbytes: int = 0

    def timed_batch(self, handle: Handle, misses: bytes = miss_list.NONE) -> bytes:
        """Return the Batch with the cache's clock in it, and advance that."""
        now = handle.cache.traffic
        handle.cache.traffic = now + self.traffic
        return now.to_bytes(8, "little") + misses + self.fixed

    def run(
        self, array: Array, handle: Handle, indices: Buffer | None, out: Buffer, queue: Queue
    ) -> Event:
        if self.misses:
            # A graph's replays may miss later. On the CPU device the clock must decide nothing.
            adapts = not (queue.is_capturing or queue.runtime.backend.is_emulated)
            streak, queued = handle.paged.hit_streak, time.monotonic()
            if not (adapts and streak.is_on()) and (scratch := self.misses.allocate(queue)):
                event = self._run_listed((array, indices, out), handle, queue, scratch)
                if adapts:
                    streak.note(queued, event)
                return event
        return self.launch((array, indices, out, self.batch or self.timed_batch(handle)))

    def _run_listed(
        self, args: Sequence[object], handle: Handle, queue: Queue, scratch: Scratch
    ) -> Event:
        assert self.misses
        try:
            batch = self.timed_batch(handle, misses := self.misses.clear(queue, scratch))
            event = self.launch((*args, batch), scratch)
        except BaseException:
            queue.hold_until_done(scratch)  # which may be being cleared
            raise
        queue.run("arrays/miss_list.sort", self.sorting_threads, misses, holding=scratch)
        for launch, fixed in self.later:
            event = launch((*args, batch[: -len(fixed)] + fixed), scratch)
        miss_list.release(queue, scratch)
        return event


def plan_gather(
    handle: Handle, queue: Queue, rows: Rows, *, allows_out_of_range: bool = False
) -> Plan:
    layout = _lay_out(handle, rows, allows_out_of_range=allows_out_of_range, is_scan=False)
    sorts = _gains_from_sorting(handle, layout)
    is_listed = sorts and rows.taken >= LEAST_LISTED_ROWS
    if sorts and not is_listed and layout.kept and handle.paged.zero_copy.is_whole:
        return _plan_sorted(queue, layout)
    # Warps that each load a pinned page and end keep the bus busier than a few that all take turns.
    is_alone = layout.chunk_bytes == _LARGEST_CHUNK and handle.is_pinned and not _fits(handle)
    chunks_per_warp, blocks = rows.spread(
        handle, layout.chunks, layout.chunk_bytes, is_alone=is_alone
    )
    plan = _plan(
        queue.prepare("arrays/gather.gather", blocks, BLOCK_THREADS), layout, chunks_per_warp
    )
    if not is_listed:
        return plan
    later = []
    for name in ("read_rows", "place_rows") if layout.epoch_bytes else ("load_pages",):
        most, each = _GRIDS[name]
        launch = queue.prepare(
            f"arrays/gather_misses.{name}", min(blocks, most), BLOCK_THREADS, continues=True
        )
        later.append((launch, layout.pack(each)))
    misses = MissList(layout.chunks, handle.paged.volume.nbytes, rows.nbytes * bool(layout.kept))
    threads = min(layout.chunks // 4 + 1, _MOST_SORTING_THREADS)
    return plan._replace(misses=misses, later=later, sorting_threads=threads)


def scan(array: Array, handle: Handle, queue: Queue, rows: Rows, out: Buffer) -> Event:
    """Gather rows that will not be wanted again soon, on few multiprocessors.

    Pinned rows bypass a cache that cannot hold the array. It raises no earlier error.
    """
    layout = _lay_out(handle, rows, allows_out_of_range=False, is_scan=True)
    is_small = rows.nbytes <= _LARGEST_SORTED_ROW and layout.is_scan
    most = _BLOCKS_FOR_SMALL_ROWS if is_small and handle.is_pinned else BLOCKS_BESIDE_A_STEP
    blocks = min(-(-layout.chunks * 32 // LARGE_BLOCK_THREADS), most)
    launch = queue.prepare("arrays/gather_scan.gather", blocks, LARGE_BLOCK_THREADS, internal=True)
    order, memory = miss_list.NONE, None
    if _gains_from_sorting(handle, layout) and rows.taken >= LEAST_LISTED_ROWS:
        with contextlib.suppress(CapacityError):
            order, memory = miss_list.allocate_order(
                queue, layout.chunks, handle.paged.volume.nbytes
            )
    batch = _plan(launch, layout, 32).timed_batch(handle, order)
    return launch((array, rows.indices, out, batch), memory)


def _plan_sorted(queue: Queue, layout: BatchLayout) -> Plan:
    wanted = 2 if queue.runtime.backend.is_emulated else _SORTED_BLOCKS
    each = min(-(-layout.chunks // (wanted * _OWNER_WARPS)), 32)
    blocks = -(-layout.chunks // (each * _OWNER_WARPS))
    launch = queue.prepare("arrays/gather_sorted.gather", blocks, _SORTED_THREADS)
    return _plan(launch, layout, each)


def _plan(launch: PreparedLaunch, layout: BatchLayout, chunks_per_warp: int) -> Plan:
    fixed = layout.pack(chunks_per_warp)
    if layout.epoch_bytes:
        return Plan(launch, fixed, layout.chunks * layout.cost, b"")
    return Plan(launch, fixed, 0, bytes(8) + miss_list.NONE + fixed)


def _lay_out(
    handle: Handle, rows: Rows, *, allows_out_of_range: bool, is_scan: bool
) -> BatchLayout:
    slots = handle.cache.slots
    page_size, capacity = slots.page_size, slots.count * slots.page_size
    # At most a page, so that neighbouring lanes ask for neighbouring pages and their reads merge.
    chunk_bytes = min(rows.nbytes, _LARGEST_CHUNK, page_size)
    chunks_per_row = -(-rows.nbytes // chunk_bytes)
    fits = _fits(handle)
    is_dense = 2 * rows.nbytes >= page_size or (
        rows.indices is None and abs(rows.step) * rows.pitch <= max(2 * rows.nbytes, _LEAST_COST)
    )
    kept = b""
    if not (fits or is_dense or is_scan) and _suits_row_cache(rows):
        kept = handle.cache.row_cache(handle, rows.nbytes)
    is_small = not kept and rows.taken * page_size <= min(_FREE_PAGE_BYTES, capacity)
    return BatchLayout(
        rows,
        kept,
        chunks=rows.taken * chunks_per_row,
        chunks_per_row=chunks_per_row,
        epoch_bytes=0 if fits or is_dense or is_small else capacity,
        chunk_bytes=chunk_bytes,
        cost=max(chunk_bytes, min(_LEAST_COST, page_size // 4)),
        allows_out_of_range=allows_out_of_range,
        is_scan=is_scan and not fits,
    )


def _fits(handle: Handle) -> bool:
    return handle.paged.read_modes.nbytes <= handle.cache.slots.data.nbytes


def _suits_row_cache(rows: Rows) -> bool:
    return (
        rows.indices is not None
        and (rows.base, rows.pitch) == (0, rows.nbytes)
        and row_cache.SMALLEST_ROW <= rows.nbytes <= row_cache.LARGEST_ROW
        and rows.available <= row_cache.MOST_ROWS
    )


def _gains_from_sorting(handle: Handle, layout: BatchLayout) -> bool:
    return (
        layout.rows.indices is not None
        and layout.rows.taken >= LEAST_SORTED_ROWS
        and layout.chunks <= miss_list.MOST_CHUNKS
        and layout.rows.nbytes <= _LARGEST_SORTED_ROW
        and handle.paged.zero_copy.span > TLB_BYTES
        and not _fits(handle)
    )
