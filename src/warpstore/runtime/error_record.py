"""The host side of containers' error records. The device side is include/warpstore/faults.cuh."""

from __future__ import annotations

import enum
import struct
import weakref
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from warpstore.backends.protocol import Memory
from warpstore.errors import KernelError, KernelInterruptedError
from warpstore.runtime import cast_checks
from warpstore.runtime.memory import as_numpy

if TYPE_CHECKING:
    from warpstore.runtime.caller import Caller
    from warpstore.runtime.queue import Queue

MOST_CALLERS = 4096
SOUND, FAILED, CLOSED = 0, 2, 3  # values of a record's state and of a stop word

_LISTED_CALLERS = 128
_THREAD_BITS = 63  # later threads share them
_RECORD = np.dtype(
    {
        "names": [
            *("callers", "stopped", "cause", "sequence"),
            *("first", "second", "block", "thread", "used_after_close"),
        ],
        "formats": [*[f"{_LISTED_CALLERS}u4"] * 2, "u4", "u4", "u8", "u8", "3u4", "3u4", "u4"],
        "itemsize": 1152,
    }
)
_FLAGS = struct.Struct("<2I2Q8x")  # ws::detail::FaultFlags
_GIVING_UP = 4  # its offset there
_FAULTS = struct.Struct("<4Q")
_RECORDS_PER_SLAB = 512


class Cause(enum.IntEnum):
    ABORTED = 1
    HOST_SILENT = 2
    OUT_OF_RANGE = 3
    FILE_FAILED = 4
    ALL_PINNED = 5
    NO_SUCH_AXIS = 6
    ROW_OUT_OF_RANGE = 7
    READ_ONLY = 8
    NO_SUCH_PARTITION = 9
    LIST_FULL = 10
    NAN_KEY = 11
    STAGING_FULL = 12
    ROW_DAMAGED = 13
    AXIS_OUT_OF_RANGE = 14
    RAISED = 15
    LOSSY_CAST = 16
    WRITES_LOST = 17


class Fault(NamedTuple):
    cause: Cause
    first: int
    second: int
    where: str

    @property
    def signed_first(self) -> int:
        return self.first - (self.first >> 63 << 64)


class Subject(Protocol):
    """What kernels can fail on."""

    def explain(self, fault: Fault) -> Exception: ...


class Report(NamedTuple):
    """What a kernel has left in a record."""

    error: Exception
    sequence: int  # among the device's failures
    stopped: list[int]  # the indices of the callers that it stopped


class _Slot(NamedTuple):
    flags_address: int
    host_address: int
    fields: np.void


class RecordTable:
    """The memory of one device's records. None is freed, since that would wait for every kernel."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.signals = queue.allocate_host(8)
        self._stops = queue.allocate(4 * (MOST_CALLERS + 1), zeroed=True)
        self._slabs: list[tuple[Memory, Memory]] = []
        self.free_slots: list[_Slot] = []
        queue.synchronize()

    def stop_address(self, caller_index: int) -> int:
        return self._stops.address + 4 * (caller_index + 1)

    def take_slot(self) -> _Slot:
        """Return a cleared record. The caller holds the lock of the device's errors."""
        if not self.free_slots:
            flags = self.queue.allocate(_RECORDS_PER_SLAB * _FLAGS.size)
            host = self.queue.allocate_host(_RECORDS_PER_SLAB * _RECORD.itemsize)
            self._slabs.append((flags, host))
            self.free_slots += (
                _Slot(flags.address + n * _FLAGS.size, host.address + n * _RECORD.itemsize, fields)
                for n, fields in enumerate(as_numpy(host, _RECORD))
            )
        slot = self.free_slots.pop()
        for name in ("callers", "cause", "used_after_close"):
            slot.fields[name] = 0
        flags_bytes = _FLAGS.pack(SOUND, 0, self.signals.address, self.stop_address(0))
        self.queue.copy_in(slot.flags_address, flags_bytes)
        self.queue.wait()
        return slot

    def set_word(self, address: int, value: int) -> None:
        self.queue.copy_in(address, value.to_bytes(4, "little"))
        self.queue.wait()


