"""When kernels read a volume straight from the OS cache. The device side is zero_copy.cuh.

Pinned pages stay with the device when Linux drops them from the file. So any change by someone else
ends the pinning, and it starts anew once the files have been quiet.

Cutting a file short zeroes the rest of its last folio, and a kernel cannot tell that from data. So
the host checks the size before a launch, to keep the kernel away, and after it, to raise an error.
In between, a TruncationGuard keeps kernels from committing what they have read.
"""

import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from warpstore import scratch
from warpstore.arrays.pinning import Part, Pinning, pinned_bytes, room_for_mappings
from warpstore.errors import CapacityError
from warpstore.io import file_table
from warpstore.io.datafile import DataFile
from warpstore.io.truncation import LaunchCounts, TruncationGuard
from warpstore.io.volume import Volume
from warpstore.limits import memory_bytes, must_unpin, room_to_pin
from warpstore.runtime.queue import Queue

LEAST_BYTES = 2 << 20  # a smaller file is read about as soon as it could be pinned
_MOST_FILES = 1024  # of a volume, since each has its size checked after every launch
_MOST_CHECKED_FIRST = 8
_LEAST_REGION_SHIFT, _REGION_SHIFT, _TABLE_SHIFT = 16, 21, 16
_ALIGNMENT = 4  # narrower loads would waste most of the bus
QUIET_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 30.0
_COMPARE_SECONDS = 0.5  # between comparisons of the last pages with their copies
_STOP_SECONDS = 0.2  # for the piece that is being pinned
_PRESSED_SECONDS = 1.0  # for the work on the device, when the host is short of memory
# Where our own writes are sure to go into the pinned pages. Others may drop a file's pages unasked,
# as to revalidate or deduplicate it.
_COHERENT_FILE_SYSTEMS = frozenset({"ext2", "ext3", "ext4", "tmpfs"})


class _Guarded(NamedTuple):
    guard: TruncationGuard
    files: dict[DataFile, int]  # with their times when the pinning started


