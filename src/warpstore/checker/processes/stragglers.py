"""Waits for the processes that a `with` block started and that are still busy when it ends."""

import time
from collections.abc import Callable

from warpstore.checker.processes import procfs

_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.01
# A single poll could fall between two pieces of work.
_IDLE_POLLS = 3


def wait(
    started: Callable[[], set[int]], launching: Callable[[], set[int]], sleep_seconds: float
) -> set[int]:
    """Wait for the started processes to exit or to block, and return those that are still busy.

    One that waits for input, as a pool's worker does, has finished the block's work. One that
    sleeps is given `sleep_seconds`.
    """
    began, idle_polls = time.monotonic(), 0
    while new := started():
        waited = time.monotonic() - began
        busy = {*filter(procfs.is_busy, new)} | (launching() & new)
        sleeping = {*filter(procfs.is_sleeping, new)}
        idle_polls = 0 if busy or (sleeping and waited < sleep_seconds) else idle_polls + 1
        if idle_polls == _IDLE_POLLS or waited > _TIMEOUT_SECONDS:
            return busy | sleeping
        time.sleep(_POLL_SECONDS)
    return set()
