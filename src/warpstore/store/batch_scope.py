"""A `with store.batch()` block: whose it is, and whether it has ended."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from warpstore.errors import Error
from warpstore.runtime.scopes import Scope
from warpstore.store import autograd
from warpstore.store.write_batch import WriteBatch


class BatchScope(Scope):
    """Its end is seen even after Ctrl-C, or later writes would join a batch that never commits."""

    batch: WriteBatch

    def __init__(
        self,
        begin: Callable[["BatchScope"], None],
        end: Callable[["BatchScope", BaseException | None], None],
    ) -> None:
        super().__init__()
        self._begin, self._end = begin, end
        self.failure: BaseException | None = None
        self.thread: threading.Thread | None = None
        self.calls = 0
        self.is_committed = False
        self.has_outside_writes = False  # made while the generator that opened it was suspended
        self._holds_backward = False

    @property
    def was_left(self) -> bool:
        return self._was_left()

    @property
    def is_own(self) -> bool:
        """Whether the caller is its thread and task, or runs a backward pass for them."""
        assert self.thread
        if self.was_left:
            return False
        if self.thread is threading.current_thread():
            return self._task is _current_task()
        is_running = self._task is None or self._task is _current_task(self._task.get_loop())
        return is_running and autograd.is_worker_of(self.thread)

    def __enter__(self) -> None:
        if self.thread is not None:
            raise ValueError("a batch is used once; call batch() again for another")
        self._was_left = self.watch()
        self.thread, self._task = threading.current_thread(), _current_task()
        self._generator = next(_generators(), None)
        self._begin(self)

    def leave(self, kind: Any, exception: BaseException | None, traceback: Any) -> None:
        self._end(self, exception)

    def note_call(self, *, writes: bool = False) -> None:
        """Count a call inside it, and hold backward passes if PyTorch has been imported since."""
        self.calls += 1
        if not self._holds_backward and self.thread is threading.current_thread():
            self._holds_backward = autograd.hold_backward()
        if writes and self._generator is not None and self._generator not in _generators():
            self.has_outside_writes = True

    def release_backward(self) -> None:
        if self._holds_backward and self.thread:
            self._holds_backward = False
            autograd.release_backward(self.thread)

    def raise_failure(self) -> None:
        if self.failure is not None:
            reason = "a call in this batch has failed, so all of the batch is discarded"
            raise Error(reason) from self.failure


def _generators() -> Iterator[int]:
    """Yield the ids of the generators that are running on this thread, innermost first."""
    frames = autograd.stack_of(inspect.currentframe())
    return (id(each) for each in frames if each.f_code.co_flags & inspect.CO_GENERATOR)


def _current_task(loop: object = None) -> Any:
    try:
        return sys.modules["asyncio"].current_task(loop)
    except (KeyError, AttributeError, RuntimeError):
        return None
