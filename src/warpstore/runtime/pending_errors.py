"""Errors that have happened, and that no call has raised yet."""

import contextlib
import copy
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterator

from warpstore.runtime import observer


class PendingErrors:
    """One device's. Every method is called with the runtime's lock held."""

    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self._by_thread = weakref.WeakKeyDictionary[threading.Thread, Exception]()
        # Kernels' errors that no thread has raised, each with the threads that it is for.
        self._unseen: list[tuple[Exception, Collection[threading.Thread]]] = []
        # Failures to flush dropped containers, which go to whichever thread calls next.
        self.flush_failures: deque[BaseException] = deque()

    def add(self, error: Exception, threads: Collection[threading.Thread]) -> None:
        """Have each of the threads raise a kernel's error from its next call."""
        self._unseen.append((error, threads))
        for thread in threads:
            if thread is threading.current_thread():
                self._by_thread[thread] = error
            else:
                self._by_thread.setdefault(thread, copy.copy(error))

    def raise_next(self) -> None:
        """Raise the first error that is for this thread, if there is one."""
        if self._by_thread and (error := self._by_thread.pop(threading.current_thread(), None)):
            self._unseen = [e for e in self._unseen if threading.current_thread() not in e[1]]
            observer.tell_error(self._device_name, error, raised=True)
            try:
                raise error
            finally:
                del error  # or a cycle through its traceback would keep the callers' arrays open
        if self.flush_failures:
            raise self.flush_failures.popleft()

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Keep the errors so far from the calls in a block, which the user did not make."""
        thread = threading.current_thread()
        own, unseen, failures = self._by_thread.pop(thread, None), self._unseen, self.flush_failures
        self._unseen, self.flush_failures = [], deque()
        try:
            yield
        finally:
            self._unseen[:0], self.flush_failures = unseen, failures + self.flush_failures
            if own:
                self._by_thread[thread] = own

    @property
    def unseen(self) -> list[Exception]:
        """Kernels' errors that no thread has raised."""
        return [error for error, _ in self._unseen]

    def disown(self) -> None:
        """In a forked child, leave the parent to answer for the errors so far."""
        self._unseen.clear()
        self.flush_failures.clear()

    def clear(self) -> None:
        self.disown()
        self._by_thread.clear()
