"""Pinning a volume's pages in the OS cache, a piece at a time, for a device to read.

The driver holds up every thread's launches while it pins, so pieces are small and a pause follows
each. No caller waits for the thread that pins: a collection on it may run a finaliser that needs
the caller's lock.

No canary shows a cut within a file's last page, so kernels read a copy of that page. A file that is
being written has no copy, which would miss the writes.
"""

import contextlib
import mmap
import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from warpstore.backends.protocol import Memory
from warpstore.errors import Error
from warpstore.io import file_table, read_mode
from warpstore.io.datafile import DataFile, Identity
from warpstore.io.mapping import Mapping
from warpstore.io.volume import Segment
from warpstore.limits import room_to_pin
from warpstore.runtime.queue import Queue

PIECE_BYTES = 64 << 20  # about 2 ms in the driver
_PAUSE_SHARE = 0.5  # of a piece's time
_LEAST_CACHED_SHARE = 0.99  # pinning reads the rest from the disk
_ENTRY_BYTES = 8
_MOST_MAPPINGS = 4096  # in a process, each with two canaries. Linux allows 65,530 by default

_Range = tuple[Identity, int, int]  # a file, and where a piece starts in it and its size

_mappings = weakref.WeakSet[Mapping]()
_waiting = deque["Pinning"]()
_worker = threading.Lock()  # held for the thread that works through `_waiting`


