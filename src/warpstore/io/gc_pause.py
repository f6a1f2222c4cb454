"""Pausing the garbage collector while a caller waits for worker threads.

The collector runs users' finalisers on whichever thread triggers it. On a worker, a finaliser that
closes a container would deadlock on the lock that the caller holds.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()
_pauses: set[object] = set()  # the collector is disabled from the first until the last has ended


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Disable the collector for a block. If the program has disabled it, it stays so."""
    token = object()
    try:
        with _lock:
            if _pauses or gc.isenabled():
                _pauses.add(token)
                gc.disable()
        yield
    finally:
        with _lock:
            is_last = _pauses == {token}
            _pauses.discard(token)
            if is_last:
                gc.enable()


def _resume_in_child() -> None:
    """End the pauses, whose threads may not exist in the child."""
    global _lock
    _lock = threading.RLock()
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
