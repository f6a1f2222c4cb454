"""Pausing the garbage collector while a caller waits for worker threads.

The collector runs users' finalisers on whichever thread triggers it. On a worker, a finaliser that
closes a container would deadlock on the lock that the caller holds.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()  # those that disabled the collector. Threads can race to do so


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    token = object()
    try:
        _pauses.add(token)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(token)


def _resume() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_resume)  # the pausing thread may not exist in the child
