"""The resource behind an open Log. It outlives the handle that users hold.

The file has two writers, which must never overlap: Python, and the ring buffer's consumer, which
works for kernels. The lock keeps launches out of Python's updates. It cannot keep out the replays
of a CUDA graph, so those check a flag on the device, and fail while it is set. It stays set after
an update that was cut short, until a later call has repaired the file.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from warpstore.backends.protocol import Poller
from warpstore.errors import (
    DeviceError,
    KernelError,
    KernelIndexError,
    LostWritesError,
    StorageError,
)
from warpstore.io import datafile, read_mode
from warpstore.io.datafile import DataFile
from warpstore.log import entries, frames, journal
from warpstore.log.partitions import Column, Partitions
from warpstore.log.replay import Mover, Pieces, Replay
from warpstore.log.writer import Writer
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device
from warpstore.runtime.error_record import Cause, Fault
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.service import pinned
from warpstore.service.ring import RingBuffer

_STATE_BYTES, _BLOCKED_OFFSET = 160, 152  # of ws::detail::LogState


class LogState(Resource):
    """A log's file, partitions and ring buffer. Every method but `prepare` needs the lock.

    The lock is held during the log's own I/O, since no kernel may use the log then.
    """

    def __init__(
        self, device: Device, file: DataFile, *, is_new: bool, read_only_errno: int = 0
    ) -> None:
        """Load the log from a locked file. The caller closes that only if this raises."""
        self._read_only_errno = read_only_errno
        super().__init__(device)
        self.path = file.path
        self.record = self.runtime.errors.new_record(self, f"the log {self.path!r}")
        self._file, self._process = file, os.getpid()
        replay = Replay(file)
        self.record.threads = replay.field("threads")
        self.description = replay.description
        self._partitions: Partitions | None = Partitions(self.queue, self.description)
        if not is_new:
            self._load(replay)
        self._writer = Writer(replay, is_new=is_new)
        if not (is_new or read_only_errno):
            datafile.sync([file])  # a killed writer's last commit may be in the OS cache only
        self._device_state = self.queue.allocate(_STATE_BYTES, zeroed=True)
        self.ring: RingBuffer | None = None  # until a kernel is given the log
        self._view_start = b""
        self._failures_seen = self.record.failures
        self._may_differ = False  # from the file
        self._dropped_bytes = 0  # of appends that had returned true
        self._unfinished: Callable[[], None] | None = None  # completes an update that was cut short
        self._may_have_replayed = False  # since the last update
        self._is_blocked = False  # the flag that fails replays may be set

    @property
    def writes(self) -> bool:
        """False in a forked child, whose copy of the partitions must not reach the file."""
        return self._partitions is not None and self._process == os.getpid()

    @property
    def partitions(self) -> Partitions:
        if self._partitions is None:
            raise ValueError(f"the log {self.path!r} is closed")
        return self._partitions

    def begin_call(self) -> Partitions:
        """Raise if the log cannot be used, repair it after an error, and return its partitions."""
        partitions = self._require_open()
        # A kernel abandons a commit only with an error in this log's record. A stop word, set by
        # an error elsewhere, is checked before a call changes anything.
        if self._failures_seen != (failures := self.record.failures):
            self.wait_for_launches()
            self._check_ring()
            self._failures_seen = failures
        self._writer.raise_failure()
        if self._unfinished or self._is_blocked:
            self.wait_for_views()
            self._begin_update()
            self._end_update()
        return partitions

    def prepare(self, queue: Queue) -> None:
        """Wait for any commit and do any repair, before a launch takes other containers' locks."""
        with self.lock:
            has_failed = self._failures_seen != self.record.failures
            if not (has_failed or self._unfinished or self._is_blocked):
                return
            # A capture cannot wait for replays. If a repair is needed, they fail until it is done.
            if not (queue.is_capturing and self.may_be_replayed()):
                self.begin_call()

    def lease(self, arguments: Arguments) -> Lease:
        """Return a ws::Log for a launch that has been prepared."""
        partitions = self._require_open()
        self._writer.raise_failure()
        if self.ring is None:
            self._create_ring()
        self._may_differ = True
        self._may_have_replayed |= arguments.is_captured
        flags = self.description.always_durable, bool(self._read_only_errno), arguments.is_captured
        faults = self.record.describe(arguments.caller)
        view = self._view_start + faults + struct.pack("<Q4?4x", 0, False, *flags)
        holding = (partitions, self.ring) if arguments.is_captured else None
        note = None if self._read_only_errno else self._writer.poison
        return Lease(view, (self,), (self.record,), True, holding, note_lost_writes=note)

    def begin_launch(self) -> Sequence[Poller]:
        assert self.ring
        if self.runtime.backend.is_emulated:
            self.partitions.save_stable_sizes()
        return self.ring.begin_launch()

    def recover(self) -> None:
        assert self.ring
        had_holes, dropped_bytes = self.partitions.repair()
        if not self.description.always_durable:  # else none of those appends had returned
            self._dropped_bytes += dropped_bytes
        if had_holes or self.ring.has_unanswered():
            self._unfinished = self._repair
        else:
            self.ring.reset()  # the stopped kernel may hold the poller's lock

    def explain(self, fault: Fault) -> Exception:
        if fault.cause is Cause.FILE_FAILED:
            return self._writer.explain(fault.first)
        if fault.cause is Cause.READ_ONLY:
            return self._read_only_error()
        if fault.cause is Cause.WRITES_LOST:
            return self._writer.failure() or KernelError(
                f"a CUDA graph was replayed while the log {self.path!r} was unavailable, so its "
                "calls on the log failed. Either commit(), clear() or close() was running, or an "
                "earlier commit had been cut short; call commit() before the next replay"
            )
        return KernelIndexError(
            f"partition {fault.signed_first} is out of range for the "
            f"{self.description.partitions} partitions of the log {self.path!r} ({fault.where})"
        )

    def commit(self) -> None:
        self.begin_call()
        self._begin_update()
        self._commit()
        self._writer.require_name()
        self._end_update()
        self._raise_if_dropped()

    def _commit(self) -> None:
        if not self._may_differ:
            return
        partitions = self.partitions
        with partitions.sizes_and_kept() as (sizes, kept):
            if nbytes := journal.planned_bytes(sizes.ctypes.data, kept.ctypes.data, len(sizes)):
                self._unfinished = self._repair
                with self._mover(self._writer.prepare(nbytes), into_partitions=False) as mover:
                    self._writer.commit(sizes, kept, *mover)
                self._writer.after_commit()
                partitions.set(Column.KEPT, sizes)
                self._unfinished = None
        self._may_differ = False

    def clear(self) -> None:
        self.begin_call()
        if self._read_only_errno:
            raise self._read_only_error()
        self._begin_update()
        self._unfinished = self._clear
        self._clear()
        self._unfinished = None
        self._end_update()

    def release(self, *, is_explicit: bool = False) -> None:
        """Commit and close. The log is closed even if this raises, unless by Ctrl-C.

        A dropped log often outlives its temporary folder. So a deleted file is an error only if
        there is something to commit, or if the close `is_explicit` and follows a write.
        """
        try:
            if self.writes:
                self.begin_call()
                self._begin_update()
                self._commit()
                if is_explicit and self._writer.has_begun:
                    self._writer.require_name()
                self._unfinished = self._repair  # which marks the file as open again
                self._writer.close()
        except Exception as error:
            error.add_note("The log is closed, and changes since its last commit may be lost.")
            self.discard()
            raise
        was_writing = self.writes
        self.discard()
        if was_writing:
            self._raise_if_dropped()

    def discard(self) -> None:
        """Close, and leave the file as a crash would."""
        if self._partitions is None:
            return
        with contextlib.suppress(KernelError):  # a GPU that has faulted replays nothing
            self.detach_graphs()
        try:
            if self.ring:
                self.ring.stop()
        except KernelError:
            self._partitions = None  # a write may yet land, so the file stays open and locked
            raise
        with contextlib.ExitStack() as steps:
            steps.callback(self._file.close)
            if not self._read_only_errno:
                steps.callback(self._file.remove_writer)
            if self.ring:
                steps.callback(self.ring.close, is_captured=self.is_captured)
            # `_unfinished` is a reference cycle, which would keep the writer's buffers.
            self._partitions = self.ring = self._unfinished = None

    def _require_open(self) -> Partitions:
        partitions = self.partitions
        if not self.writes:
            raise DeviceError(
                f"the log {self.path!r} was open when this process was forked; "
                "only the parent can use it"
            )
        return partitions

    def _check_ring(self) -> None:
        """Schedule a repair if a kernel has abandoned a message."""
        if self.ring and self.ring.has_unanswered():
            self._unfinished = self._unfinished or self._repair
            self._is_blocked = True  # a kernel that leaves a gap in the ring sets the flag

    def _begin_update(self) -> None:
        """Keep replays out until `_end_update`, and complete any update that was cut short."""
        if self._may_have_replayed:
            self._may_differ = self._is_blocked = True
            self._set_blocked_flag(True)
            self.wait_for_launches()  # another thread may have started a replay before that
            self.runtime.reap()  # which verifies what that one read
            self._check_ring()
            self._may_have_replayed = self.is_captured
        if self._unfinished:
            self._unfinished()
            self._unfinished = None

    def _end_update(self) -> None:
        if self._is_blocked:
            if self._may_have_replayed:
                self.begin_launch()  # a repair stops the thread, and no replay would start it
            self._set_blocked_flag(False)
            self._is_blocked = False

    def _set_blocked_flag(self, value: bool) -> None:
        self.queue.copy_in(self._device_state.address + _BLOCKED_OFFSET, struct.pack("<I", value))
        self.queue.wait()

    def _raise_if_dropped(self) -> None:
        if self._dropped_bytes:
            reason = (
                "writes were lost: a kernel was stopped in the middle of an append, and "
                f"{self._dropped_bytes:,} bytes of other appends went with it. The rest is "
                "committed; clear() the log or open it again to go on"
            )
            raise LostWritesError(errno.EIO, reason, self.path)

    def _read_only_error(self) -> StorageError:
        code = self._read_only_errno
        reason = f"the log can only be read, so nothing was changed: {os.strerror(code)}"
        return StorageError(code, reason, self.path)

    def _load(self, replay: Replay) -> None:
        if not read_mode.is_cached(self._file):
            read_mode.open_direct(self._file)
        with self._mover(replay.buffers_wanted, into_partitions=True) as mover:
            replay.run(*mover)
        self.partitions.set_committed_sizes(replay.sizes)

    @contextlib.contextmanager
    def _mover(self, count: int, *, into_partitions: bool) -> Iterator[tuple[list[int], Mover]]:
        """Yield buffers for frames, and a function that copies to or from the partitions."""
        with pinned.buffers(self.queue, frames.BUFFER_BYTES, count) as buffers:

            def move(pieces: Pieces, index: int) -> Callable[[], object]:
                return self.partitions.move(pieces, buffers[index], into_partitions=into_partitions)

            yield [each.address for each in buffers], move

    def _create_ring(self) -> None:
        ring = RingBuffer(self.queue, entries.consume(), self._writer.address, self._writer)
        if ring.has_thread:
            self._writer.allow_deferred_marks()
        partitions = self.partitions.describe()
        state = partitions + self.record.describe() + ring.describe()
        self.queue.copy_in(self._device_state.address, state)
        self.queue.wait()
        self._view_start = struct.pack("<Q", self._device_state.address) + partitions
        self.ring = ring

    def _clear(self) -> None:
        self._writer.clear()
        self.partitions.clear()
        self._may_differ, self._dropped_bytes = False, 0

    def _repair(self) -> None:
        """Roll the file back to its last whole commit, and have every partition sent in full."""
        if self.ring:
            self.ring.reset()
        self._writer.raise_failure()
        if self._read_only_errno:
            return
        self._writer.roll_back()
        self.partitions.set(Column.KEPT, np.full(self.description.partitions, journal.SHRUNK))
        self._may_differ = True
