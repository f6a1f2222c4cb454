"""The owner of what launches use, such as a cache: its lock, its launches and its release."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from warpstore.backends.protocol import Event, Poller, Stream
from warpstore.runtime.container import Lease
from warpstore.runtime.error_record import ErrorRecord
from warpstore.runtime.queue import Queue, runtime_of
from warpstore.runtime.view_lease import end_of_patience

if TYPE_CHECKING:
    from warpstore.runtime.device import Device


class Resource:
    """Its lock is held from taking a view until the launch is tracked, and to change the view.

    It is not held during I/O. A resource that is part of another shares the `parent`'s lock and
    stream.
    """

    record: ErrorRecord  # which each subclass makes

    def __init__(self, device: Device, parent: Resource | None = None) -> None:
        self.device, self.runtime = device, runtime_of(device)
        self.lock: threading.RLock = parent.lock if parent else threading.RLock()
        self._stream_returns: list[Callable[[], object]] = []
        # For its own work, so that no other resource's is held up by it.
        self.queue: Queue = parent.queue if parent else self.new_queue()
        # Until when a call that waits for its open views keeps new ones back.
        self._awaited_until = 0.0
        self.runtime.resources.register(self)

    @property
    def writes(self) -> bool:
        """Whether kernels can change its files, so that releasing it takes a launch."""
        return False

    @property
    def locks(self) -> Sequence[threading.RLock]:
        """The locks that `release` needs, in the order in which they are taken."""
        return (self.lock,)

    @property
    def records(self) -> Sequence[ErrorRecord]:
        """Those whose errors a call on the whole resource raises."""
        return (self.record,)

    def begin_launch(self) -> Sequence[Poller]:
        """Get ready for a kernel, and return the services that an emulator must step."""
        return ()

    def recover(self) -> None:
        """Repair what a kernel left that the CPU device stopped. No kernel is running."""

    def release(self) -> None:
        """Flush and free. If Ctrl-C cuts it short, it is called again."""

    def new_queue(self) -> Queue:
        """Return a queue whose stream it has to itself, until it is released or collected."""
        queue = self.runtime.private_queue(self.device)
        give_back = weakref.finalize(self, self.runtime.spare_streams.append, queue.stream)
        give_back.atexit = False
        self._stream_returns.append(give_back)
        return queue

    def return_streams(self) -> None:
        """Let other resources have its streams, each of which takes some of a GPU's memory."""
        for give_back in self._stream_returns:
            give_back()

    def raise_errors(self) -> None:
        """Raise this thread's errors, and those on this resource that no thread has raised."""
        self.runtime.raise_errors(self.records)

    @property
    def has_open_view(self) -> bool:
        return bool(self.runtime.in_flight.open_views(self._is_in))

    @property
    def is_captured(self) -> bool:
        """Whether a CUDA graph that uses it may be replayed."""
        return bool(self.runtime.captures.using(self._is_in))

    def may_be_replayed(self, queue: Queue | None = None) -> bool:
        """Return whether a graph has it, other than one that `queue` is still capturing.

        The default is this thread's current queue.
        """
        captures = self.runtime.captures.using(self._is_in)
        return bool(captures) and captures != [(queue or self.runtime.queue()).capture()]

    @property
    def is_in_use(self) -> bool:
        """Whether it has an open view or an unfinished launch. Replays do not count."""
        return self.has_open_view or bool(self.launches())

    @property
    def is_awaited(self) -> bool:
        return self._awaited_until > time.monotonic()

    def launches(self, stream: Stream | None = None) -> list[Event]:
        """Return the ends of its unfinished launches, on one stream or on all."""
        events = self.runtime.in_flight.events(
            lambda work: stream in (None, work.stream) and any(map(self._is_in, work.leases))
        )
        return [each for each in events if not each.done()]

    def wait_for_views(self) -> None:
        """Wait for open views to close. Call it before changing anything."""
        if self.has_open_view:
            with self.exclusive():
                pass

    def wait_for_launches(self, deadline: float | None = None) -> None:
        """Wait for its views to close, until `deadline`, and for its launches and replays."""
        deadline = deadline or end_of_patience()
        for view in self.runtime.in_flight.open_views(self._is_in):
            view.wait_until_closed(deadline)
        self.runtime.wait(self.launches())
        if self.may_be_replayed():
            self.runtime.wait_for_replays()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the lock, with no launch on the resource running."""
        self.runtime.refuse_if_forked()
        deadline = end_of_patience()
        while True:
            try:
                if self.has_open_view:
                    self._awaited_until = deadline
                self.wait_for_launches(deadline)
            except BaseException:
                self._awaited_until = 0.0
                raise
            with self.lock:
                # A view that another thread has opened meanwhile may need the lock to end.
                if not self.has_open_view:
                    self._awaited_until = 0.0
                    self.runtime.wait(self.launches())  # any that were made meanwhile
                    yield
                    return

    @contextlib.contextmanager
    def locked_for_io(self) -> Iterator[None]:
        """Hold the outer locks, for a flush or a close."""
        with contextlib.ExitStack() as stack:
            for lock in self.locks[:-1]:
                stack.enter_context(lock)
            yield

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """Take the lock, wait for the resource's launches, and raise their errors."""
        with self.exclusive():
            self.raise_errors()
            yield

    def update_graphs(self) -> None:
        """Give the graphs that use it its present view. The lock is held, and no replay runs."""
        for capture in self.runtime.captures.using(self._is_in):
            capture.update(self._is_in, self.queue)

    def detach_graphs(self) -> None:
        """Make later replays that use it fail. Its memory stays as long as their graphs."""
        if self.is_captured:
            self.record.close()
            self.stop_graphs()

    def stop_graphs(self) -> None:
        """Make each write of later replays that use it fail, for good."""
        for capture in self.runtime.captures.using(self._is_in):
            self.runtime.errors.stop_for_good(capture.caller)

    def release_with(self, owner: object) -> None:
        """Have it released when `owner` is collected, or else at exit."""
        resources = self.runtime.resources
        weakref.finalize(owner, resources.release_soon, self).atexit = False
        resources.live.add(self)

    def finish_closing(self) -> None:
        """Release it, with its locks held. If Ctrl-C has left it unflushed, the next call does."""
        if self.writes:
            self.runtime.resources.due.append(self)
        else:
            self.runtime.resources.release(self)

    def _is_in(self, lease: Lease) -> bool:
        return self in lease.resources
