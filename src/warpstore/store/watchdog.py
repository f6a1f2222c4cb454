"""Deadlock detection: telling a busy batch from one whose thread may be waiting for us."""

import os
import sys
import time
from pathlib import Path

from warpstore.store.batch_scope import BatchScope

PATIENCE_SECONDS = 30.0

_BUSY_SHARE = 0.05  # of one core. A loop that sleeps and polls uses less
_LONGEST_STEP_SECONDS = 1.0  # between polls. After a longer one, the process was suspended


class Watchdog:
    """The state of one caller that waits for open batches."""

    def __init__(self) -> None:
        self._progress: object = None
        self._polled_at = self._idle_seconds = self._cpu_seconds = 0.0

    def has_stalled(self, scope: BatchScope) -> bool:
        """Return whether the batch has made no call, and its thread has slept, for too long."""
        now, progress = time.monotonic(), (scope, scope.calls)
        self._idle_seconds += min(now - self._polled_at, _LONGEST_STEP_SECONDS)
        self._polled_at = now
        if progress == self._progress and not _waits_for_kernel(scope):
            if self._idle_seconds < PATIENCE_SECONDS:
                return False
            if _cpu_seconds(scope) - self._cpu_seconds < _BUSY_SHARE * PATIENCE_SECONDS:
                return True
        self._progress, self._idle_seconds, self._cpu_seconds = progress, 0.0, _cpu_seconds(scope)
        return False


def _waits_for_kernel(scope: BatchScope) -> bool:
    assert scope.thread
    frame = sys._current_frames().get(scope.thread.ident or 0)  # noqa: SLF001
    return bool(frame and frame.f_globals.get("__name__", "").startswith("warpstore.runtime."))


def _cpu_seconds(scope: BatchScope) -> float:
    """Return the thread's CPU time from /proc. Asking pthreads can crash if it has ended."""
    assert scope.thread
    try:
        status = Path(f"/proc/self/task/{scope.thread.native_id}/stat").read_bytes()
    except OSError:
        return 0.0
    user, system = status.rpartition(b")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
