"""A `with store.batch()` block: whose it is, and whether it has ended."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from warpstore.errors import Error
from warpstore.store.batch import Batch


class _Exit:
    """An `__exit__` that the `with` statement alone holds, so that its block's end can be seen.

    Ctrl-C can land as Python enters the method. Later writes would then join a batch that nobody
    will commit.
    """

    def __get__(self, block: "Block | None", kind: object = None) -> Callable[..., None]:
        if block is None:
            return Block.leave
        leave = functools.partial(Block.leave, block)
        block.offered = weakref.ref(leave)
        return leave


class Block:
    __exit__ = _Exit()
    batch: Batch

    def __init__(
        self, begin: Callable[["Block"], None], end: Callable[["Block", BaseException | None], None]
    ) -> None:
        self._begin, self._end = begin, end
        self.offered: Callable[[], object] = lambda: None
        self.failure: BaseException | None = None
        self.thread: threading.Thread | None = None

    @property
    def was_left(self) -> bool:
        return self._held() is None

    @property
    def is_own(self) -> bool:
        is_here = self.thread is threading.current_thread() and self._task is _current_task()
        return is_here and not self.was_left

    def __enter__(self) -> None:
        if self.thread is not None:
            raise ValueError("a batch is used once; call batch() again for another")
        self._held = self.offered if self.offered() else lambda: True
        self.thread, self._task = threading.current_thread(), _current_task()
        self._begin(self)

    def leave(self, kind: Any, exception: BaseException | None, traceback: Any) -> None:
        self._end(self, exception)

    def raise_failure(self) -> None:
        if self.failure is not None:
            reason = "a call in this batch has failed, so all of the batch is discarded"
            raise Error(reason) from self.failure


def _current_task() -> object:
    try:
        return sys.modules["asyncio"].current_task()
    except (KeyError, AttributeError, RuntimeError):
        return None
