"""One volume's page table and state in a cache. The device side is include/warpstore/pages.cuh."""

import contextlib
import enum
import errno
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from warpstore.arrays.hit_streak import SIGNAL_PERIOD_SECONDS, HitStreak
from warpstore.arrays.row_cache import RowCache
from warpstore.arrays.slots import Slots
from warpstore.arrays.stats import COUNTER_WORDS, COUNTERS, STRIPES, Counts
from warpstore.arrays.zero_copy import ZeroCopy
from warpstore.backends.protocol import Memory
from warpstore.errors import CapacityError, KernelError, KernelIndexError, LostWritesError
from warpstore.io import datafile
from warpstore.io.read_mode import ReadModeSelector
from warpstore.io.volume import Segment, Volume
from warpstore.io.watch import FileWatch
from warpstore.runtime.capture import Capture
from warpstore.runtime.container import Lease
from warpstore.runtime.error_record import Cause, ErrorRecord, Fault
from warpstore.runtime.queue import Queue
from warpstore.runtime.shapes import MOST_AXES
from warpstore.service.service import Service

PIN_PATIENCE_SECONDS = 3.0

_MOST_ROW_CACHES = 4
_ENTRY_BYTES = 4
_PAGES = struct.Struct("<6QI2HQ")  # ws::detail::Pages
_STATE_BYTES = 256  # room for a ws::detail::ArrayState
_PINNED_TABLE, _KEEPS_ROWS = 192, 216  # places in it
_HAS_LOST_WRITES = 8 * COUNTERS  # its place in ws::detail::Counters


class PageState(enum.Enum):
    """Which of a volume's pages may be in the cache.

    The host sees no replay, so a volume is never EMPTY while a CUDA graph uses it, and stays DIRTY
    while one writes it. The first write-back or invalidation after the graph is gone ends that.
    """

    EMPTY = enum.auto()
    CLEAN = enum.auto()
    DIRTY = enum.auto()
    STALE = enum.auto()  # the same bytes may have been written through another volume


