"""Running native calls side by side, with their results in order."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class _Job(Generic[T]):
    """It runs once, on the first thread that comes for it."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._calls, self._lock = [call], threading.Lock()
        self.results: list[T] = []

    def run(self) -> None:
        with self._lock:
            if self._calls:
                self.results.append(self._calls[0]())
                self._calls.clear()

    def cancel(self) -> None:
        """Even Ctrl-C waits for one under way, since a write left behind could land on a newer."""
        while self._calls:
            with contextlib.suppress(KeyboardInterrupt), self._lock:
                self._calls.clear()


def overlapped(calls: Iterable[Callable[[], T]], depth: int) -> Generator[T, None, None]:
    """Call n + depth is not even asked for until the caller is done with the result of call n.

    So they can share `depth` buffers. Once this has been closed, none is running or will run.
    """
    jobs: deque[_Job[T]] = deque()

    def finish_oldest() -> T:
        jobs[0].run()
        return jobs.popleft().results[0]

    with ThreadPoolExecutor(depth, "warpstore") as threads:
        try:
            for call in calls:
                jobs.append(_Job(call))
                if depth > 1:
                    with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
                        threads.submit(jobs[-1].run)
                if len(jobs) == depth:
                    yield finish_oldest()
            while jobs:
                yield finish_oldest()
        finally:
            for job in jobs:
                job.cancel()
