"""What an open store owns, apart from the handle that users hold, so that it can outlive it."""

import contextlib
import errno
import os
import struct
import threading
import warnings
import weakref
from collections.abc import Sequence

from warpstore.backends.protocol import Poller
from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.errors import (
    CapacityError,
    DeviceError,
    Error,
    KernelError,
    LostWritesError,
    PendingWritesError,
    StorageError,
)
from warpstore.runtime import container
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import address
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device
from warpstore.runtime.error_record import Cause, ErrorRecord, Fault
from warpstore.runtime.queue import queue_for
from warpstore.runtime.resource import Resource
from warpstore.skiplist.skiplist import state_of
from warpstore.store.batch_scope import BatchScope
from warpstore.store.staging import NO_STAGING, Staging, room_in
from warpstore.store.version import Version

_READ = Parameter(0, ParamKind.ARRAY, Element(Kind.OPAQUE, 0))
_TWO_WORDS = struct.Struct("<2Q")


class StoreState(Resource):
    """A writer holds `write_lock` throughout, and takes `lock` only to change what readers use.

    So reads and launches go on during its I/O. The exceptions are closing, and recovering from a
    failed commit.
    """

    def __init__(
        self, device: Device, path: str, cache: int | str, staging: int | str, *, is_writer: bool
    ) -> None:
        self.write_lock = threading.RLock()
        super().__init__(device)
        self.path, self.is_writer = path, is_writer
        self._cache_size, self._process = cache, os.getpid()
        self.record = self.runtime.errors.new_record(self, f"the store {path!r}")
        self._staging: Staging | None = None  # until a kernel that may write is given the store
        self._threads_with_lost_writes = weakref.WeakSet[threading.Thread]()
        self.scope: BatchScope | None = None  # the `with store.batch()` that is open
        self.has_dropped_writes = False  # with a generator, which can raise no error
        self._is_open, self._has_written = True, False
        self._version = self._open(path)
        self.geometry = self._version.geometry
        self._row_bytes = self.geometry.row_bytes
        try:
            self._staging_room = room_in(staging, self.geometry)
            if suspicion := self._version.folder.suspected_loss():
                advice = "Check its tag, and copy the folder before the first write cuts them off"
                warnings.warn(
                    f"the store {path!r}: {suspicion}. {advice}", RuntimeWarning, stacklevel=3
                )
        except BaseException:
            self._version.close()
            raise

    @property
    def writes(self) -> bool:
        """False in a forked child, whose copy of the store is not its own to write."""
        return self._is_open and self.is_writer and self._process == os.getpid()

    @property
    def locks(self) -> Sequence[threading.RLock]:
        return self.write_lock, self.lock

    @property
    def records(self) -> Sequence[ErrorRecord]:
        return self.record, *self._version.records

    def caller(self) -> threading.Thread:
        """Return the thread on whose behalf this call is made."""
        scope = self.scope
        if scope and scope.thread and scope.is_own:
            return scope.thread
        return threading.current_thread()

    def version(self, *, to_write: bool = False) -> Version:
        """Return the committed state, or raise if the store cannot be used so.

        It stays current while the lock is held, or the write lock if it is `to_write`.
        """
        self.runtime.refuse_if_forked()
        with self.lock:
            if not self._is_open:
                raise ValueError(f"the store {self.path!r} is closed")
            if (process := os.getpid()) != self._process and self.is_writer:
                raise DeviceError(
                    f"the store {self.path!r} was open when this process was forked; "
                    "only the parent can use it"
                )
            if to_write and not self.is_writer:
                raise ValueError(f"the store {self.path!r} is read-only; open it with mode='r+'")
            if process != self._process:
                self._version.folder.lock_after_fork()
                self._process = process
            if not (self._version.can_write if to_write else self._version.can_read):
                self._reopen()
            self._has_written |= to_write
            return self._version

    def refuse_capture(self, what: str) -> None:
        queue_for(self.device).refuse_capture(what)

    # Kernels' staged writes

    def raise_if_dropped(self) -> None:
        if self.has_dropped_writes:
            self.has_dropped_writes = False
            raise self._lost_writes_error(
                "they joined the batch of a suspended generator, which was then dropped; "
                "do not yield inside a batch"
            )

    def refuse_if_pending(self) -> None:
        """Raise if kernels have staged any write."""
        if self._staging is None or not self._staging.launchers:
            return
        with self.idle():
            if self._staging and (count := self._staging.count()):
                raise PendingWritesError(
                    f"the store {self.path!r} has {count:,} writes from kernels pending, and takes "
                    "none from Python until commit()"
                )
            if self._staging:
                try:
                    self._staging.launchers.clear()
                    self.update_graphs()  # which lists the live graphs' threads again
                except KeyboardInterrupt:  # or the next commit would miss their replays
                    self.update_graphs()
                    raise

    def has_launched(self, thread: threading.Thread | None) -> bool:
        """Return whether the thread may have staged writes, pending or lost."""
        if thread in self._threads_with_lost_writes:
            return True
        staging = self._staging
        if staging is None or not staging.launchers:
            return False
        return staging.is_captured or thread in staging.launchers

    def take_staged(self) -> Staging | None:
        """Wait for the launches, and take their staging area. If this raises, it is discarded."""
        with self.exclusive():
            staging = self._staging
            has_lost_writes = self.caller() in self._threads_with_lost_writes
            try:
                self.raise_errors()
                if staging and staging.count() > self._staging_room:
                    raise self._staging_full_error()
                if has_lost_writes or (staging and staging.has_failed):
                    cause = "another batch" if has_lost_writes else "a kernel"
                    raise KernelError(
                        f"{cause} has failed, so kernels' writes to the store {self.path!r} "
                        "are discarded"
                    )
                self._staging = None
                self.update_graphs()
            except BaseException as error:
                if staging and staging.launchers:
                    self.note_discarded(error)
                    self.note_loss(staging.launchers)
                self.discard_staged()
                raise
        return staging

    def note_discarded(self, error: BaseException) -> None:
        error.add_note(
            f"Kernels' writes to the store {self.path!r} since its last commit were lost; "
            "launch the kernels again before the next."
        )

    def discard_staged(self, *, is_late: bool = False) -> None:
        """Drop the staged writes. If it `is_late`, some may be from after the caller's batch."""
        is_counted = is_late or self.is_captured  # a graph may not have been replayed
        with self.exclusive() if is_counted else self.lock:
            self._threads_with_lost_writes.discard(self.caller())
            if self._staging and (not is_counted or self._staging.count()):
                self.note_loss(self._staging.launchers)
                if is_late:
                    self._threads_with_lost_writes |= self._staging.launchers
            try:
                self._staging = None  # the launches keep its memory until they end
                if self._version.can_read:
                    self.update_graphs()
            except KeyboardInterrupt:  # or replays would write to the old area
                self.update_graphs()
                raise

    def note_loss(self, launchers: set[threading.Thread]) -> None:
        """Make the next commit of each other thread among them raise."""
        self._threads_with_lost_writes |= launchers - {self.caller()}

    # Launches and graphs

    def lease(self, arguments: Arguments, *, writes: bool) -> Lease:
        """Return a ws::Store. It has a staging area if the kernel `writes` and the store can."""
        version, staging, caller = self.version(), None, arguments.caller
        rows = container.lease(version.file.array, _READ, arguments)
        index = state_of(version.index).lease(caller, changes=False)
        records = self.record, *rows.records, *index.records
        if writes and self.is_writer:
            if self._staging is None:
                self._staging = Staging(self.queue, self.geometry, self._staging_room)
            staging = self._staging
            thread = caller.thread if arguments.is_captured else self.caller()
            staging.add_launcher(thread, caller, records)
        crc_table = version.kernels.crc_table
        parts = (
            rows.view,
            index.view,
            staging.view() if staging else NO_STAGING,
            self.record.describe(caller),
            _TWO_WORDS.pack(address(crc_table), self._row_bytes),
        )
        resources = self, *rows.resources, *index.resources
        holding = rows.holding, index.holding, staging, crc_table
        has_staging = staging is not None
        return Lease(b"".join(parts), resources, records, has_staging, holding, may_change=True)

    def begin_launch(self) -> Sequence[Poller]:
        if (scope := self.scope) and scope.thread is threading.current_thread():
            scope.calls += 1
        return ()

    def recover(self) -> None:
        self._version.last_read = None  # the cache's page table may move

    def update_graphs(self) -> None:
        is_updated = False
        try:
            super().update_graphs()
            is_updated = True
        except KeyboardInterrupt:
            super().update_graphs()
            is_updated = True
            raise
        finally:
            if not is_updated:
                self.stop_graphs()

    def reopen_for_graphs(self) -> None:
        """Recover from a failed commit at once if a graph has the store, since no replay can."""
        if not self._version.can_read and self.is_captured:
            with contextlib.suppress(Error):  # which has stopped the graphs
                self.version()

    def explain(self, fault: Fault) -> Exception:
        if fault.cause is Cause.ROW_DAMAGED:
            return self._version.damaged_row(fault.first, fault.second)
        if fault.cause is Cause.STAGING_FULL:
            return self._staging_full_error()
        if fault.cause is Cause.OUT_OF_RANGE:
            return KernelError(
                f"the key {fault.signed_first} does not fit uint64, in a replayed get() of the "
                f"store {self.path!r}"
            )
        return KernelError(
            f"a kernel wrote to the store {self.path!r}, which is read-only ({fault.where})"
        )

    # Closing

    def close(self) -> None:
        """Wait for the launches, and release the store whatever error is raised."""
        with self.exclusive():
            earlier = None
            try:
                self.raise_errors()
                if self.writes and self._has_written:
                    self._version.folder.require_names()
            except Exception as error:
                earlier = error
            try:
                self.release()
            except (LostWritesError, PendingWritesError) as lost:
                if earlier is None:
                    raise
                earlier.add_note(str(lost))
            finally:
                self.finish_closing()
            if earlier is not None:
                try:
                    raise earlier
                finally:
                    del earlier  # or a cycle through its traceback would keep this frame alive

    def release(self) -> None:
        """Close the files, and raise if writes are lost. No kernel may be using the store."""
        if not self._is_open:
            return
        with contextlib.closing(self._version):
            staging, self._staging, was_writing = self._staging, None, self.writes
            self._is_open = False
            self.detach_graphs()
            if not was_writing:
                return
            if staging and (count := staging.count()):
                raise PendingWritesError(
                    f"the store {self.path!r} was closed with {count:,} writes from kernels "
                    "pending, which are discarded; call commit() first"
                )
            self._raise_other_losses()

    def _raise_other_losses(self) -> None:
        self.raise_if_dropped()
        if threading.current_thread() in self._threads_with_lost_writes:
            raise self._lost_writes_error(
                "another batch had taken this thread's kernels', and failed"
            )
        # A daemon thread is meant to be cut off by the exit.
        scope = self.scope
        is_awaited = scope and scope.thread and not scope.thread.daemon and not scope.was_left
        if scope and is_awaited and scope.batch.has_changes:
            raise self._lost_writes_error("the store was closed inside a batch")

    def _open(self, path: str) -> Version:
        return Version(self, path, self._cache_size, writes=self.is_writer)

    def _reopen(self) -> None:
        """Start again from the same files, wherever they are now, after a failed commit."""
        self.wait_for_launches()
        try:
            self._version.folder.require_names()
            self._version.close()
            self._version = self._open(self._version.folder.path)
            self.update_graphs()
        except BaseException as error:
            if not self._version.can_read:
                self.stop_graphs()
            elif isinstance(error, KeyboardInterrupt):  # or replays would read the failed commit
                self.update_graphs()
            raise
        with contextlib.suppress(StorageError):  # it frees the failed batch's room, and can wait
            self._version.begin_writing()

    def _lost_writes_error(self, cause: str) -> LostWritesError:
        return LostWritesError(errno.EIO, f"writes were lost: {cause}", self.path)

    def _staging_full_error(self) -> CapacityError:
        return CapacityError(
            f"kernels made more writes to the store {self.path!r} than the "
            f"{self._staging_room:,} that its staging area holds, so the batch is discarded; "
            "commit more often, or open it with a larger staging="
        )
