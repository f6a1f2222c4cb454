"""Keeping Python's collector off the threads that a caller waits for.

It runs users' finalisers on whichever thread sets it off. One that closes a container would wait
there for the lock that the caller holds.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: list[None] = []  # at most one, which found the collector on


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_resume)  # the thread that paused it may not have come along
