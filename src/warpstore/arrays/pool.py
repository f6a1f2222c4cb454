"""What a cache owns, apart from the handles that users hold, so that it can outlive them."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from warpstore.arrays.formats import find_layout
from warpstore.arrays.paged_file import PagedFile
from warpstore.arrays.slots import Slots
from warpstore.arrays.stats import Counts, no_counts
from warpstore.devices.backend import DEFAULT_STREAM, Poller
from warpstore.devices.device import Device
from warpstore.files.datafile import DataFile
from warpstore.service.service import service_for

_FORGET = Path(__file__).with_name("forget.cu")
_BLOCK_THREADS = 256


class Pool:
    """Every method is called with the runtime's lock held."""

    def __init__(self, device: Device, slot_count: int, page_size: int) -> None:
        self.device = device
        self.runtime = device._runtime
        self.files: set[PagedFile] = set()
        # Files whose Array was collected. Closing launches a kernel, which a collector must not.
        self.orphans: list[weakref.ref[PagedFile]] = []
        self.traffic = 0  # bytes of small rows gathered: the clock by which pages cool
        self.counts_at_reset = no_counts()
        self._closed_counts = no_counts()
        self._slots: Slots | None = Slots(self.runtime.backend, slot_count, page_size)
        self._service = service_for(self.runtime)
        self._service.add_user(self)

    @property
    def slots(self) -> Slots:
        return self._check_open()

    def _check_open(self) -> Slots:
        if self._slots is None:
            raise ValueError("the cache is closed")
        return self._slots

    def open(self, path: str | os.PathLike[str], dtype: Any, offset: int, shape: Any) -> PagedFile:
        slots = self.slots
        while self.orphans:
            self.close_file(self.orphans.pop()())
        file = DataFile(path)
        try:
            layout = find_layout(file, dtype, offset, shape)
            paged = PagedFile(self.runtime, self._service, slots, file, layout)
            self.runtime.drain(DEFAULT_STREAM)
        except BaseException:
            file.close()
            raise
        self.files.add(paged)
        return paged

    def close_file(self, paged: PagedFile | None) -> None:
        """A kernel on any of the cache's arrays may evict this one's pages, so it waits for all."""
        if paged is None or paged not in self.files:
            return
        self.runtime.wait_for_leases(self)
        try:
            self.runtime.check()
        finally:
            self._forget(paged)
            self._closed_counts += paged.counts()
            self.files.remove(paged)
            if self._service.settle():
                paged.file.close()

    def _forget(self, paged: PagedFile) -> None:
        """Drop a file's pages. No kernel may be using the cache."""
        count = self.slots.count
        self.device._own_kernel(_FORGET, "forget").launch(
            -(-count // _BLOCK_THREADS),
            _BLOCK_THREADS,
            self.slots.headers.address,
            count,
            paged.counters.address,
            stream=DEFAULT_STREAM,
        )
        self.runtime.drain(DEFAULT_STREAM)

    def counts(self, *, reset: bool) -> Counts:
        """Of every file, ever. A reset is of the open files' own counts."""
        self._check_open()
        total = self._closed_counts.copy()
        for paged in self.files:
            total += (counts := paged.counts())
            if reset:
                paged.counts_at_reset = counts
        return total

    def release(self) -> None:
        """No kernel may be using the cache."""
        try:
            files, self.files, self._slots = self.files, set(), None
            self.orphans.clear()
            if self._service.settle():
                for paged in files:
                    paged.file.close()
        finally:
            self._service.remove_user(self)

    def begin_launch(self) -> Sequence[Poller]:
        return self._service.begin_launch()

    def recover(self) -> None:
        self._service.recover()
        self.slots.empty()
        for paged in self.files:
            paged.start_empty()
