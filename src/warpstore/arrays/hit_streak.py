"""Whether an array's large gathers have stopped missing, so that they need no miss list."""

from collections.abc import Callable

from warpstore.backends.protocol import Event

# Kernels tell the host of their zero-copy reads at most this often.
SIGNAL_PERIOD_SECONDS = 0.05


class HitStreak:
    """A streak starts when a gather ends with no miss on the device, and lasts until a miss.

    It only chooses between two ways to the same result, so threads may race on it.
    """

    def __init__(self, last_miss_time: Callable[[], float]) -> None:
        self._last_miss_time = last_miss_time
        self._first: tuple[float, Event] | None = None

    def is_on(self) -> bool:
        if not (first := self._first):
            return False
        queued, event = first
        is_done = event.done()  # first, so that its misses have been told
        if self._last_miss_time() < queued - SIGNAL_PERIOD_SECONDS:
            return is_done
        self._first = None
        return False

    def note(self, queued: float, event: Event) -> None:
        """Record a gather that was queued at this time, by `time.monotonic`."""
        self._first = self._first or (queued, event)
