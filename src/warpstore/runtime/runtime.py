"""What all Devices over one backend share: work in flight, graphs, resources and errors."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NoReturn, Protocol

from warpstore.backends.protocol import Backend, Event, Stream
from warpstore.errors import DeviceError, KernelError
from warpstore.runtime import observer, verification
from warpstore.runtime.caller import Caller
from warpstore.runtime.capture import Captures
from warpstore.runtime.container import Lease
from warpstore.runtime.error_record import ErrorRecord
from warpstore.runtime.error_state import ErrorState
from warpstore.runtime.in_flight import InFlight, Work
from warpstore.runtime.queue import Queue, queue_for
from warpstore.runtime.resource_table import ResourceTable, acquired
from warpstore.runtime.view_lease import NAP_SECONDS, end_of_patience

if TYPE_CHECKING:
    from pathlib import Path

    from warpstore.runtime.device import Device
    from warpstore.runtime.loaded_kernel import LoadedKernel

_SPIN_SECONDS = 100e-6
_NAP_SHARE, _LONGEST_NAP_SECONDS = 1 / 256, 1e-3  # of the time waited so far
_IDLE_SECONDS = 1e-3  # in which an idle device answers an event


class Pinned(Protocol):
    """Pieces of pinned host memory."""

    is_busy: bool  # another thread is still pinning

    def free_piece(self) -> bool:
        """Unpin one piece, and return whether there was any."""


class Runtime:
    """It has no lock of its own. Each resource has one, and each table here has a short one."""

    def __init__(self, backend: Backend, new_device: Callable[[Runtime], Device]) -> None:
        self.backend = backend
        self.is_forked = False
        self.has_raised_fatal_error = False  # one after which the GPU refuses every call
        self.in_flight = InFlight()
        self.unreaped_bytes = 0  # that launches have come to hold since the last reap
        self._reaping, self._reapers = threading.RLock(), 0
        self._unverified: list[Work] = []  # finished, and kept here in case of Ctrl-C
        self.captures = Captures(self)
        self.resources = ResourceTable(self)
        self.errors = ErrorState(self)
        self.package_kernels: dict[tuple[Path, str], LoadedKernel] = {}
        self.spare_streams: list[Stream] = []  # private ones, which their resources gave back
        self._retired: set[Pinned] = set()
        self.device = new_device(self)
        # For short copies, which must not wait behind a user's kernels or a resource's.
        self.side_queue = Queue(self.device, backend.new_stream(), is_private=True)
        os.register_at_fork(after_in_child=self._after_fork)

    def __reduce__(self) -> NoReturn:
        raise TypeError("what lives on a device cannot be pickled; open it again in each process")

    def private_queue(self, device: Device) -> Queue:
        """Return a queue on a stream that nothing else uses until it is in `spare_streams`."""
        self.refuse_if_forked()
        try:
            stream = self.spare_streams.pop()
        except IndexError:
            stream = self.backend.new_stream()
        return Queue(device, stream, is_private=True)

    def begin_call(self) -> Caller:
        """Raise this thread's errors, and return it. This costs nothing while there are none."""
        errors = self.errors
        if self.is_forked or errors.signals[0] or errors.flush_failures or self.resources.due:
            self.raise_errors()
        if (caller := errors.local.caller).pending:
            self.raise_errors()
        return caller

    def raise_errors(self, records: Iterable[ErrorRecord] = (), *, orphans: bool = False) -> None:
        """Reap, and raise this thread's errors, or those of these records that none has raised."""
        self.refuse_if_forked()
        # Destroyed graphs are reaped first, while they hold the containers that explain errors.
        destroyed = self.captures.destroyed() if self.captures.by_id else ()
        self.reap()
        for key in destroyed:
            self.captures.by_id.pop(key, None)
        self.errors.raise_errors(records, orphans=orphans)
        # Only with no other error to raise, which would hide that of a failed flush.
        if self.resources.due:
            self.resources.release_due()

    def reap(self, *, blocking: bool = True) -> None:
        """Free what finished work was keeping alive, and queue its errors for later calls.

        If another thread is reaping, wait for it, since it may have this thread's launches.
        """
        self.unreaped_bytes = 0
        if blocking or not self._reapers:
            with self._reaping:
                try:
                    self._reapers += 1
                    finished = self._take_finished()
                finally:
                    self._reapers -= 1
            del finished  # outside the lock, since that can run finalizers

    def _take_finished(self) -> list[Work]:
        try:
            self.in_flight.move_finished(self._unverified)
        except KernelError:
            self.has_raised_fatal_error = True
            raise
        self.errors.poll()
        if self._unverified or self.captures.by_id:
            verification.verify(self, self._unverified)
        finished, self._unverified = self._unverified, []
        return finished

    def retire(self, pinned: Pinned) -> None:
        """Keep pinned memory until the device is idle, since to unpin it waits for every kernel."""
        self._retired.add(pinned)

    def free_retired(self, patience_seconds: float = _IDLE_SECONDS) -> None:
        """Unpin what has been retired, a piece at a time, for as long as the device is idle."""
        for pinned in () if self.is_forked else self._retired.copy():
            while not pinned.is_busy and pinned in self._retired:
                event = self.side_queue.record_all_streams()
                if not (event and self.wait([event], time.monotonic() + patience_seconds)):
                    return
                if not pinned.free_piece():
                    self._retired.discard(pinned)

    def callers_using(self, record: ErrorRecord) -> set[Caller]:
        """Return those that have unfinished launches on a record's container, or a live graph."""

        def has_record(lease: Lease) -> bool:
            return record in lease.records

        callers = {
            work.caller
            for work in self.in_flight.snapshot()
            if any(map(has_record, work.leases)) and not work.event.done()
        }
        for capture in self.captures.using(has_record):
            callers |= {capture.caller, capture.caller.parent or capture.caller}
        return callers

    def refuse_if_forked(self) -> None:
        if self.is_forked:
            raise DeviceError(
                f"{self.backend.name} was in use when this process was forked; "
                "start processes with 'spawn', or fork before opening the device"
            )

    def wait(
        self,
        events: Iterable[Event],
        deadline: float = math.inf,
        *,
        spin_seconds: float = _SPIN_SECONDS,
    ) -> bool:
        """Wait for events, and return False if the deadline came first.

        It polls, so that Ctrl-C gets through. That makes the kernels' own waits give up too.
        """
        start = time.monotonic()
        try:
            for event in events:
                while not event.done():
                    if (waited := time.monotonic() - start) > spin_seconds:
                        if start + waited > deadline:
                            return False
                        time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP_SECONDS))
                if observer.installed:
                    action = observer.Action.HOST_WAIT
                    observer.observe(observer.Operation(action, self.backend.name, 0, event=event))
        except KeyboardInterrupt:
            self.errors.abort()
            raise
        except KernelError:
            self.has_raised_fatal_error = True
            raise
        return True

    def wait_for_leases(self, wanted: Callable[[Lease], bool]) -> None:
        """Wait for the launches that have such a lease, and outside captures for replays too."""
        self.wait(self.in_flight.events(lambda work: any(map(wanted, work.leases))))
        if self.captures.using(wanted) and (event := self.side_queue.record_all_streams()):
            self.wait([event])

    def wait_for_caller(self, caller: Caller) -> None:
        self.wait(self.in_flight.events(lambda work: work.caller is caller and bool(work.leases)))

    def wait_for_replays(self) -> None:
        """Wait for all the work on the GPU. Another thread's capture must end first."""
        self.queue().refuse_capture("a call that waits for another graph's replays")
        deadline = end_of_patience()
        while not (event := self.side_queue.record_all_streams()):
            if time.monotonic() > deadline:
                raise DeviceError(
                    "this call must wait for the replays of a CUDA graph, which it cannot do while "
                    "another is being captured; make it after the capture"
                )
            time.sleep(NAP_SECONDS)
        self.wait([event])

    def synchronize(self) -> None:
        self.refuse_if_forked()
        self.queue().refuse_capture("synchronize()")
        self.wait(self.in_flight.events(lambda work: True))
        self.reap()
        self.backend.synchronize()
        self.free_retired()
        self.raise_errors(orphans=True)

    def queue(self, stream: Stream | None = None) -> Queue:
        """Return the queue of a stream, or the one that `stream=None` means."""
        return queue_for(self.device, stream)

    def _after_fork(self) -> None:
        """Let the CPU device carry on in a child, unless another thread was in a call."""
        tables = self.backend.lock, self._reaping, self.errors.lock, self.in_flight.lock
        locks = [*self.resources.all_locks(), *tables]
        with acquired(locks) as is_idle:
            self.is_forked |= not (is_idle and self.backend.is_emulated)
        if self.is_forked:
            for lock in locks:
                with acquired([lock]) as is_free:
                    if not is_free:
                        lock._at_fork_reinit()  # type: ignore[attr-defined]
            self.in_flight.clear()
        else:
            for view in self.in_flight.open_views():
                if not view.is_own:  # its thread has stayed in the parent
                    view.close()
            self.errors.poll()
        self.errors.disown()
