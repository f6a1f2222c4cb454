"""The owners of what launches borrow, and how each comes to be released once."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from warpstore.devices.backend import Poller


class Lessor(Protocol):
    """The owner of what a launch borrows, such as a cache."""

    @property
    def writes(self) -> bool:
        """Whether kernels can change its files, so that releasing it takes a launch."""

    def begin_launch(self) -> Sequence[Poller]:
        """Get ready for a kernel, and give the services that its scheduler must step."""

    def recover(self) -> None:
        """A kernel stopped at an arbitrary instruction and none is running: mend what it left."""

    def release(self) -> None:
        """If Ctrl-C cuts it short, it is called again."""


class Lessors:
    """Those not yet released. Whoever releases one holds the runtime's lock."""

    def __init__(self, is_forked: Callable[[], bool]) -> None:
        self._is_forked = is_forked
        self.live: set[Lessor] = set()
        self.due: deque[Lessor] = deque()
        self._releasing = False

    def release_due(self) -> None:
        """One at a time, or the failure of one would cut short the flush of another."""
        if self._releasing:
            return
        try:
            self._releasing = True
            while self.due and not self._is_forked():
                self.release(self.due.popleft())
        finally:
            self._releasing = False

    def release(self, lessor: Lessor) -> None:
        if lessor in self.live:
            self.live.remove(lessor)
            try:
                lessor.release()
            except (KeyboardInterrupt, SystemExit):
                self.live.add(lessor)
                self.due.append(lessor)
                raise
