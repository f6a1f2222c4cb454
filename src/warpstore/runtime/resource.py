"""The owners of what launches borrow, and how each comes to be released once."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from warpstore.backends.protocol import Poller


class Resource(Protocol):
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


class Verifier(ABC):
    """A resource that lends nothing, and is asked about each launch once that has ended."""

    writes = False

    @abstractmethod
    def verify(self) -> Exception | None:
        """Return an error if the results of the launches that have just ended may be wrong."""

    def begin_launch(self) -> Sequence[Poller]:
        return ()

    def recover(self) -> None:  # noqa: B027
        pass

    def release(self) -> None:  # noqa: B027
        pass


def must_outlive_launch(resources: Iterable[Resource]) -> bool:
    """Say whether a launch keeps the user's handle alive. A writer's flushes when it is dropped."""
    return not any(each.writes for each in resources)


class Resources:
    """Those not yet released. Whoever releases one holds the runtime's lock."""

    def __init__(self, is_forked: Callable[[], bool], wait: Callable[[Resource], None]) -> None:
        """`wait` waits for a resource's launches, which do not keep a writer's owner alive."""
        self._is_forked, self._wait = is_forked, wait
        self.live: set[Resource] = set()
        self.due: deque[Resource] = deque()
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

    def release(self, resource: Resource) -> None:
        if resource in self.live:
            self.live.remove(resource)
            try:
                if resource.writes:
                    self._wait(resource)
                resource.release()
            except (KeyboardInterrupt, SystemExit):
                self.live.add(resource)
                self.due.append(resource)
                raise
