"""Running native calls side by side, with their results in order."""

import concurrent.futures
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Generic, TypeVar

from warpstore.io import gc_pause

T = TypeVar("T")


class _Job(Generic[T]):
    """It runs once, on the first thread that comes for it."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._calls, self._lock = [call], threading.Lock()
        self._results: list[T] = []
        self._failure: Exception | None = None

    def run(self) -> None:
        with self._lock:
            if self._calls:
                try:
                    self._results.append(self._calls[0]())
                except Exception as error:
                    self._failure = error
                self._calls.clear()

    def finish(self) -> T:
        self.run()
        if self._failure is not None:
            raise self._failure
        return self._results[0]

    def cancel(self) -> None:
        """Even Ctrl-C waits for one under way, since a write left behind could land on a newer."""
        while self._calls:
            with contextlib.suppress(KeyboardInterrupt), self._lock:
                self._calls.clear()


@contextlib.contextmanager
def thread_pool(size: int) -> Iterator[Callable[[Callable[[], object]], None]]:
    """Give a function that offers a call to a thread, and wait for the threads at the end.

    While Python exits no thread starts, so the caller must be able to make each call itself.
    """

    def offer(call: Callable[[], object]) -> None:
        if pool:
            with contextlib.suppress(RuntimeError):
                pool.submit(call)

    pool = None
    with contextlib.suppress(RuntimeError):  # which even the import raises then
        pool = concurrent.futures.ThreadPoolExecutor(size, "warpstore")
    with gc_pause.paused(), pool or contextlib.nullcontext():
        yield offer


def overlapped(calls: Iterable[Callable[[], T]], depth: int) -> Generator[T, None, None]:
    """Call n + depth is not even asked for until the caller is done with the result of call n.

    So they can share `depth` buffers. Once this has been closed, none is running or will run.
    """
    jobs: deque[_Job[T]] = deque()

    def finish_oldest() -> T:
        result = jobs[0].finish()
        jobs.popleft()
        return result

    with thread_pool(depth) as offer:
        try:
            for call in calls:
                jobs.append(_Job(call))
                if depth > 1:
                    offer(jobs[-1].run)
                if len(jobs) == depth:
                    yield finish_oldest()
            while jobs:
                yield finish_oldest()
        finally:
            for job in jobs:
                job.cancel()


@contextlib.contextmanager
def meanwhile(call: Callable[[], object], *, is_worth_a_thread: bool) -> Iterator[None]:
    """The call runs during the block, or at its end. After the block it is not running."""
    job = _Job(call)
    with thread_pool(1) as offer:
        try:
            if is_worth_a_thread:
                offer(job.run)
            yield
            job.finish()
        finally:
            job.cancel()
