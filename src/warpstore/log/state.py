"""What an open log owns, apart from the handle that users hold, so that it can outlive it."""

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
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device
from warpstore.runtime.error_record import Cause, Fault
from warpstore.runtime.resource import Resource
from warpstore.service import pinned
from warpstore.service.ring import RingBuffer

_STATE_BYTES = 152  # ws::detail::LogState


class LogState(Resource):
    """Every method is called with its lock held."""

    def __init__(
        self, device: Device, file: DataFile, *, is_new: bool, read_only_errno: int = 0
    ) -> None:
        """`file` is locked. It is the caller's to close only if this raises."""
        self._read_only_errno = read_only_errno
        super().__init__(device)
        self.path = file.path
        self.record = self.runtime.errors.new_record(self, f"the log {self.path!r}")
        self._file, self._process = file, os.getpid()
        replay = Replay(file)
        self.description = replay.description
        self._stacks: Partitions | None = Partitions(self.queue, self.description)
        if not is_new:
            self._load(replay)
        self._writer = Writer(replay, is_new=is_new)
        if not (is_new or read_only_errno):
            datafile.sync([file])  # a killed writer's last commit may be in the OS cache only
        self._state = self.queue.allocate(_STATE_BYTES)
        self.feed: RingBuffer | None = None  # until a kernel is given the log
        self._errors_seen = self.record.failures
        self._may_differ = False  # from the file
        self._dropped_bytes = 0  # of appends that had returned true
        self._unfinished: Callable[[], None] | None = None  # what an exception has cut short

    @property
    def writes(self) -> bool:
        """A forked child has a copy of the partitions, which are not its own to write."""
        return self._stacks is not None and self._process == os.getpid()

    @property
    def stacks(self) -> Partitions:
        if self._stacks is None:
            raise ValueError(f"the log {self.path!r} is closed")
        return self._stacks

    def begin_call(self) -> Partitions:
        """Raise if the log cannot be used, and mend what an error has left."""
        stacks = self.stacks
        if not self.writes:
            raise DeviceError(
                f"the log {self.path!r} was open when this process was forked; "
                "only the parent can use it"
            )
        if self._errors_seen != (taken := self.record.failures):
            # Only a view's kernels can have begun since the record was taken.
            self.wait_for_launches()
            if self.feed and self.feed.has_unanswered():
                self._unfinished = self._unfinished or self._start_over
            self._errors_seen = taken
        self._writer.raise_failure()
        if self._unfinished:
            self.wait_for_views()
            self._unfinished()
            self._unfinished = None
        return stacks

    def lease(self, caller: Caller) -> Lease:
        """A ws::Log."""
        partitions = self.begin_call().describe()
        self._may_differ = True
        if self.feed is None:
            self._connect()
        options = self.description.always_durable, bool(self._read_only_errno)
        rest = self.record.describe(caller) + struct.pack("<Q3?5x", 0, False, *options)
        view = struct.pack("<Q", self._state.address) + partitions + rest
        return Lease(view, (self,), (self.record,), True)

    def begin_launch(self) -> Sequence[Poller]:
        assert self.feed
        if self.runtime.backend.is_emulated:
            self.stacks.note_settled()
        return self.feed.begin_launch()

    def recover(self) -> None:
        assert self.feed
        had_holes, dropped_bytes = self.stacks.repair()
        if not self.description.always_durable:  # else none of those appends had returned
            self._dropped_bytes += dropped_bytes
        if had_holes or self.feed.has_unanswered():
            self._unfinished = self._start_over
        else:
            self.feed.reset()  # since its watcher may have been stopped

    def explain(self, fault: Fault) -> Exception:
        if fault.cause is Cause.FILE_FAILED:
            return self._writer.explain(fault.first)
        if fault.cause is Cause.READ_ONLY:
            return self._read_only_error()
        return KernelIndexError(
            f"partition {fault.signed_first} is out of range for the "
            f"{self.description.partitions} partitions of the log {self.path!r} ({fault.where})"
        )

    def commit(self) -> None:
        self._commit()
        self._writer.require_name()
        self._raise_if_dropped()

    def _commit(self) -> None:
        stacks = self.begin_call()
        if not self._may_differ:
            return
        with stacks.sizes_and_kept() as (sizes, kept):
            if nbytes := journal.planned_bytes(sizes.ctypes.data, kept.ctypes.data, len(sizes)):
                self._unfinished = self._start_over
                with self._mover(self._writer.prepare(nbytes), into_stacks=False) as mover:
                    self._writer.commit(sizes, kept, *mover)
                self._writer.after_commit()
                stacks.set(Column.KEPT, sizes)
                self._unfinished = None
        self._may_differ = False

    def clear(self) -> None:
        self.begin_call()
        if self._read_only_errno:
            raise self._read_only_error()
        self._unfinished = self._clear
        self._clear()
        self._unfinished = None

    def release(self, *, is_explicit: bool = False) -> None:
        """Commit, and close whatever error is raised. But Ctrl-C leaves the log open.

        A log that is dropped may well follow its temporary folder, so a deleted file is an error
        only if there is something to commit, or the close `is_explicit` and follows a write.
        """
        try:
            if self.writes:
                self._commit()
                if is_explicit and self._writer.has_begun:
                    self._writer.require_name()
                self._unfinished = self._start_over  # which marks the file as open again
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
        if self._stacks is None:
            return
        try:
            if self.feed:
                self.feed.stop()
        except KernelError:
            self._stacks = None  # a write may yet land, so the file stays open and locked
            raise
        with contextlib.ExitStack() as steps:
            steps.callback(self._file.close)
            if not self._read_only_errno:
                steps.callback(self._file.remove_writer)
            if self.feed:
                steps.callback(self.feed.close)
            self._stacks = self._unfinished = None  # whose cycle would hold the writer's buffers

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
        with self._mover(replay.buffers_wanted, into_stacks=True) as mover:
            replay.run(*mover)
        self.stacks.set_committed_sizes(replay.sizes)

    @contextlib.contextmanager
    def _mover(self, count: int, *, into_stacks: bool) -> Iterator[tuple[list[int], Mover]]:
        """Buffers for frames, and what moves pieces between one of them and the partitions."""
        with pinned.borrowed(self.queue, frames.BUFFER_BYTES, count) as buffers:

            def move(pieces: Pieces, index: int) -> Callable[[], object]:
                return self.stacks.move(pieces, buffers[index], into_stacks=into_stacks)

            yield [each.address for each in buffers], move

    def _connect(self) -> None:
        feed = RingBuffer(self.queue, entries.consume(), self._writer.address, self._writer)
        if feed.has_thread:
            self._writer.let_marks_lag()
        state = self.stacks.describe() + self.record.describe() + feed.describe()
        self.queue.copy_in(self._state.address, state)
        self.queue.wait()
        self.feed = feed

    def _clear(self) -> None:
        self._writer.clear()
        self.stacks.clear()
        self._may_differ, self._dropped_bytes = False, 0

    def _start_over(self) -> None:
        """Some changes may or may not have reached the file, so each partition is sent whole."""
        if self.feed:
            self.feed.reset()
        self._writer.raise_failure()
        if self._read_only_errno:
            return
        self._writer.start_over()
        self.stacks.set(Column.KEPT, np.full(self.description.partitions, journal.SHRUNK))
        self._may_differ = True
