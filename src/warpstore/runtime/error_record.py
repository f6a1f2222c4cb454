"""The host side of the error record. The device side is include/warpstore/faults.cuh."""

import enum
import itertools
import struct
import weakref
from typing import NamedTuple, Protocol

import numpy as np

from warpstore.backends.protocol import DEFAULT_STREAM, Backend, Stream
from warpstore.errors import KernelError, KernelInterruptedError
from warpstore.runtime import cast_checks
from warpstore.runtime.memory import as_numpy

_RECORD = np.dtype(
    {
        "names": ["abort", "cause", "subject", "first", "second", "block", "thread"],
        "formats": ["u4", "u4", "u4", "u8", "u8", "3u4", "3u4"],
        "offsets": [0, 64, 68, 72, 80, 88, 100],
        "itemsize": 128,
    }
)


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
    """A container that kernels can fail on."""

    def explain(self, fault: Fault) -> Exception: ...


class ErrorRecord:
    """The first failure of any kernel on one device, and the flag that makes waits give up."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._flags = backend.allocate(8, DEFAULT_STREAM, zeroed=True)
        self._host = backend.allocate_host(_RECORD.itemsize)
        self._fields = as_numpy(self._host, _RECORD)[0]
        self._subjects = weakref.WeakValueDictionary[int, Subject]()
        self._numbers = itertools.count(1)
        self.times_taken = 0
        self._settle()

    @property
    def flags_address(self) -> int:
        return self._flags.address

    @property
    def abort_address(self) -> int:
        return self._host.address

    def enrol(self, subject: Subject) -> bytes:
        """A ws::detail::Faults, by which kernels name `subject` in the record."""
        number = next(self._numbers)
        self._subjects[number] = subject
        return struct.pack("<3Q", self._flags.address, self._host.address, number)

    def abort(self) -> None:
        self._fields["abort"] = 1

    def is_set(self) -> bool:
        return bool(self._fields["cause"] or self._fields["abort"])

    def has_cause(self) -> bool:
        return bool(self._fields["cause"])

    def is_taken(self) -> bool:
        """On the device, which kernels go by."""
        return bool(self._read_flag(self._backend.side_stream()))

    def take(self) -> Exception | None:
        """Clear the record and give its error. No kernel that holds a view may be running."""
        fields = self._fields.copy()
        self.times_taken += 1
        self._backend.clear(self._flags.address, self._flags.nbytes, DEFAULT_STREAM)
        self._settle()
        self._fields["cause"] = self._fields["abort"] = 0
        return self._explain(fields)

    def peek(self) -> Exception | None:
        """Return the record's error, and leave it for a call to raise."""
        return self._explain(self._fields.copy())

    def _explain(self, fields: np.void) -> Exception | None:
        if not fields["cause"]:
            return None
        where = (
            f"block {tuple(fields['block'].tolist())}, thread {tuple(fields['thread'].tolist())}"
        )
        fault = Fault(Cause(fields["cause"]), int(fields["first"]), int(fields["second"]), where)
        subject = self._subjects.get(int(fields["subject"]))
        if fault.cause is Cause.ABORTED:
            return KernelInterruptedError(
                "a kernel was interrupted, and its results are incomplete"
            )
        if fault.cause is Cause.HOST_SILENT:
            return KernelError(f"a kernel gave up on the service threads, which stalled ({where})")
        if fault.cause is Cause.LOSSY_CAST:
            return cast_checks.explain(fault.first, fault.second, where)
        if subject is None:
            return KernelError(f"a kernel failed with {fault.cause.name} ({where})")
        return subject.explain(fault)

    def _settle(self) -> None:
        """Wait for the flags to be zero, since the next kernel may be on any stream."""
        self._read_flag(DEFAULT_STREAM)

    def _read_flag(self, stream: Stream) -> int:
        seen = np.empty(1, np.uint32)
        self._backend.download(seen.ctypes.data, self._flags.address, 4, stream)
        return int(seen[0])
