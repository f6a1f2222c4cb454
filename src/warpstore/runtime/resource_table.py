"""A device's resources, and releasing each as soon as the program drops it, as for a Python file.

A flush launches kernels and takes locks, so it must not start in the middle of one of the package's
own calls. One that cannot start at once is tried again after each garbage collection, and by the
next call.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from warpstore.runtime.resource import Resource
    from warpstore.runtime.runtime import Runtime

# For a resource's lock. Its holder may be waiting for the thread that dropped the container.
_PATIENCE_SECONDS = 10.0


class _Dropped(NamedTuple):
    resource: Resource
    close: Callable[[], None]
    deadline: float


class ResourceTable:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._all: set[weakref.ref[Resource]] = set()
        self.live: set[Resource] = set()  # those that must be released
        self.due: deque[Resource] = deque()
        self._to_flush: deque[_Dropped] = deque()
        self._releasing: set[int] = set()  # the threads that are in release_due

    def register(self, resource: Resource) -> None:
        self._all.add(weakref.ref(resource, self._all.discard))

    def all_locks(self) -> list[threading.RLock]:
        """Return every resource's locks, in an order that agrees with that of every call."""
        resources = [resource for each in self._all.copy() if (resource := each())]
        inner = {each.lock for each in resources}
        outer = {lock for each in resources for lock in each.locks} - inner
        return [*outer, *sorted(inner, key=id)]

    def holds_lock(self) -> bool:
        """Say whether this thread is in the middle of a call on some resource."""
        return any(each._is_owned() for each in self.all_locks())  # type: ignore[attr-defined]

    def release(self, resource: Resource) -> None:
        """Release it, unless that has been done. The caller holds its locks."""
        if resource in self.live:
            try:
                if resource.writes:  # its launches have not kept its owner alive
                    resource.wait_for_launches()
                    self._runtime.reap()
                if resource in self.live:
                    self.live.remove(resource)
                    resource.release()
                    resource.return_streams()
            except (KeyboardInterrupt, SystemExit):
                self.live.add(resource)
                self.due.append(resource)
                raise

    def release_due(self) -> None:
        """Release one at a time, or the failure of one would cut short the flush of another."""
        if (thread := threading.get_ident()) in self._releasing or self.holds_lock():
            return
        try:
            self._releasing.add(thread)
            for _ in range(len(self.due)):
                try:
                    resource = self.due.popleft()
                except IndexError:
                    return
                with acquired(resource.locks) as has_locks:
                    if has_locks:
                        self.release(resource)
                    else:
                        self.due.append(resource)
        finally:
            self._releasing.discard(thread)

    def release_soon(self, resource: Resource) -> None:
        """Release a resource whose owner is gone: now if that is safe, or else at the next call."""
        if resource not in self.live:
            return
        self.due.append(resource)
        if resource.writes:
            self.flush_soon(resource, functools.partial(self._release_alone, resource))
        elif not self._runtime.is_forked and not _interrupts_a_call(beyond="weakref"):
            with acquired([*resource.locks, self._runtime.backend.lock]) as has_locks:
                if has_locks:
                    self.release(resource)
                    with contextlib.suppress(ValueError):
                        self.due.remove(resource)

    def flush_soon(self, resource: Resource, close: Callable[[], None]) -> None:
        """Call `close` once the resource's launches are done. A failure goes to the next call.

        It is for the callback of a weakref.finalize. `close` runs with the resource's outer locks.
        """
        self._to_flush.append(_Dropped(resource, close, time.monotonic() + _PATIENCE_SECONDS))
        if not _interrupts_a_call(beyond="weakref"):
            self._flush_dropped()
        # Only while it is needed, since Python ignores a Ctrl-C that lands in such a callback.
        if self._to_flush and self._after_collection not in gc.callbacks:
            gc.callbacks.append(self._after_collection)

    def _release_alone(self, resource: Resource) -> None:
        with resource.exclusive():
            self.release(resource)

    def _after_collection(self, phase: str, statistics: object) -> None:
        if phase == "stop" and not (sys.is_finalizing() or _interrupts_a_call(beyond=__name__)):
            self._flush_dropped()
            # The collector is going through the list, so only its end may change.
            if not self._to_flush and gc.callbacks[-1] == self._after_collection:
                gc.callbacks.pop()

    def _flush_dropped(self) -> None:
        if self._runtime.is_forked or self.holds_lock():
            return
        for dropped in list(self._to_flush):
            # To wait for replays would invalidate a capture that is under way.
            if dropped.resource.is_captured and not self._runtime.side_queue.record_all_streams():
                continue
            with acquired(dropped.resource.locks, dropped.deadline) as has_locks:
                if not has_locks or dropped not in self._to_flush or dropped.resource.has_open_view:
                    continue
                self._to_flush.remove(dropped)
            self._close(dropped)

    def _close(self, dropped: _Dropped) -> None:
        resource, errors = dropped.resource, self._runtime.errors
        if not resource.writes:  # it has been closed meanwhile, or is a parent process's
            return
        try:
            with resource.locked_for_io():
                with resource.exclusive():
                    self._runtime.reap()
                with errors.held_back():
                    dropped.close()
        except KeyboardInterrupt:
            # Python would ignore it here, and carry on.
            self._to_flush.append(dropped)
            errors.flush_failures.append(KeyboardInterrupt())
        except Exception as error:
            errors.flush_failures.append(error)
            # A pool's worker may be killed before it makes another call.
            warn("closing a container that was dropped", error)


@contextlib.contextmanager
def acquired(locks: Iterable[threading.RLock], deadline: float = 0.0) -> Iterator[bool]:
    """Take the locks for a block, and give False if one was not free by the deadline."""
    with contextlib.ExitStack() as stack:
        for lock in locks:
            if not lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                stack.close()
                yield False
                return
            stack.callback(lock.release)
        yield True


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
