"""Whoever launches kernels, and is owed their errors: a host thread, or a CUDA graph."""

from __future__ import annotations

import dataclasses
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warpstore.runtime.error_record import ErrorRecord


@dataclasses.dataclass(eq=False)
class Failure:
    """An error that a launch has met."""

    error: Exception
    record: ErrorRecord
    sequence: int  # the first of several is the cause of the others
    callers: list[Caller]

    @property
    def is_orphan(self) -> bool:
        """Whether the threads that are owed it may never make another call."""
        is_replayed = any(each.parent for each in self.callers)
        return is_replayed or not any(each.is_python_thread for each in self.callers)


class Caller:
    """A failure sets its stop word on the device, and its kernels then write nothing."""

    def __init__(self, index: int, parent: Caller | None = None) -> None:
        self.index = index  # of the stop word. Zero, for a caller past the limit, is never set
        self.parent = parent  # of a graph: the thread that captured it
        self.thread = threading.current_thread()
        self.pending: list[Failure] = []  # to be raised by its next call
        self.ignored: list[Failure] = []  # by the calls that it is making now
        self.failures = 0  # so far, counting kernels that the CPU device stopped
        self.is_stopped_for_good = False

    @property
    def is_python_thread(self) -> bool:
        """False once it has ended, and for a foreign thread, such as an autograd worker."""
        is_foreign = isinstance(self.thread, threading._DummyThread)
        return not is_foreign and self.thread.is_alive()