class _Total:
    """The bytes that this process has pinned, counting equal ranges once."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._users = Counter[_Range]()
        self._changes = deque[tuple[_Range, int]]()
        self._lock = threading.Lock()

    def count(self, pinned: _Range, change: int) -> None:
        """Add or remove a user of a range. A finaliser may call it, so it never waits."""
        self._changes.append((pinned, change))
        while self._changes and self._lock.acquire(blocking=False):
            try:
                while self._changes:
                    pinned, change = self._changes.popleft()
                    before = self._users.pop(pinned, 0)
                    if after := before + change:
                        self._users[pinned] = after
                    self.nbytes += pinned[2] * (bool(after) - bool(before))
            finally:
                self._lock.release()


_total = _Total()


class Part(NamedTuple):
    """A segment in one file, and where it starts in its volume."""

    segment: Segment
    begin: int

    @property
    def file(self) -> DataFile:
        return self.segment.files[0]


class _MappedPart:
    def __init__(self, part: Part) -> None:
        segment = part.segment
        self.file, self.can_ask = part.file, read_mode.may_ask_mincore(part.file)
        self.skip = segment.start % mmap.PAGESIZE
        self.start, self.end = segment.start - self.skip, self.skip + segment.nbytes
        self.nbytes = self.end + -self.end % mmap.PAGESIZE
        self.has_last_page = self.start + self.nbytes >= self.file.size
        self.copies_last_page, self.copied = self.should_copy_last_page, b""
        self.mapping = Mapping(self.file, self.start, self.nbytes)
        _mappings.add(self.mapping)
        self.shift = part.begin - self.skip  # from a place in the mapping to one in the volume
        self.pins: dict[int, tuple[Memory, _Range]] = {}  # by their places in the mapping

    @property
    def should_copy_last_page(self) -> bool:
        return self.has_last_page and not self.file.writers

    def copy_last_page(self) -> None:
        first, data = self.nbytes - mmap.PAGESIZE, self.read_last_page()
        # A read that races a cut can get zeros, so it is made twice.
        if len(data) < self.end - first or self.read_last_page() != data:
            raise self.file.truncated_error()
        self.mapping.replace_page(first, data)
        self.copied = data

    def read_last_page(self) -> bytes:
        # After a close this may read another file, but by then no kernel has the table.
        first = self.nbytes - mmap.PAGESIZE
        return self.file.read(self.start + first, self.end - first)

    def is_cached(self, first: int, end: int) -> bool:
        if self.can_ask:
            return self.mapping.cached_share(first, end) >= _LEAST_CACHED_SHARE
        return self.file.get(file_table.READ_MODE) == file_table.MAPPED


class Pinning:
    """The pinned pieces of a volume, and their table on the device. Dropping it unpins them."""

    def __init__(self, queue: Queue, parts: Sequence[Part], nbytes: int, region_shift: int) -> None:
        self._queue, self._volume_bytes, self._region_bytes = queue, nbytes, 1 << region_shift
        self._parts = [_MappedPart(each) for each in parts]
        regions = -(-nbytes // self._region_bytes)
        self.table = queue.allocate(regions * _ENTRY_BYTES, zeroed=True)
        self.nbytes = 0  # of the volume, that the table has
        self.is_busy = self.is_cancelled = False
        self.is_finished = False  # there is nothing more to try
        weakref.finalize(self, _forget, [part.pins for part in self._parts]).atexit = False

    @property
    def is_whole(self) -> bool:
        return self.nbytes == self._volume_bytes

    @property
    def suits_writers(self) -> bool:
        """Whether it still copies the last pages of just those files that have no writer."""
        return all(each.copies_last_page == each.should_copy_last_page for each in self._parts)

    @property
    def mappings(self) -> dict[Mapping, DataFile]:
        return {each.mapping: each.file for each in self._parts}

    def has_stale_copy(self) -> bool:
        """Return whether a file's last page now differs from its copy, or cannot be read."""
        with contextlib.suppress(OSError):
            return any(each.copied and each.copied != each.read_last_page() for each in self._parts)
        return True

    def free_piece(self) -> bool:
        """Unpin one piece, and return whether there was any. No kernel may have the table."""
        for part in self._parts:
            with contextlib.suppress(KeyError):
                _total.count(part.pins.popitem()[1][1], -1)
                return True
        return False

    def extend(self, *, in_background: bool) -> None:
        """Pin the pieces that are in the OS cache by now, while there is room."""
        if self.is_busy or self.is_finished:
            return
        if not in_background:
            return self._pin_all(0)
        self.is_busy = True
        _waiting.append(self)
        if _worker.acquire(blocking=False):
            try:
                threading.Thread(target=_work, name="warpstore-pinning", daemon=True).start()
            except BaseException as error:
                _worker.release()
                if not isinstance(error, RuntimeError):  # as while Python is exiting
                    raise

    def cancel(self) -> None:
        """Have no more pieces pinned. If it stays busy, that is for at most one."""
        self.is_cancelled = True
        try:
            _waiting.remove(self)
        except ValueError:
            return
        self.is_busy = False

    def run(self) -> None:
        self._pin_all(_PAUSE_SHARE)

    def _pin_all(self, pause_share: float) -> None:
        is_complete = True
        for part in self._parts:
            for first in range(0, part.nbytes, PIECE_BYTES):
                end, start = min(first + PIECE_BYTES, part.nbytes), time.monotonic()
                if self.is_cancelled:
                    return
                if first in part.pins:
                    continue
                if not part.is_cached(first, end):
                    is_complete = False
                    continue
                if room_to_pin(pinned_bytes()) < end - first:
                    return
                try:
                    self._pin(part, first, end)
                except (Error, OSError):  # such as a file system whose pages cannot be pinned
                    self.is_finished = True
                    return
                time.sleep(pause_share * (time.monotonic() - start))
        self.is_finished = is_complete

    def _pin(self, part: _MappedPart, first: int, end: int) -> None:
        mapping, size = part.mapping, self._region_bytes
        mapping.watch_for_cuts()
        if end == part.nbytes and part.copies_last_page:
            part.copy_last_page()
        mapping.populate(first, end)  # outside the driver's lock
        memory = self._queue.pin(mapping.address + first, end - first, mapping, writable=False)
        pinned = part.file.identity, part.start + first, end - first
        _total.count(pinned, 1)
        part.pins[first] = memory, pinned
        low, high = first, end
        while low - PIECE_BYTES in part.pins:
            low -= PIECE_BYTES
        while high in part.pins:
            high += PIECE_BYTES
        # The regions that overlap this piece, and lie within the pinned run that it is part of.
        low, high = max(low, part.skip) + part.shift, min(high, part.end) + part.shift
        stop = -(-high // size) if high == self._volume_bytes else high // size
        regions = range(
            max(-(-low // size), (first + part.shift) // size),
            min(stop, -(-(end + part.shift) // size)),
        )
        entries = np.full(len(regions), (mapping.address - part.shift) % 2**64, np.uint64)
        self._queue.copy_in(self.table.address + regions.start * _ENTRY_BYTES, entries)
        if regions:
            self.nbytes += min(regions.stop * size, self._volume_bytes) - regions.start * size


def pinned_bytes() -> int:
    """Return how much of the OS cache this process has pinned."""
    return _total.nbytes


def room_for_mappings() -> int:
    return max(_MOST_MAPPINGS - len(_mappings), 0)


def _forget(pins: Sequence[dict[int, tuple[Memory, _Range]]]) -> None:
    for of_part in pins:
        while of_part:
            _total.count(of_part.popitem()[1][1], -1)


def _work() -> None:
    while True:
        try:
            while _waiting:
                _run_next()
        finally:
            _worker.release()
        if not (_waiting and _worker.acquire(blocking=False)):
            return


def _run_next() -> None:
    try:
        pinning = _waiting.popleft()
    except IndexError:  # it has been cancelled
        return
    try:
        pinning.run()
    finally:
        pinning.is_busy = False


def _reset_in_child() -> None:
    global _worker
    _worker = threading.Lock()
    _waiting.clear()


os.register_at_fork(after_in_child=_reset_in_child)
