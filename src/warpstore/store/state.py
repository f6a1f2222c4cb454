"""What an open store owns, apart from the handle that users hold, so that it can outlive it."""

import contextlib
import errno
import os
import struct
import threading
import warnings
import weakref
from collections.abc import Sequence

from warpstore.backends.protocol import Poller, Stream
from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.errors import (
    CapacityError,
    DeviceError,
    KernelError,
    LostWritesError,
    PendingWritesError,
    StorageError,
)
from warpstore.runtime.arguments import Earlier
from warpstore.runtime.device import Device
from warpstore.runtime.error_record import Cause, Fault
from warpstore.runtime.queue import Queue, address
from warpstore.runtime.resource import Resource
from warpstore.store.batch_scope import BatchScope
from warpstore.store.staging import NO_STAGING, Staging, room_in
from warpstore.store.version import Version

_READ = Parameter(0, ParamKind.ARRAY, Element(Kind.OPAQUE, 0))


class StoreState:
    """Whoever takes both locks takes `turn` first, and then the runtime's."""

    def __init__(
        self, device: Device, path: str, cache: int | str, staging: int | str, *, is_writer: bool
    ) -> None:
        self.device, self.runtime, self.path = device, device._runtime, path
        self.is_writer = is_writer
        self.write_lock = threading.RLock()  # held by whoever is writing
        self._cache, self._process = cache, os.getpid()
        self._faults = self.runtime.record.enrol(self)
        self._staging: Staging | None = None  # until a kernel that may write is given the store
        self._threads_with_lost_writes = weakref.WeakSet[threading.Thread]()
        self.block: BatchScope | None = None  # the batch that is open
        self.has_dropped_writes = False  # with a generator, which can raise no error
        self._is_open, self._has_written = True, False
        self._table = self._open(path)
        self.geometry = self._table.geometry
        try:
            self._room = room_in(staging, self.geometry)
            if doubt := self._table.folder.doubt():
                advice = "Check its tag, and copy the folder before the first write cuts them off"
                warnings.warn(
                    f"the store {path!r}: {doubt}. {advice}", RuntimeWarning, stacklevel=3
                )
        except BaseException:
            self._table.close()
            raise

    @property
    def writes(self) -> bool:
        """A forked child has a copy of the store, which is not its own to write."""
        return self._is_open and self.is_writer and self._process == os.getpid()

    def caller(self) -> threading.Thread:
        """Return the thread on whose behalf this call is made."""
        block = self.block
        return (
            block.thread if block and block.thread and block.is_own else threading.current_thread()
        )

    def side_queue(self) -> Queue:
        return Queue(self.device, self.runtime.backend.side_stream())

    def table(self, *, to_write: bool = False) -> Version:
        """It stays current while the runtime's lock is held, or the turn if it is `to_write`."""
        self.runtime.refuse_if_forked()
        with self.runtime.lock:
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
                self._table.folder.lock_after_fork()
                self._process = os.getpid()
            if not (self._table.can_write if to_write else self._table.can_read):
                self._reopen()
            self._has_written |= to_write
            return self._table

    def require_names(self) -> None:
        """Raise if the files that this store has written are gone."""
        if self.writes and self._has_written:
            self._table.folder.require_names()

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
        with self.runtime.idle(self):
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
        with self.runtime.exclusive(self):
            staging, has_lost_writes = (
                self._staging,
                self.caller() in self._threads_with_lost_writes,
            )
            try:
                self.runtime.raise_errors()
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
        with self.runtime.lock:
            self._threads_with_lost_writes.discard(self.caller())
            if self._staging:
                self.note_loss(self._staging.launchers)
            self._staging = None  # the launches keep its memory until they end

    def note_loss(self, launchers: set[threading.Thread]) -> None:
        """The other threads among them learn at their next commit that their writes are gone."""
        self._threads_with_lost_writes |= launchers - {self.caller()}

    def prepare(self, stream: Stream) -> None:
        if self._is_open:  # else the lease says so, and names the argument
            self.table().index._prepare(stream)

    def lease(self, parameter: Parameter, earlier: Earlier) -> tuple[bytes, *tuple[Resource, ...]]:
        """A ws::Store."""
        table, staging = self.table(), NO_STAGING
        resources: list[Resource] = [self]
        if self.is_writer and (parameter.writes or parameter.shape is ParamKind.UNKNOWN):
            if self._staging is None:
                self._staging = Staging(self.side_queue(), self.geometry, self._room, self.caller)
            staging = self._staging.view()
            resources.append(self._staging)
        rows = table.file.array._lease(_READ, self.runtime, earlier)
        index = table.index._for_reading()._lease(parameter, self.runtime, earlier)
        assert rows is not None
        rest = struct.pack("<2Q", address(table.rows.table), self.geometry.row_bytes)
        resources += rows[1], index[1]
        return rows[0] + index[0] + staging + self._faults + rest, *resources

    def begin_launch(self) -> Sequence[Poller]:
        if (block := self.block) and block.thread is threading.current_thread():
            block.calls += 1
        return ()

    def recover(self) -> None:
        """The cache is a resource of its own, and kernels do not change the index."""

    def explain(self, fault: Fault) -> Exception:
        if fault.cause is Cause.ROW_DAMAGED:
            return self._table.damaged_row(fault.first, fault.second)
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
            steps.callback(self._table.close)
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
        block = self.block
        is_awaited = block and block.thread and not block.thread.daemon and not block.was_left
        if block and is_awaited and block.batch.has_changes:
            raise self._lost("the store was closed inside a batch")

    def _lost(self, cause: str) -> LostWritesError:
        return LostWritesError(errno.EIO, f"writes were lost: {cause}", self.path)

    def _open(self, path: str) -> Version:
        return Version(self.side_queue(), path, self._cache, writes=self.is_writer)

    def _reopen(self) -> None:
        """Start again from the same files, wherever they are now, after a failed commit."""
        self.runtime.wait_for_views(self)
        self._table.folder.require_names()
        self._table.close()
        self._table = self._open(self._table.folder.path)
        with contextlib.suppress(StorageError):  # it frees that batch's room, and can wait
            self._table.begin_writing()

    def _full(self) -> CapacityError:
        return CapacityError(
            f"kernels made more writes to the store {self.path!r} than the {self._room:,} that its "
            "staging area holds, so the batch is discarded; commit more often, or open it with a "
            "larger staging="
        )