class ZeroCopy:
    """One volume's pinning. Callers hold the cache's lock, except for `verify`.

    `publish` puts a table's address, or zero, where kernels find it.
    """

    def __init__(
        self,
        queue: Queue,
        volume: Volume,
        page_size: int,
        publish: Callable[[int], None],
        *,
        is_allowed: bool,
    ) -> None:
        self._queue, self._volume, self._publish = queue, volume, publish
        self._parts = list(itertools.islice(_parts(volume), _MOST_FILES if is_allowed else 0))
        self.span = sum(each.segment.nbytes for each in self._parts)  # the most that it can pin
        # A region that crosses from one file to the next goes through the service.
        least = _REGION_SHIFT if len(volume.segments) == 1 else _LEAST_REGION_SHIFT
        self.region_shift = max(
            least, page_size.bit_length() - 1, volume.nbytes.bit_length() - _TABLE_SHIFT
        )
        self._pinning: Pinning | None = None
        self._latest: Callable[[], Pinning | None] = lambda: None
        self.counts = LaunchCounts()
        # It outlasts the pinning, whose pages the launches in flight may still be reading.
        self._guarded: _Guarded | None = None
        self._is_coherent: dict[DataFile, bool] = {}
        self._next_try = self._compared_at = 0.0
        self._retry_seconds = QUIET_SECONDS
        # One that kernels may have read since it was cut, so that no cached page can be trusted.
        self.cut_file: DataFile | None = None
        self.is_repaired = False  # whether graphs have been told of that, and its pages dropped

    @property
    def table_address(self) -> int:
        return pinning.table.address if (pinning := self._pinning) else 0

    @property
    def nbytes(self) -> int:
        """The bytes that kernels can read by themselves."""
        return pinning.nbytes if (pinning := self._pinning) else 0

    @property
    def is_whole(self) -> bool:
        return bool((pinning := self._pinning) and pinning.is_whole)

    @property
    def is_busy(self) -> bool:
        """Whether the latest pinning is still at work, even if it has been stopped."""
        return bool((pinning := self._latest()) and pinning.is_busy)

    def refresh(self) -> None:
        """Start or extend the pinning if it is time to, or end it if it is no longer safe."""
        if not self._parts:
            return
        self.stop_if_unsafe()
        now, runtime = time.monotonic(), self._queue.runtime
        if self.nbytes and must_unpin(pinned_bytes()):
            self.stop()
            runtime.free_retired(_PRESSED_SECONDS)
        if now < self._next_try or ((pinning := self._pinning) and pinning.is_finished):
            return
        self._next_try = now + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        runtime.free_retired()
        if pinning := pinning or self._start():
            pinning.extend(in_background=not runtime.backend.is_emulated)

    def stop_if_unsafe(self) -> None:
        """Stop if a file has got or lost a writer, or may no longer be pinned."""
        if not ((pinning := self._pinning) and (guarded := self._guarded)):
            return
        is_safe = pinning.suits_writers and all(map(self._may_pin, guarded.files))
        if pinning.is_cancelled or not is_safe:
            self.stop()

    def is_intact(self) -> bool:
        """Return whether no pinned file is cut short. It is quick, and leaves out a long list."""
        if (guarded := self._guarded) and len(guarded.files) <= _MOST_CHECKED_FIRST:
            for file in guarded.files:
                if os.lseek(file.descriptor, 0, os.SEEK_END) < file.size:
                    return False
        return True

    def has_stale_copy(self) -> bool:
        """Return whether a last page has changed, which the file's times need not show."""
        now, pinning = time.monotonic(), self._pinning
        if not pinning or now < self._compared_at + _COMPARE_SECONDS:
            return False
        if not (is_stale := pinning.has_stale_copy()):
            self._compared_at = now
        return is_stale

    def verify(self) -> None:
        """Stop if someone else has changed a file, and set `cut_file` if it has become shorter."""
        if not (guarded := self._guarded) or self.cut_file:
            return
        is_unpinned, was_cut = self._latest() is None, guarded.guard.cut_files()
        for file, modified in guarded.files.items():
            with contextlib.suppress(OSError):  # another thread has closed the array
                status = os.fstat(file.descriptor)
                is_cut = status.st_size < file.size or file in was_cut
                is_known = status.st_mtime_ns in (modified, file.modified)
                is_written = not (file.writers or is_known)
                if self._guarded is not guarded:
                    return
                if is_cut:
                    self.cut_file = file
                    return self.stop()
                if is_written and self._pinning:
                    self.stop()
        if is_unpinned:
            self._drop(guarded)

    def end_guard(self) -> None:
        """After `stop`, forget the files and any cut. Every launch on them has been verified."""
        if guarded := self._guarded:
            self._drop(guarded)
        self.cut_file, self.is_repaired = None, False

    def stop(self) -> None:
        """Have later launches use the service. The pages are unpinned once the device is idle."""
        self._next_try, self._retry_seconds = time.monotonic() + QUIET_SECONDS, QUIET_SECONDS
        if not (pinning := self._pinning):
            return
        pinning.cancel()
        self._publish(0)
        self._queue.runtime.retire(pinning)
        self._pinning = None
        guarded = self._guarded
        for file in guarded.files if guarded else ():
            file.pinners.discard(self.stop)

    def release(self) -> None:
        """After `stop`, unpin now if the device is idle. It takes no lock."""
        self.end_guard()  # its files are about to be closed
        deadline = time.monotonic() + _STOP_SECONDS
        while self.is_busy and time.monotonic() < deadline:
            time.sleep(1e-3)
        self._queue.runtime.free_retired()

    def _drop(self, guarded: _Guarded) -> None:
        guarded.guard.close()
        if self._guarded is guarded:
            self._guarded = None

    def _start(self) -> Pinning | None:
        # The last pinning has yet to be freed, or its last launches to be verified.
        is_retiring = self._latest() is not None or self._guarded
        if is_retiring or room_to_pin(pinned_bytes()) <= 0:
            return None
        parts, files, memory = [], {}, memory_bytes()
        for part in self._parts[: room_for_mappings()]:
            file = part.file
            with file.mode_lock, contextlib.suppress(OSError):
                status = os.fstat(file.descriptor)
                if (
                    part.segment.nbytes <= memory
                    and status.st_size >= file.size
                    and self._may_pin(file)
                ):
                    file.pinners.add(self.stop)
                    parts.append(part)
                    files[file] = status.st_mtime_ns
        try:
            if parts:
                pinning = Pinning(self._queue, parts, self._volume.nbytes, self.region_shift)
                self._latest = weakref.ref(pinning)
                guarded = _Guarded(TruncationGuard(pinning.mappings, self.counts), files)
                self._guarded, self._pinning = guarded, pinning
                self._publish(pinning.table.address)
        except (OSError, CapacityError):  # such as no descriptor to spare
            for file in files:
                file.pinners.discard(self.stop)
        return self._pinning

    def _may_pin(self, file: DataFile) -> bool:
        if file.get(file_table.READ_MODE) == file_table.DIRECT or file.get(file_table.SYNC_ERROR):
            return False
        if not file.writers:
            return not file.has_other_writer
        if file not in self._is_coherent:
            kind = scratch.file_system(Path(f"/proc/self/fd/{file.descriptor}"))
            self._is_coherent[file] = kind in _COHERENT_FILE_SYSTEMS
        # A direct write, which may still be under way, drops its pages from the OS cache.
        return self._is_coherent[file] and file.get(file_table.DIRECT_DESCRIPTOR) < 0


def _parts(volume: Volume) -> Iterator[Part]:
    """Yield the segments that could be pinned. Stripes and replicas are left to the service."""
    begin = 0
    for segment in volume.segments:
        is_aligned = (segment.start - begin) % _ALIGNMENT == 0
        if len(segment.files) == 1 and segment.nbytes >= LEAST_BYTES and is_aligned:
            yield Part(segment, begin)
        begin += segment.nbytes
