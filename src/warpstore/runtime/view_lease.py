"""The lease of a view that another library's kernels use."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from warpstore.backends.protocol import Event, Stream

if TYPE_CHECKING:
    from warpstore.runtime.queue import Queue

_PATIENCE_SECONDS = 10.0
NAP_SECONDS = 1e-3


class ViewLease:
    """An event that is done once its `with` block has ended, and then the work on its stream."""

    def __init__(self, queue: Queue, name: str, was_left: Callable[[], bool]) -> None:
        self._queue, self._name, self._was_left = queue, name, was_left
        self.packed = b""
        self._thread = threading.current_thread()
        self._end: Event | None = None

    @property
    def is_open(self) -> bool:
        return self._end is None and not self._was_left()

    @property
    def is_own(self) -> bool:
        return self._thread is threading.current_thread()

    def close(self) -> None:
        """End the lease. It takes no lock, since whoever waits for it may hold the resource's."""
        self._end = self.so_far()

    def so_far(self) -> Event:
        return self._end or self._queue.record()

    def done(self) -> bool:
        if self.is_open:
            return False
        self.close()  # in case Ctrl-C kept the block from doing so
        return self.so_far().done()

    def hold(self, stream: Stream) -> None:
        self.so_far().hold(stream)

    def may_be_among(self, arguments: Iterable[bytes]) -> bool:
        """Say whether a launch may have the view. Its own thread may have put it in a Buffer."""
        return self.is_own or any(self.packed in each for each in arguments)

    def wait_until_closed(self, deadline: float) -> None:
        """Wait for the block to end. Raise in its own thread, or if the deadline comes first."""
        while self.is_open:
            if self.is_own or time.monotonic() > deadline:
                raise ValueError(
                    f"this call must wait for the kernels that use {self._name}, "
                    "and a view of that is open; end the view's `with` block first"
                )
            time.sleep(NAP_SECONDS)


def end_of_patience() -> float:
    return time.monotonic() + _PATIENCE_SECONDS
