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
from warpstore.runtime.queue import Queue
from warpstore.runtime.resource import Resource
from warpstore.skiplist.skiplist import state_of
from warpstore.store.batch_scope import BatchScope
from warpstore.store.staging import NO_STAGING, Staging, room_in
from warpstore.store.version import Version

_READ = Parameter(0, ParamKind.ARRAY, Element(Kind.OPAQUE, 0))


class StoreState(Resource):
    """Whoever takes both locks takes `turn` first, and then the runtime's."""

    def __init__(
        self, device: Device, path: str, cache: int | str, staging: int | str, *, is_writer: bool
    ) -> None:
        super().__init__(device)
        self.path = path
        self.is_writer = is_writer
        self.write_lock = threading.RLock()  # held by whoever is writing
        self._cache, self._process = cache, os.getpid()
        self.record = self.runtime.errors.new_record(self, f"the store {path!r}")
        self._staging: Staging | None = None  # until a kernel that may write is given the store
        self._threads_with_lost_writes = weakref.WeakSet[threading.Thread]()
        self.scope: BatchScope | None = None  # the batch that is open
        self.has_dropped_writes = False  # with a generator, which can raise no error
        self._is_open, self._has_written = True, False
        self._version = self._open(path)
        self.geometry = self._version.geometry
        try:
            self._room = room_in(staging, self.geometry)
            if doubt := self._version.folder.doubt():
                advice = "Check its tag, and copy the folder before the first write cuts them off"
                warnings.warn(
                    f"the store {path!r}: {doubt}. {advice}", RuntimeWarning, stacklevel=3
                )
        except BaseException:
            self._version.close()
            raise

    @property
    def writes(self) -> bool:
        """A forked child has a copy of the store, which is not its own to write."""
        return self._is_open and self.is_writer and self._process == os.getpid()

    def caller(self) -> threading.Thread:
        """Return the thread on whose behalf this call is made."""
        scope = self.scope
        return (
            scope.thread if scope and scope.thread and scope.is_own else threading.current_thread()
        )

    @property
    def records(self) -> Sequence[ErrorRecord]:
        return self.record, *self._version.records

    def version(self, *, to_write: bool = False) -> Version:
        """It stays current while the runtime's lock is held, or the turn if it is `to_write`."""
        self.runtime.refuse_if_forked()
        with self.lock:
            if not self._is_open:
                raise ValueError(f"the store {self.path!r} is closed")
            if self.is_writer and not self.writes:
                raise DeviceError(
                    f"the store {self.path!r} was open when this process was forked; "
                    "only the parent can use it"
                )
            if to_write and not self.is_writer:
                raise ValueError(f"the store {self.path!r} is read-only; open it with mode='r+'")
            if self._process != os.getpid():
                self._version.folder.lock_after_fork()
                self._process = os.getpid()
            if not (self._version.can_write if to_write else self._version.can_read):
                self._reopen()
            self._has_written |= to_write
            return self._version

    def require_names(self) -> None:
        """Raise if the files that this store has written are gone."""
        if self.writes and self._has_written:
            self._version.folder.require_names()

    def raise_if_dropped(self) -> None:
        if self.has_dropped_writes:
            self.has_dropped_writes = False
            raise self._lost(
                "they joined the batch of a suspended generator, which was then dropped; "
                "do not yield inside a batch"
            )

    def refuse_if_pending(self) -> None:
        if self._staging is None or not self._staging.launchers:
            return
        with self.idle():
            if self._staging and (count := self._staging.count()):
                raise PendingWritesError(
                    f"the store {self.path!r} has {count:,} writes from kernels pending, and takes "
                    "none from Python until commit()"
                )
            if self._staging:
                self._staging.launchers.clear()

    def has_launched(self, thread: threading.Thread | None) -> bool:
        """Whether the thread may have writes pending, or lost."""
        staging = self._staging
        return thread in self._threads_with_lost_writes or (
            staging is not None and thread in staging.launchers
        )

    def take_staged(self) -> Staging | None:
        """Whether or not it raises, kernels' writes are no longer pending."""
        with self.exclusive():
            staging, has_lost_writes = (
                self._staging,
                self.caller() in self._threads_with_lost_writes,
            )
            try:
                self.raise_errors()
                if staging and staging.count() > self._room:
                    raise self._full()
                if has_lost_writes or (staging and staging.has_failed):
                    cause = "another thread's batch" if has_lost_writes else "a kernel"
                    raise KernelError(
                        f"{cause} has failed, so kernels' writes to the store {self.path!r} "
                        "are discarded"
                    )
            except BaseException as error:
                if staging and staging.launchers:
                    self.note_discarded(error)
                self.discard_staged()
                raise
            self._staging = None
        return staging

    def note_discarded(self, error: BaseException) -> None:
        error.add_note(
            f"Kernels' writes to the store {self.path!r} since its last commit were lost; "
            "launch the kernels again before the next."
        )

    def discard_staged(self) -> None:
        with self.lock:
            self._threads_with_lost_writes.discard(self.caller())
            if self._staging:
                self.note_loss(self._staging.launchers)
            self._staging = None  # the launches keep its memory until they end

    def note_loss(self, launchers: set[threading.Thread]) -> None:
        """The other threads among them learn at their next commit that their writes are gone."""
        self._threads_with_lost_writes |= launchers - {self.caller()}

    def prepare(self, queue: Queue) -> None:
        if self._is_open:  # else the lease says so, and names the argument
            container.prepare(self.version().index, queue)

    def lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        """Return a ws::Store."""
        version, staging, caller = self.version(), None, arguments.caller
        if self.is_writer and (parameter.writes or parameter.shape is ParamKind.UNKNOWN):
            if self._staging is None:
                self._staging = Staging(self.queue, self.geometry, self._room)
            staging = self._staging
            staging.add_launcher(self.caller(), caller, self.records)
        rows = container.lease(version.file.array, _READ, arguments)
        index = state_of(version.index).lease(caller, changes=False)
        rest = struct.pack("<2Q", address(version.rows.table), self.geometry.row_bytes)
        parts = rows.view, index.view, staging.view() if staging else NO_STAGING
        return Lease(
            b"".join((*parts, self.record.describe(caller), rest)),
            (self, *rows.resources, *index.resources),
            (self.record, *rows.records, *index.records),
            staging is not None,
            (rows.holding, staging, version.rows),
        )

    def begin_launch(self) -> Sequence[Poller]:
        if (scope := self.scope) and scope.thread is threading.current_thread():
            scope.calls += 1
        return ()

    def explain(self, fault: Fault) -> Exception:
        if fault.cause is Cause.ROW_DAMAGED:
            return self._version.damaged_row(fault.first, fault.second)
        if fault.cause is Cause.STAGING_FULL:
            return self._full()
        return KernelError(
            f"a kernel wrote to the store {self.path!r}, which is read-only ({fault.where})"
        )

    def release(self) -> None:
        """No kernel may be using the store. It closes whatever error is raised."""
        if not self._is_open or not self.write_lock.acquire(blocking=False):
            return  # Python is exiting in the middle of a write, which is as a crash
        with contextlib.ExitStack() as steps:
            steps.callback(self.write_lock.release)
            steps.callback(self._version.close)
            staging, self._staging, was_writing = self._staging, None, self.writes
            self._is_open = False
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
            raise self._lost("another thread's batch had taken this thread's kernels', and failed")
        # A daemon thread is meant to be cut off by the exit.
        scope = self.scope
        is_awaited = scope and scope.thread and not scope.thread.daemon and not scope.was_left
        if scope and is_awaited and scope.batch.has_changes:
            raise self._lost("the store was closed inside a batch")

    def _lost(self, cause: str) -> LostWritesError:
        return LostWritesError(errno.EIO, f"writes were lost: {cause}", self.path)

    def _open(self, path: str) -> Version:
        return Version(self, path, self._cache, writes=self.is_writer)

    def _reopen(self) -> None:
        """Start again from the same files, wherever they are now, after a failed commit."""
        self.wait_for_views()
        self._version.folder.require_names()
        self._version.close()
        self._version = self._open(self._version.folder.path)
        with contextlib.suppress(StorageError):  # it frees that batch's room, and can wait
            self._version.begin_writing()

    def _full(self) -> CapacityError:
        return CapacityError(
            f"kernels made more writes to the store {self.path!r} than the {self._room:,} that its "
            "staging area holds, so the batch is discarded; commit more often, or open it with a "
            "larger staging="
        )