class ErrorRecord:
    """The first failure of any kernel on one container. Get one from ErrorState.new_record.

    Records in one group share the flag that makes waits give up, as a cache's arrays must.
    """

    def __init__(
        self, table: RecordTable, subject: Subject, name: str, leader: ErrorRecord | None
    ) -> None:
        self._table, self._subject, self.name = table, weakref.ref(subject), name
        self._leader = leader  # which keeps the group's flag allocated
        self._slot = slot = table.take_slot()
        weakref.finalize(self, table.free_slots.append, slot).atexit = False
        self.group: int = leader.group if leader else slot.flags_address
        # Those whose launches a failure now would spoil.
        self.callers: list[Caller] = []
        # A bit for each thread that has ever been listed. The owner may supply this word.
        self.threads = memoryview(bytearray(8)).cast("q")
        # Set while the record is sound and has one caller, whose launches then need no check.
        self.only_caller: Caller | None = None
        self.failures = 0  # so far, counting kernels that the CPU device stopped
        self.needs_clearing = self.is_closed = False

    def describe(self, caller: Caller | None = None) -> bytes:
        """Return a ws::detail::Faults, for a caller's view or else for a container's own state."""
        stop = self._table.stop_address(caller.index if caller else 0)
        return _FAULTS.pack(*self._slot[:2], self.group + _GIVING_UP, stop)

    def has_report(self) -> bool:
        return bool(self._slot.fields["cause"] or self._slot.fields["used_after_close"])

    def is_reporting(self) -> bool:
        """Say whether a kernel has begun a report, which the host may not see yet."""
        self._table.queue.copy_out(state := np.empty(1, np.uint32), self._slot.flags_address)
        return state[0] not in (SOUND, CLOSED)

    def list_callers(self, callers: list[Caller]) -> None:
        """Set whom a failure stops. Each keeps its place, since a kernel may be reading them."""
        for each in callers:
            self.threads[0] |= 1 << (each.parent or each).index % _THREAD_BITS
        threads_first = sorted(callers, key=lambda each: each.parent is not None)
        wanted = {each.index for each in threads_first[:_LISTED_CALLERS]}
        listed = self._slot.fields["callers"]
        present = listed.tolist()
        if wanted | {0} != {*present, 0}:
            missing = sorted(wanted.difference(present))
            for place, index in enumerate(present):
                if index not in wanted and (index or missing):
                    listed[place] = missing.pop() if missing else 0
        self.callers = callers

    def read(self) -> Report:
        fields = self._slot.fields.copy()
        if not fields["cause"]:
            what = f"{self.name} had been closed, so it read zeros and wrote nothing"
            if not self.is_closed:
                what = f"one of its containers had been closed, so it did not write {self.name}"
            return Report(KernelError(f"a CUDA graph was replayed after {what}"), 0, [])
        stopped = [index for index in fields["stopped"].tolist() if index]
        return Report(self._explain(fields), int(fields["sequence"]), stopped)

    def clear(self) -> None:
        """Make the container usable again. Its group's launches must have ended."""
        self._slot.fields["cause"] = self._slot.fields["used_after_close"] = 0
        self._table.set_word(self.group + _GIVING_UP, 0)
        self._table.set_word(self._slot.flags_address, CLOSED if self.is_closed else SOUND)
        self.needs_clearing = False

    def finish_report(self) -> None:
        """Complete a report whose kernel was stopped, so that no other waits for it."""
        self._table.set_word(self._slot.flags_address, CLOSED if self.is_closed else FAILED)

    def close(self) -> None:
        """Make every later access by a graph's replay fail."""
        self.is_closed = True
        self._table.set_word(self._slot.flags_address, CLOSED)

    def _explain(self, fields: np.void) -> Exception:
        where = (
            f"block {tuple(fields['block'].tolist())}, thread {tuple(fields['thread'].tolist())}"
        )
        fault = Fault(Cause(fields["cause"]), int(fields["first"]), int(fields["second"]), where)
        if fault.cause is Cause.ABORTED:
            return KernelInterruptedError(
                "a kernel was interrupted, and its results are incomplete"
            )
        if fault.cause is Cause.HOST_SILENT:
            return KernelError(f"a kernel gave up on the service threads, which stalled ({where})")
        if fault.cause is Cause.LOSSY_CAST:
            return cast_checks.explain(fault.first, fault.second, where)
        if (subject := self._subject()) is None:
            return KernelError(f"a kernel failed with {fault.cause.name} on {self.name} ({where})")
        return subject.explain(fault)
