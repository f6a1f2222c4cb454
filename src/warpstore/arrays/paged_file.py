"""One volume's part of a cache. The device side is include/warpstore/pages.cuh."""

import contextlib
import ctypes
import enum
import errno
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from warpstore.arrays.slots import Slots
from warpstore.arrays.stats import COUNTER_WORDS, COUNTERS, STRIPES, Tally
from warpstore.backends.protocol import DEFAULT_STREAM, Memory
from warpstore.errors import CapacityError, KernelError, KernelIndexError, LostWritesError
from warpstore.io import datafile
from warpstore.io.read_mode import Chooser
from warpstore.io.volume import Segment, Volume
from warpstore.io.watch import FileWatch
from warpstore.runtime.error_record import Cause, Fault
from warpstore.runtime.resource import Verifier
from warpstore.runtime.runtime import Runtime
from warpstore.runtime.shapes import MOST_AXES
from warpstore.service.service import Service

PIN_PATIENCE_SECONDS = 3.0

_ENTRY_BYTES = 4
_PAGES = struct.Struct("<6Q2IQ")  # ws::detail::Pages
_STATE_BYTES = 256  # room for a ws::detail::ArrayState
_HAS_LOST_WRITES = 8 * COUNTERS  # its place in ws::detail::Counters


class Holds(enum.Enum):
    """What the cache may have of a volume."""

    NOTHING = enum.auto()
    CLEAN_PAGES = enum.auto()
    DIRTY_PAGES = enum.auto()
    STALE_PAGES = enum.auto()  # the same bytes have been written through another volume


class PagedFile(Verifier):
    _table: Memory

    def __init__(
        self,
        runtime: Runtime,
        service: Service,
        slots: Slots,
        segments: Sequence[Segment],
        watch: FileWatch,
        *,
        direct: bool,
    ) -> None:
        self._runtime, self._backend = runtime, runtime.backend
        self._service = service
        self._slots = slots
        self.watch = watch
        self.holds = Holds.NOTHING
        self.overlaps: set[PagedFile] = set()
        self.readers = self.writers = 0  # the handles of each kind
        self._counted = False
        self._counters = self._backend.allocate(
            STRIPES * COUNTER_WORDS * 8, DEFAULT_STREAM, zeroed=True
        )
        self.state = self._backend.allocate(_STATE_BYTES, DEFAULT_STREAM, zeroed=False)
        self._faults = runtime.record.enrol(self)
        self.volume = Volume(segments)
        try:
            self.chooser = Chooser(self.volume.files, self.volume.nbytes, direct=direct)
            self.clear_table()
        except BaseException:
            self.volume.close()
            raise

    @property
    def name(self) -> str:
        first, *others = self.volume.files
        return repr(first.path) + (f" and {len(others)} more" if others else "")

    def view(self, *, writable: bool = False, shape_address: int = 0) -> bytes:
        """A ws::Array."""
        slots = self._slots
        memories = (self.state, self._table, slots.headers, slots.data, self._counters)
        sizes = self.volume.nbytes, slots.page_size.bit_length() - 1
        return _PAGES.pack(*(each.address for each in memories), *sizes, writable, shape_address)

    def begin_use(self, *, writes: bool) -> None:
        self._counted = True
        if self.holds is not Holds.DIRTY_PAGES:
            self.holds = Holds.DIRTY_PAGES if writes else Holds.CLEAN_PAGES

    def clear_table(self, *, is_lent: bool = False) -> None:
        """Clearing makes the CPU device touch all of it, so it is new if nothing points at it."""
        slots, backend = self._slots, self._backend
        if is_lent or self.holds is Holds.DIRTY_PAGES:
            return backend.clear(self._table.address, self._table.nbytes, DEFAULT_STREAM)
        pages = -(-self.volume.nbytes // slots.page_size)
        self._table = backend.allocate(pages * _ENTRY_BYTES, DEFAULT_STREAM, zeroed=True)
        patience = int(PIN_PATIENCE_SECONDS * 1e9)
        rest = struct.pack("<2Q2I", slots.clock.address, patience, slots.count, self.volume.number)
        state = ctypes.create_string_buffer(
            self.view() + self._faults + self._service.describe() + rest, _STATE_BYTES
        )
        backend.upload(self.state.address, ctypes.addressof(state), _STATE_BYTES, DEFAULT_STREAM)

    def tally(self) -> Tally:
        if not self._counted:
            return Tally()
        stripes = np.empty((STRIPES, COUNTER_WORDS), np.int64)
        address = self._counters.address
        self._backend.download(stripes.ctypes.data, address, stripes.nbytes, DEFAULT_STREAM)
        return Tally(stripes.sum(axis=0)[:COUNTERS])

    @property
    def has_lost_writes(self) -> bool:
        """Whether an error has stopped a write, in the launches that are done."""
        if not self._runtime.record.times_taken:
            return False
        flag, address = np.empty(1, np.uint64), self._counters.address + _HAS_LOST_WRITES
        self._backend.download(flag.ctypes.data, address, flag.nbytes, self._backend.side_stream())
        return bool(flag[0])

    @has_lost_writes.setter
    def has_lost_writes(self, value: bool) -> None:
        flag, address = np.array([value], np.uint64), self._counters.address + _HAS_LOST_WRITES
        self._backend.upload(address, flag.ctypes.data, flag.nbytes, self._backend.side_stream())
        self._runtime.drain(self._backend.side_stream())

    @contextlib.contextmanager
    def replacing_all(self) -> Iterator[None]:
        """Forget any lost writes, for a block that replaces all of the volume's bytes."""
        if not self.has_lost_writes:
            yield
            return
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

    def verify(self) -> Exception | None:
        return self.watch.verify_launches(self._service.last_request_time)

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
                f"index {index} is out of range for the {rows} rows of {self.name}"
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
