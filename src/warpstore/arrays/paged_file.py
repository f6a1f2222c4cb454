"""One open file's part of a cache. The device side is include/warpstore/paging.cuh."""

import ctypes
import struct

import numpy as np

from warpstore.arrays.npy import Layout
from warpstore.arrays.slots import Slots
from warpstore.arrays.stats import COUNTERS, STRIPES, Counts, no_counts
from warpstore.devices.backend import DEFAULT_STREAM
from warpstore.devices.faults import Cause, Fault
from warpstore.devices.runtime import Runtime
from warpstore.devices.shapes import MOST_AXES
from warpstore.errors import CapacityError, KernelIndexError
from warpstore.files.datafile import DataFile
from warpstore.service.service import Service

PIN_PATIENCE_SECONDS = 3.0

_ENTRY_BYTES = 4
_PAGES = struct.Struct("<6QI4x")  # ws::detail::Pages
_STATE_BYTES = 1024  # room for a ws::detail::ArrayState


class PagedFile:
    def __init__(
        self, runtime: Runtime, service: Service, slots: Slots, file: DataFile, layout: Layout
    ) -> None:
        self._backend = runtime.backend
        self._service = service
        self._slots = slots
        self.file = file
        self.layout = layout
        self.counts_at_reset = no_counts()
        self.counters = self._backend.allocate(STRIPES * COUNTERS * 8, DEFAULT_STREAM, zeroed=True)
        self._state = self._backend.allocate(_STATE_BYTES, DEFAULT_STREAM, zeroed=False)
        self._faults = struct.pack("<3Q", *runtime.record.addresses, runtime.record.enrol(self))
        self._number = file.expose(layout.offset, layout.nbytes)
        self.start_empty()

    def start_empty(self) -> None:
        """A new table, since clearing a large one would make the CPU device touch all of it."""
        slots, layout = self._slots, self.layout
        pages = -(-layout.nbytes // slots.page_size)
        self._table = self._backend.allocate(pages * _ENTRY_BYTES, DEFAULT_STREAM, zeroed=True)
        memories = (self._state, self._table, slots.headers, slots.data, self.counters)
        page_shift = slots.page_size.bit_length() - 1
        self.view = _PAGES.pack(*(each.address for each in memories), layout.nbytes, page_shift)
        rest = struct.pack(
            f"<2Q2IQ{MOST_AXES}Q",
            slots.clock.address,
            int(PIN_PATIENCE_SECONDS * 1e9),
            slots.count,
            self._number,
            len(layout.shape),
            *layout.shape,
            *[0] * (MOST_AXES - len(layout.shape)),
        )
        state = ctypes.create_string_buffer(
            self.view + self._faults + self._service.describe() + rest, _STATE_BYTES
        )
        address = self._state.address
        self._backend.upload(address, ctypes.addressof(state), _STATE_BYTES, DEFAULT_STREAM)

    def counts(self) -> Counts:
        stripes = np.empty((STRIPES, COUNTERS), np.uint64)
        address = self.counters.address
        self._backend.download(stripes.ctypes.data, address, stripes.nbytes, DEFAULT_STREAM)
        return np.asarray(stripes.sum(axis=0), np.uint64)

    def explain(self, fault: Fault) -> Exception:
        path, layout = self.file.path, self.layout
        signed = fault.first - (fault.first >> 63 << 64)
        if fault.cause is Cause.READ_FAILED:
            status = ctypes.c_int32(fault.second).value
            return self.file.failure(status, layout.offset + fault.first)
        if fault.cause is Cause.ALL_PINNED:
            return CapacityError(
                f"a kernel needs a page of {path!r}, but all {self._slots.count} pages of the "
                f"cache are pinned; pin fewer at once, or use a larger cache ({fault.where})"
            )
        if fault.cause is Cause.ROW_OUT_OF_RANGE:
            index = signed if fault.second else fault.first
            return KernelIndexError(
                f"index {index} is out of range for the {layout.shape[0]} rows of {path!r}"
            )
        what, things = (
            ("axis", "axes") if fault.cause is Cause.NO_SUCH_AXIS else ("index", "elements")
        )
        return KernelIndexError(
            f"{what} {signed} is out of range for {fault.second} {things} of {path!r} "
            f"({fault.where})"
        )
