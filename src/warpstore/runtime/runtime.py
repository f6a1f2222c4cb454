"""What all Devices over one backend share: work in flight, its leases, and the error record."""

import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from warpstore.backends.protocol import Backend, Event, Stream
from warpstore.errors import DeviceError, KernelError
from warpstore.runtime.error_record import ErrorRecord
from warpstore.runtime.finalizers import Finalizers
from warpstore.runtime.pending_errors import PendingErrors
from warpstore.runtime.resource import Resource, Resources, Verifier
from warpstore.runtime.view_lease import ViewLease, end_of_patience

_SPIN_SECONDS = 100e-6
_LONGEST_NAP_SECONDS = 1e-3


class _InFlight(NamedTuple):
    event: Event
    stream: Stream
    resources: Sequence[Resource]
    keep_alive: object
    thread: threading.Thread


class Runtime:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        # Held from taking a view until its launch is tracked, and to close what views refer to.
        self.lock = threading.RLock()
        # A lease has a queue to itself, since it can outlast later work on its stream.
        self._in_flight: dict[Stream | ViewLease, deque[_InFlight]] = defaultdict(deque)
        # Until when a call that waits for a resource's views keeps new ones back.
        self._awaited = weakref.WeakKeyDictionary[Resource, float]()
        self.resources = Resources(lambda: self.is_forked, self._wait_and_collect_errors)
        self.finalizers = Finalizers(self)
        self._record: ErrorRecord | None = None
        self._untracked: tuple[Stream, object, Sequence[Resource]] | None = None
        self.errors = PendingErrors(backend.name)
        self.has_raised_fatal_error = False  # one after which the GPU refuses every call
        self.is_forked = False
        os.register_at_fork(after_in_child=self._after_fork)

    def __reduce__(self) -> NoReturn:
        raise TypeError("what lives on a device cannot be pickled; open it again in each process")

    @property
    def record(self) -> ErrorRecord:
        """Once it is made this takes no lock, which at exit a daemon thread may have."""
        if self._record is None:
            with self.lock:
                self._record = self._record or ErrorRecord(self.backend)
        return self._record

    @property
    def has_record(self) -> bool:
        return self._record is not None

    def track(
        self, stream: Stream, keep_alive: object, resources: Sequence[Resource] = ()
    ) -> Event:
        """Hold `keep_alive` and the leases until the work queued on `stream` so far is done."""
        with self.lock:
            event = self.backend.record(stream)
            work = _InFlight(event, stream, resources, keep_alive, threading.current_thread())
            self._in_flight[stream].append(work)
            return event

    def lend(self, lease: ViewLease, keep_alive: object, resources: Sequence[Resource]) -> None:
        """Hold `keep_alive` and the leases until the lease is done. The caller holds the lock."""
        work = _InFlight(lease, lease.stream, resources, keep_alive, threading.current_thread())
        self._in_flight[lease].append(work)

    def lent_among(self, arguments: Sequence[bytes]) -> list[Resource]:
        """Whatever a launch may have the view of. The caller holds the lock."""
        view_leases = self._open_view_leases().items()
        return [
            each
            for lease, resources in view_leases
            if lease.may_be_among(arguments)
            for each in resources
        ]

    def must_give_way(self, resources: Sequence[Resource]) -> bool:
        """Whether a new view would starve a call that waits, and not be what that one waits for."""
        now = time.monotonic()
        is_awaited = any(self._awaited.get(each, now) > now for each in resources)
        return is_awaited and not any(lease.is_own for lease in self._open_view_leases())

    def launch(
        self,
        start: Callable[[], None],
        stream: Stream,
        keep_alive: object,
        resources: Sequence[Resource],
    ) -> Event:
        """Call `start` and track its kernel. The caller holds the lock."""
        # If an exception gets between the two, the next call does the tracking.
        self._untracked = stream, keep_alive, resources
        try:
            start()
        except BaseException as error:
            if self.backend.is_emulated and (resources or isinstance(error, KernelError)):
                self._recover(resources)
            raise
        event = self.track(*self._untracked)
        self._untracked = None
        return event

    def raise_errors(self) -> None:
        """Let go of finished work, and raise any error that this thread has not seen."""
        self.refuse_if_forked()
        with self.lock:
            try:
                self.collect_errors()
            except KernelError:
                self.has_raised_fatal_error = True
                raise
            self.errors.raise_next()
            # Only with no other error to raise, which would hide that of a failed flush.
            self.resources.release_due()

    def collect_errors(self) -> None:
        """Let go of finished work, and queue its errors for later calls. The caller holds the lock.

        The record does not say whose launch failed. So each thread with a launch that might have
        gets the error too, at its next call, and none is left with zeros in silence.
        """
        # Held until the record is read, since it may name one of these containers.
        finished = self._take_finished()
        if self._record is not None and self._record.is_set():
            self.wait(self._events(lambda work: bool(work.resources)))
            finished += self._take_finished()
            unfinished = [work for queue in self._in_flight.values() for work in queue]
            if error := self._record.take():
                threads = {work.thread for work in finished + unfinished if work.resources}
                self.errors.add(error, threads | {threading.current_thread()})
        for resource in {each for work in finished for each in work.resources}:
            if isinstance(resource, Verifier) and (error := resource.verify()):
                self.errors.add(
                    error, {work.thread for work in finished if resource in work.resources}
                )

    def holds_lock(self) -> bool:
        """Say whether this thread is in the middle of a call."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def wait_and_raise_errors(self) -> None:
        """Raise the errors of work that has ended, which the host may not have seen yet."""
        if self._record is not None and self._record.is_taken():
            self.wait(self._events(lambda work: bool(work.resources)))
        self.raise_errors()

    def reap(self) -> None:
        """Free what finished work was keeping alive. Work with leases is left."""
        with self.lock:
            for queue in self._in_flight.values():
                while queue and not queue[0].resources and queue[0].event.done():
                    queue.popleft()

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
        """Poll, so that Ctrl-C gets through. It makes the kernels' own waits give up too.

        False if the deadline came first.
        """
        start = time.monotonic()
        try:
            for event in events:
                while not event.done():
                    if (waited := time.monotonic() - start) > spin_seconds:
                        if start + waited > deadline:
                            return False
                        time.sleep(min(waited / 64, _LONGEST_NAP_SECONDS))
        except KeyboardInterrupt:
            if self._record is not None:
                self._record.abort()
            raise
        except KernelError:
            self.has_raised_fatal_error = True
            raise
        return True

    def drain(self, stream: Stream) -> None:
        self.wait([self.backend.record(stream)])

    def wait_for_views(self, resource: Resource) -> None:
        """For a call that they would stop half way, before it has changed anything."""
        if self.is_lent(resource):
            with self.exclusive(resource):
                pass

    def wait_for_leases(self, resource: Resource, deadline: float | None = None) -> None:
        """The deadline is for views. Kernels take as long as they take."""
        deadline = deadline or end_of_patience()
        for lease in self._view_leases_of(resource):
            lease.wait_until_closed(deadline)
        self.wait(self.leases(resource))

    def is_lent(self, resource: Resource) -> bool:
        return bool(self._view_leases_of(resource))

    def is_leased(self, resource: Resource) -> bool:
        return self.is_lent(resource) or bool(self.leases(resource))

    def leases(self, resource: Resource, stream: Stream | None = None) -> list[Event]:
        """The ends of the resource's unfinished launches, on one stream or on all."""
        events = self._events(lambda w: resource in w.resources and stream in (None, w.stream))
        return [each for each in events if not each.done()]

    @contextlib.contextmanager
    def exclusive(self, resource: Resource) -> Iterator[None]:
        """Hold the lock, with the resource's launches done."""
        deadline = end_of_patience()
        while True:
            try:
                if self.is_lent(resource):
                    self._awaited[resource] = deadline
                self.wait_for_leases(resource, deadline)
            except BaseException:
                self._awaited.pop(resource, None)
                raise
            with self.lock:
                # A view that another thread has opened meanwhile may need the lock to end.
                if not self.is_lent(resource):
                    self._awaited.pop(resource, None)
                    self.wait_for_leases(resource)  # any launches that it made meanwhile
                    yield
                    return

    @contextlib.contextmanager
    def idle(self, resource: Resource) -> Iterator[None]:
        """The same, with their errors raised."""
        with self.exclusive(resource):
            self.raise_errors()
            yield

    def synchronize(self) -> None:
        self.refuse_if_forked()
        self.wait(self._events(lambda work: True))
        self.backend.synchronize()
        self.raise_errors()

    def finalize(self, owner: object, resource: Resource) -> Callable[[], object]:
        """Release `resource` once: when asked, when `owner` is collected, or at exit."""
        finalizer = weakref.finalize(owner, self._release_soon, resource)
        finalizer.atexit = False
        self.resources.live.add(resource)
        return finalizer

    def end_launches(self, wanted: Callable[[Sequence[Resource]], bool], deadline: float) -> bool:
        """At exit, close every view and wait for the launches whose resources are `wanted`.

        Return False if one is still running at the deadline.
        """
        for lease in self._open_view_leases():
            lease.close()
        return self.wait(self._events(lambda work: wanted(work.resources)), deadline)

    def _wait_and_collect_errors(self, resource: Resource) -> None:
        self.wait_for_leases(resource)
        self.collect_errors()

    def _recover(self, resources: Sequence[Resource]) -> None:
        """After a kernel that the CPU device stopped at an arbitrary instruction."""
        for resource in resources:
            resource.recover()
        if not self.record.is_set():
            self.record.take()  # a thread may have won the record and never written it

    def _track_interrupted(self) -> None:
        if self._untracked is not None:
            self.track(*self._untracked)
            self._untracked = None

    def _after_fork(self) -> None:
        """The CPU device carries on in a child, unless the fork caught it in a call."""
        idle = self.lock.acquire(blocking=False)
        self.lock = threading.RLock()
        self.is_forked |= not (idle and self.backend.is_emulated)
        if self.is_forked:
            self._in_flight.clear()
            self._untracked = None
        self._awaited.clear()
        for lease in self._open_view_leases():
            if not lease.is_own:  # its thread has stayed in the parent
                lease.close()
        if not self.is_forked and self._record is not None and (error := self._record.take()):
            self.errors.add(error, [threading.current_thread()])
        self.errors.disown()

    def _release_soon(self, resource: Resource) -> None:
        """Release a resource whose owner is gone: now if that is safe, or else at the next call."""
        if resource.writes:
            self.resources.due.append(resource)
            self.finalizers.run(resource, functools.partial(self.resources.release, resource))
        elif self.is_forked or not self.lock.acquire(blocking=False):
            self.resources.due.append(resource)
        else:
            try:
                self.resources.release(resource)
            finally:
                self.lock.release()

    def _events(self, wanted: Callable[[_InFlight], bool]) -> list[Event]:
        """Of a view that is open, the work so far."""
        with self.lock:
            self._track_interrupted()
            events = [w.event for queue in self._in_flight.values() for w in queue if wanted(w)]
            return [each.so_far() if isinstance(each, ViewLease) else each for each in events]

    def _open_view_leases(self) -> dict[ViewLease, Sequence[Resource]]:
        with self.lock:
            return {
                key: queue[0].resources
                for key, queue in self._in_flight.items()
                if isinstance(key, ViewLease) and queue and key.is_open
            }

    def _view_leases_of(self, resource: Resource) -> list[ViewLease]:
        return [
            lease for lease, resources in self._open_view_leases().items() if resource in resources
        ]

    def _take_finished(self) -> list[_InFlight]:
        self._track_interrupted()
        finished = []
        for stream, queue in list(self._in_flight.items()):
            while queue and queue[0].event.done():
                finished.append(queue.popleft())
            if not queue:
                del self._in_flight[stream]
        return finished
