"""Work that has been queued on a device and may not have ended, with all that it keeps alive."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warpstore.backends.protocol import Event, Stream
from warpstore.runtime.caller import Caller
from warpstore.runtime.container import Lease
from warpstore.runtime.view_lease import ViewLease

Key = tuple[Stream, Caller] | ViewLease


class Work(NamedTuple):
    event: Event
    stream: Stream
    leases: Sequence[Lease]
    holding: object
    caller: Caller


class InFlight:
    """Nothing is dropped with its lock held, since that can run a finalizer."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Each is in the order of its events. A view has one to itself, since it can outlast later
        # work on its stream.
        self._queues: dict[Key, deque[Work]] = {}
        # The leases of each caller's launch that may have started, and has not been added yet.
        self.starting: dict[Caller, Sequence[Lease]] = {}

    def add(self, key: Key, work: Work) -> None:
        with self.lock:
            if queue := self._queues.get(key):
                queue.append(work)
            else:
                self._queues[key] = deque([work])

    def move_finished(self, finished: list[Work]) -> None:
        """Move what has ended to a list. Usually that is all but the last, which two queries show.

        Ctrl-C may leave some in both places, and none in neither.
        """
        if not self._queues:
            return
        with self.lock:
            for key, queue in list(self._queues.items()):
                if len(queue) > 2 and queue[-2].event.done():
                    finished += itertools.islice(queue, count := len(queue) - 1)
                    for _ in range(count):
                        queue.popleft()
                while queue and queue[0].event.done():
                    finished.append(queue[0])
                    queue.popleft()
                if not queue:
                    self._queues.pop(key, None)

    def snapshot(self) -> list[Work]:
        with self.lock:
            return [work for queue in list(self._queues.values()) for work in queue.copy()]

    def leases(self) -> list[tuple[Caller, Sequence[Lease]]]:
        """Return each launch's caller and leases, including those of any that is starting."""
        found = list(self.starting.copy().items()) if self.starting else []
        if self._queues:
            found += [(work.caller, work.leases) for work in self.snapshot() if work.leases]
        return found

    def events(self, wanted: Callable[[Work], bool]) -> list[Event]:
        """Return the ends of some work. That of an open view is the end of its stream so far."""
        if not self._queues:
            return []
        events = [work.event for work in self.snapshot() if wanted(work)]
        return [each.so_far() if isinstance(each, ViewLease) else each for each in events]

    def open_views(
        self, wanted: Callable[[Lease], bool] = lambda lease: True
    ) -> dict[ViewLease, Lease]:
        if not self._queues:
            return {}
        with self.lock:
            return {
                key: queue[0].leases[0]
                for key, queue in list(self._queues.items())
                if isinstance(key, ViewLease) and queue and key.is_open
                if wanted(queue[0].leases[0])
            }

    def clear(self) -> None:
        self._queues.clear()
        self.starting.clear()
