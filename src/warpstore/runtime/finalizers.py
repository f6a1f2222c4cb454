"""Flushing a container as soon as the program drops it, as Python does for a file.

A flush launches kernels and takes locks, so it must not start in the middle of one of the package's
own calls. One that cannot start at once is tried again after each garbage collection.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from warpstore.runtime.resource import Resource

if TYPE_CHECKING:
    from warpstore.runtime.runtime import Runtime

# For the device's lock. Its holder may be waiting for the thread that dropped the container.
_PATIENCE_SECONDS = 10.0


class _Dropped(NamedTuple):
    resource: Resource
    close: Callable[[], None]
    deadline: float


class Finalizers:
    """The dropped containers of one device that have yet to be flushed."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._waiting: deque[_Dropped] = deque()

    def run(self, resource: Resource, close: Callable[[], None]) -> None:
        """Call `close` once the resource's launches are done. A failure goes to the next call.

        It is for the callback of a weakref.finalize.
        """
        self._waiting.append(_Dropped(resource, close, time.monotonic() + _PATIENCE_SECONDS))
        if not _interrupts_a_call(beyond="weakref"):
            self._run_waiting()
        # Only while it is needed, since Python ignores a Ctrl-C that lands in such a callback.
        if self._waiting and self._after_collection not in gc.callbacks:
            gc.callbacks.append(self._after_collection)

    def _after_collection(self, phase: str, statistics: object) -> None:
        if phase == "stop" and not (sys.is_finalizing() or _interrupts_a_call(beyond=__name__)):
            self._run_waiting()
            # The collector is going through the list, so only its end may change.
            if not self._waiting and gc.callbacks[-1] == self._after_collection:
                gc.callbacks.pop()

    def _run_waiting(self) -> None:
        runtime = self._runtime
        if runtime.is_forked or runtime.holds_lock():
            return
        for dropped in list(self._waiting):
            if not runtime.lock.acquire(timeout=max(dropped.deadline - time.monotonic(), 0)):
                return
            try:
                if dropped not in self._waiting or runtime.is_lent(dropped.resource):
                    continue
                self._waiting.remove(dropped)
            finally:
                runtime.lock.release()
            self._close(dropped)

    def _close(self, dropped: _Dropped) -> None:
        runtime = self._runtime
        if not dropped.resource.writes:  # it has been closed meanwhile, or is a parent process's
            return
        try:
            with runtime.exclusive(dropped.resource):
                runtime.collect_errors()
                with runtime.errors.held_back():
                    dropped.close()
        except KeyboardInterrupt:
            # Python would ignore it here, and carry on.
            self._waiting.append(dropped)
            runtime.errors.flush_failures.append(KeyboardInterrupt())
        except Exception as error:
            with runtime.lock:
                runtime.errors.flush_failures.append(error)
            # A pool's worker may be killed before it makes another call.
            warn("closing a container that was dropped", error)


def _interrupts_a_call(*, beyond: str) -> bool:
    """Say whether the package is on the stack, outside the innermost frames of one module."""
    names = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe())]
    outer = itertools.dropwhile(beyond.__eq__, names[names.index(beyond) :])
    return any(each.startswith("warpstore.") for each in outer)


def warn(occasion: str, error: Exception) -> None:
    """Print an error, with its notes, that there is no call to raise from."""
    text = " ".join([str(error), *getattr(error, "__notes__", ())])
    with contextlib.suppress(OSError, ValueError):  # it may be closed, or on the disk that is full
        print(f"warpstore: {occasion}: {text}", file=sys.stderr, flush=True)
