"""What all Devices over one backend share: work in flight, its leases, and the error record."""

import atexit
import contextlib
import copy
import functools
import math
import os
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from warpstore.devices.backend import Backend, Event, Poller, Stream
from warpstore.devices.faults import ErrorRecord
from warpstore.errors import DeviceError, Error, KernelInterruptedError

_SPIN_SECONDS = 100e-6
_LONGEST_NAP_SECONDS = 1e-3
_EXIT_PATIENCE_SECONDS = 5.0
_EXIT_GRACE_SECONDS = 20.0  # for kernels that may be writing to files


class Lessor(Protocol):
    """The owner of what a launch borrows, such as a cache."""

    @property
    def writes(self) -> bool:
        """Whether kernels can change its files, so that releasing it takes a launch."""

    def begin_launch(self) -> Sequence[Poller]:
        """Get ready for a kernel, and give the services that its scheduler must step."""

    def recover(self) -> None:
        """A kernel stopped at an arbitrary instruction and none is running: mend what it left."""

    def release(self) -> None: ...


class _InFlight(NamedTuple):
    event: Event
    lessors: Sequence[Lessor]
    keep_alive: object
    thread: threading.Thread


class Runtime:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        # Held from taking a view until its launch is tracked, and to close what views refer to.
        self.lock = threading.RLock()
        self._in_flight: dict[Stream, deque[_InFlight]] = defaultdict(deque)
        self._finalizers: list[weakref.finalize[Any, Any]] = []
        self._lessors = weakref.WeakSet[Lessor]()
        self._unreleased: deque[Lessor] = deque()
        self._record: ErrorRecord | None = None
        self._untracked: tuple[Stream, object, Sequence[Lessor]] | None = None
        self._owed = weakref.WeakKeyDictionary[threading.Thread, Exception]()
        self._forked = False
        atexit.register(self._shut_down)
        os.register_at_fork(after_in_child=self._after_fork)

    def __reduce__(self) -> NoReturn:
        raise TypeError("what lives on a device cannot be pickled; open it again in each process")

    @property
    def record(self) -> ErrorRecord:
        with self.lock:
            if self._record is None:
                self._record = ErrorRecord(self.backend)
            return self._record

    def track(self, stream: Stream, keep_alive: object, lessors: Sequence[Lessor] = ()) -> Event:
        """Hold `keep_alive` and the leases until the work queued on `stream` so far is done."""
        with self.lock:
            event = self.backend.record(stream)
            work = _InFlight(event, lessors, keep_alive, threading.current_thread())
            self._in_flight[stream].append(work)
            return event

    def launch(
        self,
        start: Callable[[], None],
        stream: Stream,
        keep_alive: object,
        lessors: Sequence[Lessor],
    ) -> Event:
        """Call `start` and track its kernel. The caller holds the lock."""
        # If an exception gets between the two, the next call does the tracking.
        self._untracked = stream, keep_alive, lessors
        try:
            start()
        except BaseException:
            if self.backend.steps_pollers and lessors:
                self._recover(lessors)
            raise
        event = self.track(*self._untracked)
        self._untracked = None
        return event

    def check(self) -> None:
        """Let go of finished work, and raise and clear the error record if it is set.

        The record does not say whose launch failed. So each thread with a launch that might have
        gets the error too, at its next call, and none is left with zeros in silence.
        """
        self.refuse_if_forked()
        with self.lock:
            # Held until the record is read, since it may name one of these containers.
            finished = self._take_finished()
            if self._record is not None and self._record.is_set():
                self.wait(self._events(lambda work: bool(work.lessors)))
                finished += self._take_finished()
                unfinished = [work for queue in self._in_flight.values() for work in queue]
                if error := self._record.take():
                    self._owed[threading.current_thread()] = error
                    for thread in {work.thread for work in finished + unfinished if work.lessors}:
                        self._owed.setdefault(thread, copy.copy(error))
            del finished
            # Taken first, or a release that launches a kernel would fail on it.
            error = self._owed.pop(threading.current_thread(), None) if self._owed else None
            try:
                self._release_now()
            finally:
                if error:
                    raise error

    def refuse_if_forked(self) -> None:
        if self._forked:
            raise DeviceError(
                f"{self.backend.name} was in use when this process was forked; "
                "start processes with 'spawn', or fork before opening the device"
            )

    def wait(self, events: Iterable[Event], deadline: float = math.inf) -> bool:
        """Poll, so that Ctrl-C gets through. It makes the kernels' own waits give up too.

        False if the deadline came first.
        """
        start = time.monotonic()
        try:
            for event in events:
                while not event.done():
                    if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                        if start + waited > deadline:
                            return False
                        time.sleep(min(waited / 64, _LONGEST_NAP_SECONDS))
        except KeyboardInterrupt:
            if self._record is not None:
                self._record.abort()
            raise
        return True

    def drain(self, stream: Stream) -> None:
        self.wait([self.backend.record(stream)])

    def wait_for_leases(self, lessor: Lessor) -> None:
        self.wait(self._events(lambda work: lessor in work.lessors))

    @contextlib.contextmanager
    def idle(self, lessor: Lessor) -> Iterator[None]:
        """Hold the lock, with the lessor's launches done and their errors raised."""
        self.wait_for_leases(lessor)
        with self.lock:
            self.wait_for_leases(lessor)  # any that another thread made meanwhile
            self.check()
            yield

    def synchronize(self) -> None:
        self.refuse_if_forked()
        self.wait(self._events(lambda work: True))
        self.backend.synchronize()
        self.check()

    @contextlib.contextmanager
    def leaving(self, exception: object) -> Iterator[None]:
        """For `__exit__`, where Ctrl-C must not turn into the error that it caused."""
        try:
            yield
        except KernelInterruptedError:
            if not isinstance(exception, KeyboardInterrupt):
                raise

    def finalize(self, owner: object, lessor: Lessor) -> Callable[[], object]:
        """Release `lessor` once: when asked, when `owner` is collected, or at exit."""
        finalizer = weakref.finalize(owner, self._release_soon, lessor)
        finalizer.atexit = False
        with self.lock:
            if len(self._finalizers).bit_count() == 1:
                self._finalizers = [other for other in self._finalizers if other.alive]
            self._finalizers.append(finalizer)
            self._lessors.add(lessor)
        return finalizer

    def _recover(self, lessors: Sequence[Lessor]) -> None:
        """After a kernel that the CPU device stopped at an arbitrary instruction."""
        for lessor in lessors:
            lessor.recover()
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
        self._forked |= not (idle and self.backend.steps_pollers)
        if self._forked:
            self._in_flight.clear()
            self._untracked = None

    def _release_soon(self, lessor: Lessor) -> None:
        """The collector runs in any thread at any point, so it must not wait or launch."""
        if lessor.writes or self._forked or not self.lock.acquire(blocking=False):
            self._unreleased.append(lessor)
        else:
            try:
                lessor.release()
            finally:
                self.lock.release()

    def _release_now(self) -> None:
        while self._unreleased and not self._forked:
            self._unreleased.popleft().release()

    def _events(self, wanted: Callable[[_InFlight], bool]) -> list[Event]:
        with self.lock:
            self._track_interrupted()
            return [w.event for queue in self._in_flight.values() for w in queue if wanted(w)]

    def _take_finished(self) -> list[_InFlight]:
        self._track_interrupted()
        finished = []
        for stream, queue in list(self._in_flight.items()):
            while queue and queue[0].event.done():
                finished.append(queue.popleft())
            if not queue:
                del self._in_flight[stream]
        return finished

    def _shut_down(self) -> None:
        if self._record is None or self._forked:
            return
        with contextlib.ExitStack() as stack, contextlib.suppress(Error):
            if self.lock.acquire(blocking=False):
                stack.callback(self.lock.release)
                writing = self._events(lambda work: any(each.writes for each in work.lessors))
                if not self.wait(writing, time.monotonic() + _EXIT_GRACE_SECONDS):
                    _warn("a kernel was still running at exit, so its writes may be incomplete")
            unreported = self._record.is_set()
            self._record.abort()
            # A daemon thread may be in a kernel. Leaking beats unmapping what that still reads.
            if locked := self.lock.acquire(timeout=_EXIT_PATIENCE_SECONDS):
                stack.callback(self.lock.release)
            deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
            if not locked or not self.wait(self._events(lambda work: bool(work.lessors)), deadline):
                if any(lessor.writes for lessor in self._lessors):
                    _warn(
                        "a kernel would not stop at exit, so writes since the last flush are lost"
                    )
                return
            if (error := self._record.take()) and unreported:
                _warn(f"no call saw this error: {error}")
            stack.callback(self._record.abort)
            self._owed.clear()
            for finalizer in reversed(self._finalizers):
                finalizer()
            while self._unreleased:
                try:
                    self._release_now()
                except Error as error:
                    _warn(f"at exit, writes since the last flush may be lost: {error}")


def _warn(message: str) -> None:
    print(f"warpstore: {message}", file=sys.stderr)


_opening = threading.Lock()


def runtime_for(ordinal: int | None) -> Runtime:
    """The runtime of a GPU, or of the CPU for None."""
    with _opening:
        return _open(ordinal)


@functools.cache
def _open(ordinal: int | None) -> Runtime:
    if ordinal is None:
        from warpstore.devices.cpu.backend import CpuBackend

        return Runtime(CpuBackend())
    from warpstore.devices.cuda.backend import CudaBackend

    return Runtime(CudaBackend(ordinal))