class PagedFile:
    """A volume in a cache. All the arrays over exactly the same bytes share one."""

    _table: Memory

    def __init__(
        self,
        queue: Queue,
        group: ErrorRecord,
        service: Service,
        slots: Slots,
        segments: Sequence[Segment],
        watch: FileWatch,
        *,
        direct: bool,
        is_shared: bool,
    ) -> None:
        """The files of a volume that `is_shared` also change by their owner's own writes."""
        self._queue, self._errors = queue, queue.runtime.errors
        self._service = service
        self._slots = slots
        self.watch = watch
        self.hit_streak = HitStreak(service.last_request_time)
        self.page_state = PageState.EMPTY
        self.overlaps: set[PagedFile] = set()
        self.readers = self.writers = 0  # the handles of each kind
        self._counted = False
        self._counters = queue.allocate(STRIPES * COUNTER_WORDS * 8, zeroed=True)
        self.state = queue.allocate(_STATE_BYTES)
        self.row_caches: dict[int, RowCache] = {}  # by the size of their rows
        self._is_shared, self.keeps_rows = is_shared, not is_shared
        self.volume = Volume(segments)
        try:
            side = queue.runtime.side_queue
            publish = functools.partial(_put_word, side, self.state, _PINNED_TABLE)
            self.zero_copy = ZeroCopy(
                side, self.volume, slots.page_size, publish, is_allowed=not (direct or is_shared)
            )
            self.record = self._errors.new_record(self, f"the array {self.name}", group)
            counts = self.zero_copy.counts
            self.launch_counts, self.record.threads = counts.launches, counts.threads
            self.read_modes = ReadModeSelector(self.volume.files, self.volume.nbytes, direct=direct)
            self.clear_table()
        except BaseException:
            self.volume.close()
            raise

    @property
    def name(self) -> str:
        first, *others = self.volume.files
        return repr(first.path) + (f" and {len(others)} more" if others else "")

    def view(self, *, writable: bool = False, caller: int = 0, shape_address: int = 0) -> bytes:
        """Return a ws::Array."""
        slots = self._slots
        memories = (self.state, self._table, slots.headers, slots.data, self._counters)
        sizes = self.volume.nbytes, slots.page_size.bit_length() - 1
        return _PAGES.pack(
            *(each.address for each in memories), *sizes, writable, caller, shape_address
        )

    @property
    def is_in_graph(self) -> bool:
        """Whether a live CUDA graph uses it."""
        return bool(self._graphs(lambda lease: True))

    @property
    def is_written_by_graph(self) -> bool:
        graphs = self._graphs(lambda lease: lease.writes) if self.writers else ()
        return any(not each.caller.is_stopped_for_good for each in graphs)

    def detach_graphs(self) -> None:
        """Make later replays fail without reaching the files, whose numbers may be reused."""
        if not self.is_in_graph:
            return
        self.record.close()
        # They would compute on zeros. But a view that may change is about to get another volume.
        for graph in self._graphs(lambda lease: not lease.may_change):
            self._errors.stop_for_good(graph.caller)
        self._slots.drop_prefetches()
        self.clear_table(in_place=True)  # only a miss looks at the record
        self._queue.wait()

    def begin_use(self, *, writes: bool) -> None:
        """Record that a launch is about to load its pages, and perhaps write them."""
        self._counted = True
        if writes or self.page_state is PageState.DIRTY:
            self.page_state = PageState.DIRTY
        elif any(each.page_state is PageState.DIRTY for each in self.overlaps):
            self.page_state = PageState.STALE  # at the next replay of the graph that writes there
        else:
            self.page_state = PageState.CLEAN

    def clear_table(self, *, in_place: bool = False) -> None:
        """Empty the page table.

        Clearing makes the CPU device touch all of it, so a new one is allocated unless something
        points at the old one.
        """
        slots, queue = self._slots, self._queue
        for row_cache in list(self.row_caches.values()):
            row_cache.clear(queue)
        if in_place or self.page_state is PageState.DIRTY:
            return queue.clear(self._table.address, self._table.nbytes)
        pages = -(-self.volume.nbytes // slots.page_size)
        self._table = queue.allocate(pages * _ENTRY_BYTES, zeroed=True)
        patience = int(PIN_PATIENCE_SECONDS * 1e9)
        rest = struct.pack("<2Q2I", slots.clock.address, patience, slots.count, self.volume.number)
        zero_copy = self.zero_copy
        pinned = zero_copy.table_address, self._service.zero_copy_flag, zero_copy.region_shift
        # On the CPU device the clock must decide nothing, so that a seed repeats its run.
        period = 0 if queue.runtime.backend.is_emulated else int(SIGNAL_PERIOD_SECONDS * 1e9)
        rest += struct.pack("<2Q2IQ", *pinned, period, self.keeps_rows)
        state = self.view() + self.record.describe() + self._service.describe() + rest
        queue.copy_in(self.state.address, state)

    def keep_rows(self, allowed: bool) -> None:
        """Say whether gathers may use the row caches. Invalidate the volume before they resume."""
        if (allowed := allowed and not self._is_shared) != self.keeps_rows:
            _put_word(self._queue.runtime.side_queue, self.state, _KEEPS_ROWS, allowed)
            self.keeps_rows = allowed

    def row_cache(self, row_bytes: int, pages: int) -> RowCache | None:
        """Return the cache for rows of this size, if it may have one. A new one gets `pages`."""
        if self.writers or self._is_shared:
            return None
        if row_bytes not in self.row_caches and len(self.row_caches) < _MOST_ROW_CACHES:
            with contextlib.suppress(CapacityError):
                side = self._queue.runtime.side_queue
                made = RowCache(side, row_bytes, self._slots.page_size, pages)
                side.wait()
                self.row_caches[row_bytes] = made
        return self.row_caches.get(row_bytes)

    def counts(self) -> Counts:
        if not self._counted:
            return Counts()
        stripes = np.empty((STRIPES, COUNTER_WORDS), np.int64)
        address = self._counters.address
        self._queue.copy_out(stripes, address)
        return Counts(stripes.sum(axis=0)[:COUNTERS])

    @property
    def has_lost_writes(self) -> bool:
        """Whether an error has stopped a write, in the launches that are done."""
        if not self._errors.count:
            return False
        flag, address = np.empty(1, np.uint64), self._counters.address + _HAS_LOST_WRITES
        self._queue.copy_out(flag, address)
        return bool(flag[0])

    @has_lost_writes.setter
    def has_lost_writes(self, value: bool) -> None:
        flag, address = np.array([value], np.uint64), self._counters.address + _HAS_LOST_WRITES
        self._queue.copy_in(address, flag)
        self._queue.wait()

    def note_lost_writes(self) -> None:
        self.has_lost_writes = True

    @contextlib.contextmanager
    def replacing_all(self, io_lock: AbstractContextManager[object]) -> Iterator[None]:
        """Clear the record of lost writes, for a block that replaces all of the volume's bytes."""
        if not self.has_lost_writes:
            yield
            return
        with io_lock:  # or a flush would succeed before the bytes had been replaced
            try:
                self.has_lost_writes = False
                yield
            except BaseException:
                self.has_lost_writes = True
                raise

    def lost_writes_error(self) -> LostWritesError:
        reason = (
            "writes were lost: an earlier error stopped them before they reached the cache. "
            "Write the whole array again, or close it, open it and repeat them"
        )
        return LostWritesError(errno.EIO, reason, self.volume.files[0].path)

    @property
    def replays_need_verifying(self) -> bool:
        return not self.zero_copy.is_repaired

    def verify_reads(self) -> Exception | None:
        """Return an error if a pinned file has been cut short, until a launch has dealt with it."""
        self.zero_copy.verify()
        return file.truncated_error() if (file := self.zero_copy.cut_file) else None

    def verify_freshness(self) -> Exception | None:
        return self.watch.verify_launches(self._service.last_request_time)

    def repair_for_replays(self) -> None:
        self.drop_clean_pages()  # no launch need come between replays to drop the zeros
        self.zero_copy.is_repaired = bool(self.zero_copy.cut_file)

    def drop_clean_pages(self) -> None:
        """Drop the pages that are neither dirty nor in use. It needs no lock."""
        slots, queue = self._slots, self._queue.runtime.side_queue
        arguments = slots.headers.address, slots.count, self.state.address
        queue.run("arrays/writeback.drop_clean_pages", slots.count, *arguments, holding=self)
        queue.wait()

    def explain(self, fault: Fault) -> Exception:
        signed = fault.signed_first
        if fault.cause is Cause.FILE_FAILED:
            return datafile.failure(signed)
        if fault.cause is Cause.WRITES_LOST:
            return self.lost_writes_error()
        if fault.cause is Cause.READ_ONLY:
            return KernelError(f"a kernel wrote to {self.name}, which is read-only ({fault.where})")
        if fault.cause is Cause.ALL_PINNED:
            return CapacityError(
                f"a kernel needs a page of {self.name}, but all {self._slots.count} pages of the "
                f"cache are pinned; pin fewer at once, or use a larger cache ({fault.where})"
            )
        if fault.cause is Cause.ROW_OUT_OF_RANGE:
            negative, rows = divmod(fault.second, 1 << 63)
            index = signed if negative else fault.first
            return KernelIndexError(
                f"index {index} is out of range for the {rows} rows of {self.name} (axis 0)"
            )
        is_unsigned, bound = divmod(fault.second, 1 << 63)
        index = fault.first if is_unsigned else signed
        if fault.cause is Cause.AXIS_OUT_OF_RANGE:
            length, axis = divmod(bound, MOST_AXES)
            return KernelIndexError(
                f"index {index} is out of range for axis {axis} of {self.name}, "
                f"whose length is {length} ({fault.where})"
            )
        what, things = (
            ("axis", "axes") if fault.cause is Cause.NO_SUCH_AXIS else ("index", "elements")
        )
        return KernelIndexError(
            f"{what} {index} is out of range for {bound} {things} of {self.name} ({fault.where})"
        )

    def _graphs(self, wanted: Callable[[Lease], bool]) -> list[Capture]:
        captures = self._queue.runtime.captures
        return captures.using(lambda lease: self.record in lease.records and wanted(lease))


def _put_word(queue: Queue, state: Memory, place: int, value: int) -> None:
    queue.copy_in(state.address + place, value.to_bytes(8, "little"))
    queue.wait()
