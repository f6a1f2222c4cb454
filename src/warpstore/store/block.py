"""A `with store.batch()` block: whose it is, and whether it has ended."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from warpstore.devices.scopes import Scope
from warpstore.errors import Error
from warpstore.store.batch import Batch


class Block(Scope):
    """Were its end missed, later writes would join a batch that nobody will commit."""

    batch: Batch

    def __init__(
        self, begin: Callable[["Block"], None], end: Callable[["Block", BaseException | None], None]
    ) -> None:
        super().__init__()
        self._begin, self._end = begin, end
        self.failure: BaseException | None = None
        self.thread: threading.Thread | None = None

    @property
    def was_left(self) -> bool:
        return self._was_left()

    @property
    def is_own(self) -> bool:
        is_here = self.thread is threading.current_thread() and self._task is _current_task()
        return is_here and not self.was_left

    def __enter__(self) -> None:
        if self.thread is not None:
            raise ValueError("a batch is used once; call batch() again for another")
        self._was_left = self.watch()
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
